"""The script's LMDB stores. To put a key again does no harm, so only what the loop reads back is state."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from closeranks._util.imports import set_methods
from closeranks.files import usage
from closeranks.files.diversion import Purpose, current


@dataclass
class _Transaction:
    path: str
    environment: int
    may_write: bool
    has_changes: bool = False


_transactions: "weakref.WeakKeyDictionary[Any, _Transaction]" = weakref.WeakKeyDictionary()


def loop_begins() -> None:
    """A replacement's set-up makes the set-up's changes too."""
    for each in list(_transactions.values()):
        each.has_changes = False


def uncommitted() -> Iterator[str]:
    """The paths of those with changes that a kill would lose."""
    return (each.path for each in list(_transactions.values()) if each.has_changes)


def _begin(real: Callable[..., Any], environment: Any, *arguments: Any, **options: Any) -> Any:
    transaction = real(environment, *arguments, **options)
    if not environment.flags()["readonly"] and usage.is_scripts():
        may_write = bool(arguments[2] if len(arguments) > 2 else options.get("write"))
        _transactions[transaction] = _Transaction(environment.path(), id(environment), may_write)
    return transaction


def _use(name: str, real: Callable[..., Any], self: Any, *arguments: Any, **options: Any) -> Any:
    if (known := _transactions.get(self)) is None:
        return real(self, *arguments, **options)
    if name in ("put", "delete", "drop") and (diversion := current()) is not None:
        if name != "put" or diversion.purpose is not Purpose.SET_UP:
            return True
        if len(arguments) < 4:
            options["overwrite"] = False
    tables = usage.watch.tables_of(known.environment, known.path)
    if name in ("commit", "abort", "__exit__"):
        known.has_changes = False
    elif tables is not None:
        is_write = name not in ("get", "stat", "cursor") or (name == "cursor" and known.may_write)
        known.has_changes |= is_write
        tables.written.update([""] if is_write else [])
        tables.read.update([""] if name in ("pop", "replace") or not is_write else [])
    return real(self, *arguments, **options)


def _method(call: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: call(real, *arguments, **options)


def guard(lmdb: ModuleType) -> None:
    names = "get", "stat", "cursor", "put", "delete", "drop", "pop", "replace", "commit", "abort", "__exit__"
    kind = lmdb.Transaction
    set_methods(kind, {name: _method(partial(_use, name), getattr(kind, name)) for name in names})
    set_methods(lmdb.Environment, {"begin": _method(_begin, lmdb.Environment.begin)})
