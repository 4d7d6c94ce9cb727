"""Plain values that are small enough to be noted whole, and how one is put back."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from closeranks.backend.devices import CPU
from closeranks.state import codec
from closeranks.state.data.batches import SCALARS
from closeranks.state.data.reach import Slot

MOST_ITEMS = 1024
_MOST_BYTES = 1 << 16
_CONTAINERS = (list, tuple, deque, dict, set, defaultdict, Counter, OrderedDict)
ABSENT = object()
ENCODED_ABSENT = b""


def is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_fields"))


def restore(slot: Slot, data: bytes) -> None:
    if data == ENCODED_ABSENT:
        slot.holder.pop(slot.key, None)
    elif encoded(slot.holder.get(slot.key, ABSENT)) != data:
        _put(slot, codec.from_bytes(data, CPU))


def swapped(slot: Slot, data: bytes) -> AbstractContextManager[None]:
    """Unlike `restore`, it leaves the object that stands there untouched, and puts that back."""
    return holding(slot, ABSENT if data == ENCODED_ABSENT else codec.from_bytes(data, CPU))


@contextmanager
def holding(slot: Slot, other: Any) -> Iterator[None]:
    def put(value: Any) -> None:
        if value is ABSENT:
            slot.holder.pop(slot.key, None)
        else:
            slot.holder[slot.key] = value

    present = slot.holder.get(slot.key, ABSENT)
    put(other)
    try:
        yield
    finally:
        put(present)


def _is_key(value: Any) -> bool:
    """Whether a copy of it finds the same item, which that of a tensor does not."""
    return all(map(_is_key, value)) if type(value) is tuple else not isinstance(value, Tensor)


def is_small(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.is_cpu and value.numel() * value.element_size() <= _MOST_BYTES
    if isinstance(value, np.ndarray | np.generic):
        return value.nbytes <= _MOST_BYTES
    if not is_container(value):
        return type(value) in SCALARS
    if depth >= 2 or len(value) > MOST_ITEMS >> 6 * depth:
        return False
    keys = value if isinstance(value, dict | set) else ()
    items = value.values() if isinstance(value, dict) else value
    return all(map(_is_key, keys)) and all(is_small(item, depth + 1) for item in items)


def encoded(value: Any) -> bytes | None:
    if value is ABSENT:
        return ENCODED_ABSENT
    try:
        return codec.to_bytes(value) if is_small(value) else None
    except (codec.UnsavableError, UnicodeError):
        return None


def _is_alike(one: Any, other: Any) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _put(slot: Slot, value: Any) -> None:
    """In place where that is possible, since a running generator may hold the same object."""
    present: Any = slot.holder.get(slot.key)
    if present.__class__ != value.__class__:
        slot.holder[slot.key] = value
    elif isinstance(present, list):
        present[:] = value
    elif isinstance(present, deque):
        present.clear()
        present.extend(value)
    elif isinstance(present, dict | set):
        present.clear()
        present.update(value)
    elif isinstance(present, Tensor) and _is_alike(present, value):
        present.detach().copy_(value)
    elif type(present) is np.ndarray and present.flags.writeable and _is_alike(present, value):
        present[...] = value
    else:
        slot.holder[slot.key] = value
