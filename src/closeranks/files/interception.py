"""Replaces the functions by which Python code reaches the file system, so that a diversion can answer them.

Without a diversion each replacement tells the journal, and calls the original. Native code and other programs
go past all this, except for the writers that `_NATIVE` lists.
"""

import builtins
import inspect
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from types import FunctionType, ModuleType
from typing import Any

from closeranks._util.imports import Replacement, after_import, replace_everywhere
from closeranks.files import (
    handlers,
    handles,
    hdf5,
    journal,
    lmdb_stores,
    noting,
    outputs,
    removals,
    set_up_files,
    shelves,
    trackers,
    usage,
)
from closeranks.files.diversion import (
    Diversion,
    Purpose,
    current,
    is_scripts_call,
    make_owed_folder,
    undiverted,
)
from closeranks.files.overlay import Overlay, absolute, is_writing

_Call = Callable[..., Any]
_REWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_NATIVE = (
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name", _REWRITE),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f", _REWRITE),
    ("safetensors.torch", "serialize_file", 1, "filename", _REWRITE),
    ("safetensors.numpy", "serialize_file", 1, "filename", _REWRITE),
    ("safetensors.torch", "load_file", 0, "filename", os.O_RDONLY),
    ("safetensors.numpy", "load_file", 0, "filename", os.O_RDONLY),
    ("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where", _REWRITE),
    ("pandas.io.parquet", "PyArrowImpl.write", 2, "path", _REWRITE),
    ("cv2", "imwrite", 0, "filename", _REWRITE),
)
"""Functions that hand a path to native code: module, name, the path's position and keyword, and its use."""


def _before_writing(path: Any, *, is_whole: bool = True, is_folder: bool = False) -> None:
    make_owed_folder(path)
    noting.note_temporary(path)
    set_up_files.note(path)
    outputs.note(path, is_whole=is_whole, is_folder=is_folder)


@contextmanager
def _changing(diversion: Diversion) -> Iterator[Overlay]:
    diversion.on_divert()
    with undiverted(), diversion.lock:
        yield diversion.overlay


def _located(diversion: Diversion, path: Any, dir_fd: int | None = None) -> Any:
    if not diversion.overlay:
        return path
    with undiverted(), diversion.lock:
        name = absolute(path, dir_fd)
        return path if name is None or (backing := diversion.overlay.locate(name)) == name else backing


def _os_open(real: _Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
    if flags & os.O_CREAT:
        _before_writing(path, is_whole=bool(flags & os.O_TRUNC))
    if (diversion := current()) is None:
        return real(path, flags, mode, dir_fd=dir_fd)
    if not is_writing(flags) or flags & os.O_TMPFILE == os.O_TMPFILE:
        return real(_located(diversion, path, dir_fd), flags, mode, dir_fd=dir_fd)
    with _changing(diversion) as overlay:
        if (name := absolute(path, dir_fd)) is None:
            return real(path, flags, mode, dir_fd=dir_fd)
        if diversion.purpose is Purpose.SET_UP and overlay.is_foreign(name):
            if flags & os.O_RDWR and not flags & os.O_EXCL:  # It may be mapped or locked, so it must be real.
                descriptor = real(overlay.locate(name), flags & ~os.O_TRUNC, mode)
                diversion.opened.pop(descriptor, None)
                return descriptor
            flags = flags & ~os.O_EXCL | os.O_TRUNC  # The first run made it. A long log is not copied.
        elif diversion.purpose is Purpose.PASSING and overlay.is_foreign(name):
            flags &= ~os.O_EXCL
        descriptor = real(overlay.for_writing(name, flags), flags, mode)
        diversion.opened[descriptor] = name, os.fstat(descriptor).st_ino
        return descriptor


def _open(
    real: _Call,
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: _Call | None = None,
) -> Any:
    diversion = current()
    is_plain = opener is None and isinstance(file, str | bytes | os.PathLike) and isinstance(mode, str)
    if is_plain and diversion is not None:
        opener = partial(os.open, mode=0o666)
    if is_plain and mode.strip("rbt"):
        _before_writing(file, is_whole="w" in mode)
    elif is_plain:
        handles.flush_before_reading(file)
        outputs.note_read(file)
    if not (is_plain and mode.strip("rbt") and is_scripts_call()):
        return real(file, mode, buffering, encoding, errors, newline, closefd, opener)
    is_new = "a" in mode and not os.path.exists(file)
    opened = real(file, mode, buffering, encoding, errors, newline, closefd, opener)
    return handles.guard(opened, os.path.abspath(os.fsdecode(file)), newline, diversion, is_new=is_new)


def _read(real: _Call, path: Any, *args: Any, **kwargs: Any) -> Any:
    if (diversion := current()) is not None:
        path = _located(diversion, path, kwargs.get("dir_fd"))
    return real(path, *args, **kwargs)


def _access(real: _Call, path: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return _read(real, path, *args, **kwargs)
    except FileNotFoundError:
        return False


def _names_in(path: Any) -> list[str] | None:
    """None if the real folder is to be read."""
    diversion = current()
    if diversion is None or not diversion.overlay or isinstance(path, bytes):
        return None
    with undiverted(), diversion.lock:
        name = absolute("." if path is None else path)
        return None if name is None else diversion.overlay.changed_listing(name)


def _listdir(real: _Call, path: Any = None) -> Any:
    return real(path) if (names := _names_in(path)) is None else names


class _DirEntry:
    def __init__(self, folder: str, name: str) -> None:
        self.name = name
        self.path = os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(os.lstat(self.path).st_mode)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class Listing:
    """What `os.scandir` returns, for given names."""

    def __init__(self, folder: str, names: list[str]) -> None:
        self._entries = (_DirEntry(folder, name) for name in names)

    def __iter__(self) -> "Listing":
        return self

    __enter__ = __iter__

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries.close()

    __exit__ = close


def _scandir(real: _Call, path: Any = None) -> Any:
    names = _names_in(path)
    return real(path) if names is None else Listing("." if path is None else os.fspath(path), names)


def _change(act: _Call, real: _Call, path: Any, *args: Any, **kwargs: Any) -> Any:
    """`act` takes the diversion, the absolute path, and a function that makes the real call on any path."""
    if act is _mkdir:
        _before_writing(path, is_folder=True)
    if (diversion := current()) is None:
        return real(path, *args, **kwargs)
    with _changing(diversion):
        if (name := absolute(path, kwargs.get("dir_fd"))) is None:
            return real(path, *args, **kwargs)
        return act(diversion, name, lambda place: real(place, *args, **kwargs))


def _mkdir(diversion: Diversion, path: str, real: _Call) -> None:
    overlay = diversion.overlay
    # A set-up that runs again finds the folders that it made the first time.
    if diversion.purpose is Purpose.ATTEMPT or not (overlay.is_foreign(path) and os.path.isdir(path)):
        real(overlay.for_creating(path))


def _set_attributes(diversion: Diversion, path: str, real: _Call) -> None:
    if not diversion.overlay.is_foreign(path):
        real(diversion.overlay.locate(path))


def _truncate(diversion: Diversion, path: str, real: _Call) -> None:
    real(diversion.overlay.for_writing(path, os.O_WRONLY))


def _remove(how: Callable[[Overlay, str], None], diversion: Diversion, path: str, real: _Call) -> None:
    try:
        how(diversion.overlay, path)
    except FileNotFoundError:
        if diversion.purpose is Purpose.ATTEMPT:  # Other code has run before, and removed it then.
            raise


def _unlink(real: _Call, path: Any, *, dir_fd: int | None = None) -> Any:
    if removals.is_watching() and current() is None:
        removals.note(path, dir_fd)
    return _change(partial(_remove, Overlay.remove_file), real, path, dir_fd=dir_fd)


def _rmtree(real: _Call, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
    if current() is None:
        real(path, ignore_errors, *args, **kwargs)
    elif os.path.lexists(path) or not (ignore_errors or args or kwargs):
        _change(partial(_remove, Overlay.remove_tree), real, path)


def _rename(real: _Call, src: Any, dst: Any, **folders: Any) -> Any:
    _before_writing(dst)
    if (diversion := current()) is None:
        outputs.note_moved(src, dst)
        return real(src, dst, **folders)
    with _changing(diversion) as overlay:
        source = absolute(src, folders.get("src_dir_fd"))
        target = absolute(dst, folders.get("dst_dir_fd"))
        return (
            real(src, dst, **folders) if source is None or target is None else overlay.rename(source, target)
        )


def _symlink(real: _Call, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    def act(diversion: Diversion, path: str, _: _Call) -> None:
        overlay = diversion.overlay
        if diversion.purpose is Purpose.ATTEMPT or not (overlay.is_foreign(path) and os.path.islink(path)):
            place = overlay.for_creating(path)
            target = os.path.normpath(os.path.join(os.path.dirname(path), os.fsdecode(src)))
            real(src if place == path else overlay.locate(target), place)

    _before_writing(dst)
    return _change(act, partial(real, src), dst, *args, **kwargs)


def _link(real: _Call, src: Any, dst: Any, **kwargs: Any) -> None:
    if current() is None:
        real(src, dst, **kwargs)
    else:  # A second name would let a later write through to the real file.
        shutil.copyfile(src, dst)


def _redirected(path: Any, flags: int, diversion: Diversion) -> Any:
    if not is_writing(flags):
        return _located(diversion, path)
    with _changing(diversion) as overlay:
        name = None if "://" in str(path) else absolute(path)
        return path if name is None else overlay.for_writing(name, flags)


def _replace_native(dotted: str, position: int, keyword: str, flags: int, module: ModuleType) -> None:
    *owners, name = dotted.split(".")
    owner = getattr(module, owners[0], None) if owners else module
    if (real := getattr(owner, name, None)) is None:
        return

    @wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        path = args[position] if position < len(args) else kwargs.get(keyword)
        if is_writing(flags):
            _before_writing(path)
        else:
            outputs.note_read(path)
        if (diversion := current()) is not None:
            if keyword in kwargs:
                kwargs[keyword] = _redirected(kwargs[keyword], flags, diversion)
            elif position < len(args):
                args = (
                    *args[:position],
                    _redirected(args[position], flags, diversion),
                    *args[position + 1 :],
                )
        elif (log := journal.for_caller()) is not None:
            with undiverted():
                noting.note_open(log, path, "w" if is_writing(flags) else "r")
        return real(*args, **kwargs)

    setattr(owner, name, call)


def _replacements() -> Iterator[Replacement]:
    calls: dict[str, _Call] = {
        "open": _os_open,
        "access": _access,
        "listdir": _listdir,
        "scandir": _scandir,
        "mkdir": partial(_change, _mkdir),
        "truncate": partial(_change, _truncate),
        "rmdir": partial(_change, partial(_remove, Overlay.remove_folder)),
        "symlink": _symlink,
        "link": _link,
        **dict.fromkeys(("remove", "unlink"), _unlink),
        **dict.fromkeys(("rename", "replace"), _rename),
        **dict.fromkeys(("stat", "lstat", "readlink", "listxattr", "getxattr"), _read),
        **dict.fromkeys(("chmod", "chown", "utime", "setxattr"), partial(_change, _set_attributes)),
    }
    calls |= {name: partial(noting.journaled, note, calls[name]) for name, note in noting.OS_CALLS.items()}
    yield from (Replacement(os, name, call) for name, call in calls.items())
    yield Replacement(io, "open", partial(noting.journaled, noting.note_open, _open))
    yield Replacement(shutil, "rmtree", partial(noting.journaled, noting.note_rmtree, _rmtree))


def _redirect_closers() -> None:
    """A temporary file is removed by the `os.unlink` that one of its closer's methods took as a default."""
    for method in map(inspect.unwrap, vars(vars(tempfile)["_TemporaryFileCloser"]).values()):
        if isinstance(method, FunctionType) and method.__defaults__:
            real = inspect.unwrap(os.unlink)
            method.__defaults__ = tuple(os.unlink if each is real else each for each in method.__defaults__)


@cache
def watch_stores() -> None:
    """For the life of the process. A job that another launcher has started needs only this part."""
    after_import("sqlite3", lambda _: usage.databases().install())
    after_import("dbm", shelves.guard_dbm)
    after_import("shelve", shelves.guard)
    after_import("h5py", partial(hdf5.guard, _redirected, _before_writing))
    after_import("lmdb", lmdb_stores.guard)


@cache
def install() -> None:
    """For the life of the process."""
    replace_everywhere(_replacements())
    assert isinstance(builtins.open, Replacement)
    # It tries each folder by writing to it, under a lock that an overlay would wait for.
    vars(tempfile)["_get_default_tempdir"] = undiverted()(vars(tempfile)["_get_default_tempdir"])
    _redirect_closers()
    trackers.install()
    watch_stores()
    after_import("logging.handlers", handlers.guard)
    for module_name, *native in _NATIVE:
        after_import(module_name, partial(_replace_native, *native))  # type: ignore[arg-type]
