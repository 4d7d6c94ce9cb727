"""The watch's files in a run folder: see docs/formats/status.md."""

import os
import tempfile
from pathlib import Path

from msgspec import Struct

STATUS, PACE, ADDRESS, TOKEN = "status.json", "pace.json", "http.json", "token"


class Address(Struct, kw_only=True):
    format: int = 1
    url: str


def replace(path: Path, data: bytes, *, private: bool = False) -> None:
    """A reader sees the old file or the new one. A private one is never readable by others, even briefly."""
    if private:
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}")
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        draft = Path(name)
    else:
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_bytes(data)
    draft.replace(path)
