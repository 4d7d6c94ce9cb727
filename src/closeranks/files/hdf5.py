"""The files that h5py opens. One that a step opens and closes goes back whole, as any other file does.

One that stays open from step to step is corrupt after a kill, if the loop writes to it.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from types import ModuleType
from typing import Any

from closeranks.files import journal, usage
from closeranks.files.diversion import Diversion, Purpose, current, undiverted
from closeranks.files.undo import MOST_BYTES

_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "a": os.O_RDWR | os.O_CREAT}
_ANEW = os.O_RDWR | os.O_CREAT | os.O_TRUNC
_WRITING = {
    "Dataset": ("__setitem__", "resize", "write_direct"),
    "Group": ("__setitem__", "__delitem__", "create_dataset", "create_group"),
    "AttributeManager": ("create", "modify", "__delitem__"),
}


@dataclass
class _File:
    """One that was opened for writing. Its data sets keep it open after its `File` is gone."""

    path: str
    place: str
    """Where it really is."""
    owner: int
    descriptor: int
    inode: int
    is_written: bool

    @property
    def is_open(self) -> bool:
        with suppress(OSError):
            return os.fstat(self.descriptor).st_ino == self.inode
        return False


_files: dict[Any, _File] = {}
"""By HDF5's number for it."""


def _still_open() -> list[_File]:
    for number in [number for number, file in _files.items() if not file.is_open]:
        del _files[number]
    return list(_files.values())


def loop_begins() -> None:
    for file in _still_open():
        file.is_written = False


def left_open() -> Iterator[str]:
    """The paths of those that the loop has opened or written."""
    for file in _still_open():
        if file.is_written and usage.watch.tables_of(file.owner, file.path) is not None:
            yield file.path


def make_real(diversion: Diversion) -> None:
    """A set-up is over. No loop writes a file that it has left open, so that is as the first one left it."""
    for file in _still_open():
        if file.place != file.path and diversion.overlay.is_private(file.place):
            with undiverted():
                shutil.copyfile(file.place, file.path)
                diversion.opened[file.descriptor] = file.path, file.inode
                file.inode = os.stat(file.path).st_ino
            file.place = file.path


def _noting(real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    def write(self: Any, *arguments: Any, **options: Any) -> Any:
        if _files and (file := _files.get(self._id.fileno)) is not None:
            file.is_written = True
        return real(self, *arguments, **options)

    return write


def guard(
    redirected: Callable[[str, int, Diversion], str], replacing: Callable[[str], None], h5py: ModuleType
) -> None:
    real = h5py.File.__init__

    @wraps(real)
    def opening(self: Any, name: Any, mode: Any = "r", *arguments: Any, **options: Any) -> None:
        if not isinstance(name, str | bytes | os.PathLike) or not usage.is_scripts():
            real(self, name, mode, *arguments, **options)
            return
        path = os.path.abspath(os.fsdecode(name))
        place = path
        flags = _FLAGS.get(mode, _ANEW)
        if flags == _ANEW:
            replacing(path)
        if (diversion := current()) is not None:
            is_large = os.path.isfile(path) and os.path.getsize(path) > MOST_BYTES
            if flags == _ANEW or not is_large or diversion.purpose is Purpose.ATTEMPT:
                name = place = redirected(path, flags, diversion)
                mode = "w" if flags == _ANEW else mode
        elif (entries := journal.active()) is not None:
            with undiverted():
                {os.O_RDONLY: entries.reading, _ANEW: entries.writing}.get(flags, entries.updating)(path)
        real(self, name, mode, *arguments, **options)
        if flags != os.O_RDONLY and self.driver == "sec2":
            descriptor = self.id.get_vfd_handle()
            _still_open()
            _files[self.id.fileno] = _File(
                path, place, id(self), descriptor, os.fstat(descriptor).st_ino, True
            )

    h5py.File.__init__ = opening
    for kind, names in _WRITING.items():
        for name in names:
            setattr(getattr(h5py, kind), name, _noting(getattr(getattr(h5py, kind), name)))
