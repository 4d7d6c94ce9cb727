"""Tells the journal what a call of `open`, `os` or `shutil` is about to do."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

from closeranks.files import journal
from closeranks.files.callers import is_called_by, is_plain_call
from closeranks.files.diversion import undiverted
from closeranks.files.journal import Journal
from closeranks.files.overlay import absolute

_Call = Callable[..., Any]


def _full(path: Any, dir_fd: int | None = None) -> str | None:
    """As the journal knows it."""
    if dir_fd is not None:
        return absolute(path, dir_fd)
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None


def note_open(log: Journal, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> None:
    if (path := _full(file)) is not None and isinstance(mode, str):
        if "r" in mode:
            log.reading(path)
        if "x" in mode:
            log.seeking(path)
        if "w" in mode or "x" in mode or ("r" in mode and "+" in mode):
            log.writing(path)


def _note_stat(log: Journal, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
    if dir_fd is None and (name := _full(path)) is not None:
        log.seeking(name)


def _note_listing(log: Journal, path: Any = None) -> None:
    """`shutil.rmtree` lists by descriptor, which does not count."""
    if (name := _full("." if path is None else path)) is not None:
        log.listing(name)


def _note_os_open(log: Journal, path: Any, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> None:
    if flags & os.O_CREAT and (name := _full(path, dir_fd)) is not None:
        if flags & os.O_EXCL:
            log.seeking(name)
        log.touching(name)


def _note_mkdir(log: Journal, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> bool:
    return (name := _full(path, dir_fd)) is not None and log.making(name)


def _note_link(log: Journal, src: Any, dst: Any, *args: Any, **kwargs: Any) -> bool:
    return _note_mkdir(log, dst, dir_fd=kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))


def _note_remove(log: Journal, path: Any, *, dir_fd: int | None = None) -> bool:
    return (name := _full(path, dir_fd)) is not None and log.removing(name)


def note_rmtree(log: Journal, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> bool:
    """What it does remove is noted one by one."""
    return (name := _full(path, dir_fd)) is not None and not os.path.lexists(name) and log.removing(name)


def _note_rename(log: Journal, src: Any, dst: Any, **folders: Any) -> None:
    source = _full(src, folders.get("src_dir_fd"))
    target = _full(dst, folders.get("dst_dir_fd"))
    if source is not None and target is not None:
        log.moving(source, target)


def note_temporary(path: Any) -> None:
    """If `tempfile` is making it among the script's own files, as a draft. Its removal needs no undoing."""
    if (log := journal.active()) is None or not is_called_by("tempfile") or not is_plain_call(("tempfile.",)):
        return
    with undiverted():
        if (name := _full(path)) is not None and os.path.dirname(name) != tempfile.gettempdir():
            log.making_temporary(name)


def journaled(note: _Call, call: _Call, real: _Call, /, *args: Any, **kwargs: Any) -> Any:
    """`note` returns True if an earlier attempt has done it."""
    if (log := journal.for_caller()) is not None:
        with undiverted():
            if note(log, *args, **kwargs):
                return None
    return call(real, *args, **kwargs)


OS_CALLS: dict[str, _Call] = {
    **dict.fromkeys(("stat", "lstat", "access"), _note_stat),
    **dict.fromkeys(("listdir", "scandir"), _note_listing),
    "open": _note_os_open,
    "mkdir": _note_mkdir,
    "symlink": _note_link,
    "link": _note_link,
    "remove": _note_remove,
    "unlink": _note_remove,
    "rmdir": _note_remove,
    "rename": _note_rename,
    "replace": _note_rename,
}
