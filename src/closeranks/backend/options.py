"""Options of one group of the closeranks backend."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """Pass as `pg_options` to `new_group`. torch's own `ProcessGroupNCCL.Options` are accepted there too."""

    library: Any = None
    """Options for the device's library, such as a `ProcessGroupNCCL.Options`."""

    @property
    def _timeout(self) -> timedelta | None:
        """DeviceMesh reads this from whatever options it is given."""
        return getattr(self.library, "_timeout", None)

    @classmethod
    def of(cls, pg_options: Any) -> "BackendOptions":
        return pg_options if isinstance(pg_options, cls) else cls(library=pg_options)
