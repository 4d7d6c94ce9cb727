"""The temporary folders and files that a set-up makes. A loop may keep its best weights in one.

So a newcomer takes over the first holder's, under the same name, and a worker that fails leaves them there.
"""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

from closeranks.files import outputs

_paths: set[str] = set()
_spared: list[Path] = []
"""The script has removed these while an exception was under way. They go when it ends well."""
_has_failed = False
os.register_at_fork(after_in_child=_spared.clear)


def take_over(made: Any, first: bytes) -> Any:
    """`made` is what `mkdtemp` or `mkstemp` has just returned, and `first` is the first holder's path."""
    _guard_removals()
    descriptor, fresh = made if isinstance(made, tuple) else (None, made)
    path = os.fsdecode(first) if isinstance(fresh, str) else first
    if path != fresh and not _move(Path(os.fsdecode(fresh)), Path(os.fsdecode(path)), descriptor):
        path = fresh
    _paths.add(os.fsdecode(path))
    outputs.note_taken_over(os.fsencode(fresh), os.fsencode(path))
    return path if descriptor is None else (descriptor, path)


def _move(fresh: Path, path: Path, descriptor: int | None) -> bool:
    """Another host may have no such place, and there the name may be another user's."""
    with suppress(OSError):
        if not os.path.lexists(path):
            fresh.rename(path)
        elif path.lstat().st_uid != os.getuid():
            return False
        elif descriptor is None:
            fresh.rmdir()
        else:
            # A repeated set-up gets a private file by this, until it ends. Any other gets an error.
            private = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TRUNC)
            os.dup2(private, descriptor, inheritable=False)
            os.close(private)
            fresh.unlink()
        return True
    return False


def note_failure() -> None:
    global _has_failed
    _has_failed = True


def _is_spared(path: str | bytes) -> bool:
    is_spared = os.fsdecode(path) in _paths and (_has_failed or isinstance(sys.exception(), Exception))
    if is_spared:
        _spared.append(Path(os.fsdecode(path)))
    return is_spared


def _remove_spared() -> None:
    for path in [] if _has_failed else _spared:
        with suppress(OSError):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)


@cache
def _guard_removals() -> None:
    """`tempfile` has no public place for this. Its closer's method has had two names."""
    folders: Any = tempfile.TemporaryDirectory
    closers = vars(tempfile)["_TemporaryFileCloser"]
    remove_folder = folders._rmtree

    def guarded(close: Callable[..., None]) -> Callable[..., None]:
        @wraps(close)
        def method(closer: Any) -> None:
            closer.delete = closer.delete and not _is_spared(closer.name)
            close(closer)

        return method

    def remove_unless_spared(path: str, *args: Any, **kwargs: Any) -> None:
        if not _is_spared(path):
            remove_folder(path, *args, **kwargs)

    folders._rmtree = staticmethod(remove_unless_spared)
    name = "cleanup" if hasattr(closers, "cleanup") else "close"
    setattr(closers, name, guarded(getattr(closers, name)))
    atexit.register(_remove_spared)
