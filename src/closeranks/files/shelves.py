"""The script's shelves. Each change is noted in the journal, and a diversion changes none that is there."""

import json
import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from closeranks.files import journal, usage
from closeranks.files.diversion import Purpose, current, undiverted
from closeranks.files.undo import Act, LostFileError

_READING = "__getitem__", "get", "__contains__", "__iter__", "__len__"
_shelves: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""The last to be opened at each path."""
_unsaved: set[str] = set()


def path_of(shelf: Any) -> str:
    """Empty if it has none, or is closed."""
    is_open = type(shelf.dict).__name__ not in ("_ClosedDict", "NoneType")
    return str(vars(shelf).get("_path", "")) if is_open else ""


def _tables_of(shelf: Any) -> usage.Tables | None:
    return usage.watch.tables_of(id(shelf), vars(shelf).get("_path", "")) if usage.is_scripts() else None


def _reading(real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    def read(self: Any, *arguments: Any, **options: Any) -> Any:
        if (tables := _tables_of(self)) is not None:
            tables.read.add("")
        return real(self, *arguments, **options)

    return read


def _changing(real: Callable[..., None]) -> Callable[..., None]:
    @wraps(real)
    def change(self: Any, key: str, *value: Any) -> None:
        name = key.encode(self.keyencoding)
        if (diversion := current()) is not None:
            if diversion.purpose is not Purpose.SET_UP or name in self.dict:
                return
        elif (tables := _tables_of(self)) is not None:
            tables.written.add("")
            if (path := path_of(self)) and (entries := journal.active()) is not None:
                old = self.dict[name].hex() if name in self.dict else None
                with undiverted():
                    entries.stored(Act.SHELVED, path, json.dumps([name.hex(), old]))
            _unsaved.add(path)
        real(self, key, *value)

    return change


def _save(store: Any) -> None:
    if hasattr(store, "sync"):
        store.sync()


def make_durable() -> None:
    """A dbm keeps its index in memory."""
    while _unsaved:
        if (shelf := _shelves.get(_unsaved.pop())) is not None and path_of(shelf):
            with suppress(OSError):
                _save(shelf.dict)


def undo(path: str, changes: list[str]) -> None:
    dbm = import_module("dbm")
    shelf = _shelves.get(path)
    is_open = shelf is not None and bool(path_of(shelf))
    if not is_open and not dbm.whichdb(path):
        return
    try:
        with nullcontext(_shelves[path].dict) if is_open else dbm.open(path, "w") as store:
            for key, old in map(json.loads, reversed(changes)):
                if old is not None:
                    store[bytes.fromhex(key)] = bytes.fromhex(old)
                elif bytes.fromhex(key) in store:
                    del store[bytes.fromhex(key)]
            _save(store)
    except dbm.error as error:
        raise LostFileError(f"the shelf {path} cannot be put back: {error}") from None
    if shelf is not None:
        shelf.cache.clear()


def guard_dbm(dbm: ModuleType) -> None:
    real = dbm.open

    @wraps(real)
    def opening(file: Any, flag: str = "r", *arguments: Any, **options: Any) -> Any:
        return real(file, "c" if flag == "n" and current() is not None else flag, *arguments, **options)

    vars(dbm)["open"] = opening


def guard(shelve: ModuleType) -> None:
    real = shelve.DbfilenameShelf.__init__

    @wraps(real)
    def opening(self: Any, filename: Any, *arguments: Any, **options: Any) -> None:
        real(self, filename, *arguments, **options)
        self._path = os.path.realpath(os.fsdecode(filename))
        _shelves[self._path] = self

    shelve.DbfilenameShelf.__init__ = opening
    for name in _READING:
        setattr(shelve.Shelf, name, _reading(getattr(shelve.Shelf, name)))
    for name in ("__setitem__", "__delitem__"):
        setattr(shelve.Shelf, name, _changing(getattr(shelve.Shelf, name)))
