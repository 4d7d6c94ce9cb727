"""The insides of a DataLoader."""

from typing import Any

from torch.utils.data import DataLoader


def stop_persistent_workers(data: Any) -> None:
    """Make the next pass start workers of its own."""
    if isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None:
        data._iterator._shutdown_workers()  # type: ignore[attr-defined]
        data._iterator = None
