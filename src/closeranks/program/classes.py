"""Lets a second run of the script have the first run's class objects.

Compiled code is guarded by the identity of the classes that it saw, so with new ones Dynamo would trace it
again. The class statement still runs, and the old object takes the new one's contents, whole.
"""

import builtins
from collections import Counter
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_MADE_BY_TYPE = frozenset({"__dict__", "__weakref__", "__module__", "__doc__"})
_OF_THE_TYPE = frozenset({"__slots__", "__class__", "__name__", "__qualname__", "__bases__", "__mro__"})
"""A class body may define these for its instances, but `setattr` would not."""


class Classes:
    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users
        self._known: dict[tuple[int, int], tuple[CodeType, type]] = {}
        self._counts: Counter[int] = Counter()
        self._build = builtins.__build_class__

    def install(self) -> None:
        builtins.__build_class__ = self._build_class  # type: ignore[assignment]

    def uninstall(self) -> None:
        builtins.__build_class__ = self._build

    def begin_run(self) -> None:
        self._counts.clear()

    def _build_class(self, body: FunctionType, name: str, /, *bases: Any, **keywords: Any) -> Any:
        new = self._build(body, name, *bases, **keywords)
        code = body.__code__
        if not self._is_users(code.co_filename) or not _is_plain(new):
            return new
        self._counts[id(code)] += 1
        key = id(code), self._counts[id(code)]
        _, old = self._known.get(key, (code, None))
        if old is None or old.__bases__ != new.__bases__:
            self._known[key] = code, new
            return new
        _refill(old, new)
        return old


def _is_plain(cls: Any) -> bool:
    """Whether nothing but its own functions can have kept hold of it while it was made."""
    if type(cls) is not type or not _OF_THE_TYPE.isdisjoint(vars(cls)):
        return False
    return not any("__init_subclass__" in vars(base) for base in cls.__mro__[1:-1])


def _refill(old: type, new: type) -> None:
    for name in vars(old).keys() - vars(new).keys() - _MADE_BY_TYPE:
        delattr(old, name)
    for name, value in vars(new).items():
        if name not in ("__dict__", "__weakref__"):
            setattr(old, name, value)
            _redirect(value, old, new, set())


def _redirect(value: Any, old: type, new: type, seen: set[int]) -> None:
    """`super()` finds its class in a cell that all methods share, under whatever decorators."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner = [getattr(value, name, None) for name in ("__func__", "__wrapped__", "fget", "func")]
    for cell in value.__closure__ or () if isinstance(value, FunctionType) else ():
        try:
            if cell.cell_contents is new:
                cell.cell_contents = old
            else:
                inner.append(cell.cell_contents)
        except ValueError:  # It is empty.
            pass
    for part in inner:
        if isinstance(part, FunctionType | classmethod | staticmethod):
            _redirect(part, old, new, seen)
