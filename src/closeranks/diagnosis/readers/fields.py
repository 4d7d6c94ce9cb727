"""Checks and converts the fields of a PyTorch dump."""

import re
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Any

import msgspec

from closeranks.diagnosis.calls import Call, Shapes, fingerprint
from closeranks.diagnosis.errors import UnusableError
from closeranks.diagnosis.readers import limits
from closeranks.diagnosis.stacks import is_users
from closeranks.recorder import Site
from closeranks.recorder.export import TORCH_TYPE_NAMES
from closeranks.recorder.records import MAX_RANKS, Span, spans_of

Entry = dict[str, Any]

_TYPE_NAMES = {torch_name: name for name, torch_name in TORCH_TYPE_NAMES.items()}
_NAME = re.compile(r"(?:([^:\s]*):)?\s*(\S*)(?:\s+-?\d+\s*(?:->|<-)\s*(\d{1,9})\b)?")
_CALL_KEYS = ("profiling_name", "input_sizes", "output_sizes", "input_dtypes", "output_dtypes")


class Signature(msgspec.Struct, frozen=True):
    """What one distinct combination of name, sizes and types means."""

    call: Call
    fingerprint: int
    is_p2p: bool
    peer: int | None
    library: str


def text(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError(f"a name is of type {type(value).__name__}")
    return str(value)[: limits.TEXT].encode(errors="replace").decode()


def integer(value: Any) -> int:
    number = int(value)
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError("a number does not fit in 64 bits")
    return number


@lru_cache(maxsize=256)
def members(ranks: str) -> tuple[Span, ...]:
    """Parse a string such as "[0, 1]"."""
    numbers = [int(rank) for rank in re.findall(r"-?\d+", ranks)]
    if len(set(numbers)) != len(numbers) or not all(0 <= rank < MAX_RANKS for rank in numbers):
        raise ValueError(f"a group's ranks repeat, or lie outside the limit of 0 to {MAX_RANKS - 1}")
    return spans_of(numbers)


def _shapes(sizes: Any) -> Shapes:
    if len(sizes or ()) > limits.TENSORS or any(len(shape) > limits.DIMENSIONS for shape in sizes or ()):
        raise UnusableError(
            f"an operation is past the limit of {limits.TENSORS} tensors of {limits.DIMENSIONS} dimensions"
        )
    return tuple(tuple(map(integer, shape)) for shape in sizes or ())


class _Signatures(dict[bytes, Signature]):
    def __missing__(self, key: bytes) -> Signature:
        name, inputs, outputs, input_types, output_types = msgspec.msgpack.decode(key)
        match = _NAME.match(text(name))
        assert match, "every part of the pattern is optional"
        library, op, peer = match.groups()
        if op == "recvAnySource":
            op = "recv"
        types = {text(dtype) for dtype in (*(input_types or ()), *(output_types or ()))}
        dtypes = tuple(sorted(_TYPE_NAMES.get(dtype, dtype.lower()) for dtype in types))
        call = Call(op, _shapes(inputs), _shapes(outputs), dtypes)
        if len(self) > 20_000:
            self.clear()
        self[key] = Signature(
            call, fingerprint(call), call.is_p2p, int(peer) if peer else None, library or ""
        )
        return self[key]


_signatures = _Signatures()
_encode = msgspec.msgpack.Encoder().encode


def signatures(entries: list[Entry]) -> list[Signature]:
    """One for each entry. Entries repeat, so each is turned into a key in C and looked up."""
    calls: Iterator[tuple[Any, ...]] = map(itemgetter(*_CALL_KEYS), entries)
    try:
        return list(map(_signatures.__getitem__, map(_encode, calls)))
    except KeyError:  # Early formats have no types.
        calls = ((entry["profiling_name"], *map(entry.get, _CALL_KEYS[1:])) for entry in entries)
        return list(map(_signatures.__getitem__, map(_encode, calls)))


def site_of(entry: Entry) -> Site | None:
    """The innermost Python frame outside torch and the standard library."""
    for frame in entry.get("frames") or ():
        if is_users(frame["filename"]):
            return Site(text(frame["filename"]), integer(frame["line"]), text(frame["name"]))
    return None
