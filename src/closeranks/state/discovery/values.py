"""Immutable values, and classes and functions by name. Reading one back calls nothing that it names."""

import datetime
import re
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from importlib import import_module
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, Self
from uuid import UUID

import numpy as np
import torch

from closeranks.state.discovery.liveness import nested_code
from closeranks.state.discovery.schema import UnrestorableError
from closeranks.state.discovery.scope import is_standard_service
from closeranks.tensors.checksums import checksum_of_bytes

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_NEVER_NAMED = frozenset(
    {"eval", "exec", "compile", "open", "getattr", "setattr", "__import__", "breakpoint"}
)


def _of_torch(name: str) -> Any:
    return getattr(torch, name.removeprefix("torch."))


def _bounds(value: Any) -> list[Any]:
    return [None if part is None else int(part) for part in (value.start, value.stop, value.step)]


_KINDS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "dtype": (torch.dtype | torch.layout | torch.memory_format, str, _of_torch),
    "device": (torch.device, str, torch.device),
    "size": (torch.Size, list, torch.Size),
    "scalar": (
        np.generic,
        lambda scalar: [scalar.dtype.str, scalar.tobytes()],
        lambda data: np.frombuffer(data[1], np.dtype(data[0]))[0] if data[1] else np.dtype(data[0]).type(),
    ),
    "numpy dtype": (np.dtype, lambda dtype: dtype.str, np.dtype),
    "complex": (complex, repr, complex),
    "range": (range, _bounds, lambda data: range(*data)),
    "slice": (slice, _bounds, lambda data: slice(*data)),
    "path": (PurePath, lambda path: bytes(path), lambda data: Path(data.decode(errors="surrogateescape"))),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda data: datetime.timedelta(*data),
    ),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "uuid": (UUID, str, UUID),
    "pattern": (re.Pattern, lambda pattern: [pattern.pattern, pattern.flags], lambda data: re.compile(*data)),
    "ellipsis": (type(...), str, lambda _: ...),
}
_tags: dict[type, str] = {}


_ANSWERS = {"is_alive": False, "locked": False, "acquire": True}
"""The thread has ended with its process, and so holds no lock."""


class StandIn:
    """A newcomer's logger or profiler, where the loop had made one. It takes every call and does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return (lambda *_, **__: _ANSWERS[name]) if name in _ANSWERS else self

    def __call__(self, *arguments: Any, **options: Any) -> "StandIn":
        return _Answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __repr__(self) -> str:
        return "<lost with its process>"


class LostWorker(StandIn):
    """A newcomer's queue or pool, where the loop had made one, with a thread or a process behind it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name in ("join", "close", "shutdown", "terminate") or name.startswith("_"):
            return super().__getattr__(name)
        raise UnrestorableError(lost_worker(self._name))


def lost_worker(name: str) -> str:
    return (
        f"`{name}` is a queue or a pool that the loop made, and what works for it is lost with its process. "
        "Make it before the loop."
    )


class _Answer(StandIn):
    """What a stand-in's call returns. No decision may rest on it."""

    def __bool__(self) -> bool:
        raise UnrestorableError(
            "the script goes by the answer of an event, a queue, a logger or the like that the loop made, "
            "and that was lost with its process. Make it before the loop, or keep the answer in a variable."
        )


def _tag(kind: type) -> str:
    if kind not in _tags:
        _tags[kind] = next((tag for tag, (base, _, _) in _KINDS.items() if issubclass(kind, base)), "")
    return _tags[kind]


def is_value(kind: type) -> bool:
    return bool(_tag(kind))


def encode(value: Any) -> list[Any]:
    tag = _tag(type(value))
    return ["value", tag, _KINDS[tag][1](value)]


def decode(tag: str, data: Any) -> Any:
    return _KINDS[tag][2](data)


def device_here(name: str, own: torch.device) -> torch.device:
    """A newcomer may have another GPU than the rank that stored the name. Tensors move in the same way."""
    device = torch.device(name)
    return own if device.type == own.type and device.index is not None else device


def encode_atom(value: Any) -> Any:
    """msgpack takes neither a long integer nor a string with a lone surrogate."""
    if type(value) is int and value.bit_length() >= 64:
        return ["int", hex(value)]
    if type(value) is str and not value.isascii():
        return ["str", value.encode(errors="surrogatepass")]
    return value


def same_atoms(one: Any, other: Any) -> bool:
    """To the bit: 0.0 is not -0.0, and 1 is not True."""
    kind = type(one)
    return kind is type(other) and kind in ATOMS and one == other and (kind is not float or one != 0)


def name_of(value: Any) -> list[str] | None:
    """The module and the name under which a library's class or function can be found."""
    module = getattr(value, "__module__", None) or ("numpy" if isinstance(value, np.ufunc) else None)
    if isinstance(module, str) and module in sys.modules:
        for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
            try:
                if isinstance(name, str) and named(module, name) is value:
                    return [module, name]
            except (AttributeError, LookupError):
                continue
    return None


def named(module: str, name: str) -> Any:
    if is_standard_service(module) or (module == "builtins" and name in _NEVER_NAMED):
        raise LookupError(f"{module}.{name}")
    return reduce(getattr, name.split("."), import_module(module))


def fingerprint(code: CodeType) -> int:
    """It does not depend on the line, so an edit elsewhere in the file leaves it alone."""
    constants = [each for each in code.co_consts if type(each) in ATOMS]
    return checksum_of_bytes(code.co_code + repr((code.co_names, code.co_freevars, constants)).encode())


def find_code(outer: Iterable[CodeType], name: str, wanted: int) -> CodeType | None:
    """Among the functions that `outer` define. One that was edited is found if it alone has its name."""
    found = {code for each in outer for code in (each, *nested_code(each)) if code.co_qualname == name}
    same = [code for code in found if fingerprint(code) == wanted]
    if not same and len(found) == 1 and not name.endswith("<lambda>"):
        return found.pop()
    return min(same, key=lambda code: code.co_firstlineno, default=None)
