"""File objects that the script has opened for writing. They outlive the diversion in which they began."""

import atexit
import fcntl
import gc
import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from closeranks.files import handlers, hdf5, journal, logs, shared_logs, shelves, trackers, usage
from closeranks.files.diversion import Diversion, current, is_over, undiverted
from closeranks.files.shared_logs import Piece
from closeranks.files.undo import Act, Entry

_ARCHIVES = (
    ("tarfile", "TarFile"),
    ("zipfile", "ZipFile"),
    ("gzip", "GzipFile"),
    ("bz2", "BZ2File"),
    ("lzma", "LZMAFile"),
)
"""Outer ones first."""


class _Guarded:
    """Drops what is written to a real file during a diversion."""

    path: str
    origin: dict[int, tuple[str, int]] | None = None
    """The `opened` of the diversion in whose overlay it is, if it is in one."""
    log: logs.Log | None = None

    appender: "_Appender | None" = None
    is_abandoned = False
    _is_exiting = sys.is_finalizing
    """An object of the script's may write its last words when Python may have emptied this module already."""

    def _passes(self: Any) -> bool:
        if self.is_abandoned or self._is_exiting():
            return not self.is_abandoned
        diversion = current()
        if diversion is not None:
            if self.origin is diversion.opened:
                return True
            diversion.on_divert()
            return False
        if self.origin is not None and self.fileno() in self.origin and is_over(self.origin):
            self.flush()
            _reconnect(self.fileno(), *self.origin.pop(self.fileno()))
            self.adopt()
        return True

    def adopt(self: Any, *, is_new: bool = False) -> None:
        """From now on it is the real file."""
        self.origin = None
        size = os.fstat(self.fileno()).st_size
        self.log = logs.track(self.path, size, is_appended="a" in self.mode, is_new=is_new)
        if "a" in self.mode:
            appender = _Appender(self.fileno(), self.path)
            if (raw := getattr(getattr(self, "buffer", self), "raw", None)) is not None:
                raw.write = appender
            else:
                self.appender = appender

    def _size_of(self, data: Any) -> int:
        return memoryview(data).nbytes

    def write(self: Any, data: Any, /) -> int:
        if not self._passes():
            if isinstance(data, str):
                return len(data)
            if self.readable():  # What follows may be mapped, or read back.
                self.seek(self._size_of(data), os.SEEK_CUR)
            return int(self._size_of(data))
        count: int = super().write(data)  # type: ignore[misc]
        log = None if self._is_exiting() else self.log
        if log is not None and threading.current_thread() is threading.main_thread():
            log.written += self._size_of(data)
            if log.is_appended and not log.is_marked and (entries := journal.active()) is not None:
                with undiverted():
                    entries.grew(self.path, log.start, log.start + log.written, is_new=log.is_new)
        return count

    def writelines(self, lines: Iterable[Any], /) -> None:
        for line in lines:
            self.write(line)

    def truncate(self: Any, size: int | None = None, /) -> int:
        if not self._passes():
            return int(self.tell() if size is None else size)
        return int(super().truncate(size))  # type: ignore[misc]


class TextIOWrapper(_Guarded, io.TextIOWrapper):
    def _size_of(self, data: str) -> int:
        return len(data.encode(self.encoding, self.errors or "strict"))

    def seek(self, cookie: int, whence: int = os.SEEK_SET, /) -> int:
        """With mode "w+", to go back is to read the file and to write it again."""
        if self.log is not None and whence == os.SEEK_SET and self.readable() and "w" in self.mode:
            logs.note_rewritten(self.path)
            if (entries := journal.for_caller()) is not None:
                self.flush()
                with undiverted():
                    entries.reading(self.path)
                    entries.writing(self.path)
        return super().seek(cookie, whence)


class BufferedWriter(_Guarded, io.BufferedWriter):
    pass


class BufferedRandom(_Guarded, io.BufferedRandom):
    pass


class _Appender(NamedTuple):
    """Takes the place of a raw file's `write`, and tells the journal of each piece."""

    descriptor: int
    path: str
    write: Callable[[int, Any], int] = os.write
    is_exiting: Callable[[], bool] = sys.is_finalizing

    def __call__(self, data: Any) -> int:
        entries = None if self.is_exiting() else journal.of_main_thread()
        if entries is not None and (view := memoryview(data)).nbytes:
            with undiverted():
                entries.appended(self.path, Piece.of(view.cast("B"), os.fstat(self.descriptor).st_size))
        return self.write(self.descriptor, data)


class _Unbuffered(io.FileIO):
    appender: _Appender | None

    def write(self, data: Any, /) -> int:
        return (self.appender or super().write)(data)


class FileIO(_Guarded, _Unbuffered):
    pass


_handles: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_handles.clear)


def guard(file: Any, path: str, newline: str | None, diversion: Diversion | None, *, is_new: bool) -> Any:
    """Returns a file object in place of `file`, which `open` has just made."""
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return file
    handle: Any
    if isinstance(file, io.TextIOWrapper):
        mode = file.mode
        settings = file.encoding, file.errors, newline, file.line_buffering
        handle = TextIOWrapper(file.detach(), *settings)
        handle.mode = mode
    elif isinstance(file, io.FileIO):
        with file:
            handle = FileIO(file.name, file.mode, opener=lambda *_: os.dup(file.fileno()))
            if diversion is not None and file.fileno() in diversion.opened:
                diversion.opened[handle.fileno()] = diversion.opened.pop(file.fileno())
    else:
        handle = (BufferedRandom if file.readable() else BufferedWriter)(file.detach())
    handle.path = path
    if diversion is None:
        handle.adopt(is_new=is_new)
    elif handle.fileno() in diversion.opened:
        handle.origin = diversion.opened
    _handles[id(handle)] = handle
    return handle


def _alive() -> list[Any]:
    """Another thread may be opening one."""
    return [handle for reference in _handles.valuerefs() if (handle := reference()) is not None]


def _flushed() -> list[Any]:
    """The handles that are open, with nothing left in their buffers."""
    found = []
    for handle in _alive():
        with suppress(ValueError, OSError):  # Closed, detached, or on a full disk: the script will see that.
            handle.flush()
            found.append(handle)
    return found


def flush_all() -> None:
    """Python would flush a file as the script drops it, but the search for state may still hold it."""
    _flushed()


@atexit.register
def _finish_all() -> None:
    """An archive must be closed before its file, and our references change the order of that."""
    if any("b" in handle.mode for handle in _flushed()):
        kinds = [getattr(sys.modules[module], name) for module, name in _ARCHIVES if module in sys.modules]
        found = [each for each in gc.get_objects() if issubclass(type(each), (io.TextIOWrapper, *kinds))]
        for kind in (io.TextIOWrapper, *kinds):
            for each in (each for each in found if isinstance(each, kind)):
                with suppress(ValueError, OSError):
                    each.flush() if kind is io.TextIOWrapper else each.close()


def flush_before_reading(path: Any) -> None:
    """Likewise."""
    if _handles and threading.current_thread() is threading.main_thread():
        whole = os.path.abspath(os.fsdecode(path))
        for handle in [each for each in _alive() if each.path == whole]:
            with suppress(ValueError, OSError):
                handle.flush()


def _reconnect(descriptor: int, path: str, inode: int) -> None:
    """Point a descriptor that is still on its scratch file at the end of the real file."""
    with undiverted():
        if os.fstat(descriptor).st_ino != inode:
            return
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        real = os.open(path, flags | os.O_CREAT, 0o666)
        os.lseek(real, 0, os.SEEK_END)
        os.dup2(real, descriptor, inheritable=os.get_inheritable(descriptor))
        os.close(real)


def reconnect_all(diversion: Diversion) -> None:
    """A set-up is over. What it has left open goes on at the end of the real files."""
    handlers.empty_buffers()
    hdf5.make_real(diversion)
    handles = _flushed()
    inodes = {inode: path for path, inode in diversion.opened.values()}
    with undiverted():
        # Also copies of a descriptor, as when the script has pointed its standard output at a file.
        for descriptor in map(int, os.listdir("/proc/self/fd") if inodes else ()):
            with suppress(OSError):
                status = os.fstat(descriptor)
                path = inodes.get(status.st_ino)
                if path is not None and diversion.overlay.is_private(
                    os.readlink(f"/proc/self/fd/{descriptor}")
                ):
                    _reconnect(descriptor, path, status.st_ino)
    for handle in handles:
        if handle.log is None:
            if "r" not in handle.mode:
                handle.seek(0, os.SEEK_END)
            handle.adopt()


def go_to_ends(paths: set[str]) -> None:
    """These files have been given other contents."""
    for path in paths:
        logs.forget(path)
    for handle in _flushed():
        if handle.path in paths:
            handle.seek(0, os.SEEK_END)
            handle.adopt()


def abandon_all() -> None:
    """The script will run again from its first line. Nothing that this run has opened is written any more."""
    for handle in _flushed():
        handle.is_abandoned = True
    _handles.clear()


def mark_logs() -> logs.Marks:
    """Flush what the script has written, and say how far its logs have come. Call it for each snapshot."""
    handlers.pass_on_buffers()
    trackers.flush()
    return logs.mark({handle.path for handle in _flushed()})


def rewind(rank: int, mark: journal.Mark, marks: logs.Marks) -> None:
    """Undo what the steps since those marks have done, since they will be run again."""
    handlers.empty_buffers()
    trackers.flush()
    handles = _flushed()
    entries = journal.rewind(rank, mark, {handle.path for handle in handles}, _undo_stored)
    rolled = {entry.path: entry for entry in reversed(entries) if entry.act == Act.ROLLED}
    for path, entry in rolled.items():
        with suppress(OSError):
            log = logs.roll_back(path, entry.size, is_new=entry.is_new)
            for handle in (each for each in handles if each.path == path and each.origin is None):
                _reconnect(handle.fileno(), path, os.fstat(handle.fileno()).st_ino)
                handle.log = log
    for entry in entries:
        if entry.act == Act.GREW:
            logs.inherit(entry.path, entry.size, entry.end, is_new=entry.is_new)
        elif entry.act == Act.REWRITTEN:
            logs.note_rewritten(entry.path)
    _take_out_pieces(entries, marks, {handle.path for handle in handles})
    rewind_logs(marks)


def _take_out_pieces(entries: list[Entry], marks: logs.Marks, open_paths: set[str]) -> None:
    """Of the logs that have other writers too."""
    replaced = {entry.path for entry in entries if entry.act in (Act.ROLLED, Act.REWRITTEN)}
    appended: dict[str, list[Piece]] = {}
    for entry in entries:
        if entry.act == Act.APPENDED and entry.path not in replaced:
            appended.setdefault(entry.path, []).append(Piece(entry.size, entry.end, entry.proof))
    for path, pieces in appended.items():
        with undiverted(), suppress(OSError):
            start = logs.start_of_repeat(path, marks)
            if start is None or not shared_logs.is_whole_end(path, pieces, start):
                logs.note_shared(path)
                if not shared_logs.take_out(path, pieces) and path not in marks.keys() | open_paths:
                    os.unlink(path)


def _undo_stored(act: str, path: str, changes: list[str]) -> None:
    store = usage.databases() if act == Act.ROWS else shelves
    store.undo(path, changes)


def rewind_logs(marks: logs.Marks) -> None:
    """Take out what the steps since `marks` have added, since they will be run again."""
    handles = _flushed()
    rewound = logs.rewind(marks)
    for handle in handles:
        if handle.path in rewound and handle.origin is None:
            handle.seek(0, os.SEEK_END)
    logs.remove_empty(rewound - marks.keys() - {handle.path for handle in handles})
