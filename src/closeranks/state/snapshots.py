"""Copies of all of a rank's protected state, in memory that its agent holds."""

import mmap
import os
import struct
from collections.abc import Callable, Sequence
from itertools import accumulate

import msgspec
import torch
from torch import Tensor

from closeranks.state.codec import Outline
from closeranks.state.layouts import memory_of
from closeranks.state.protected import ProtectedState, Small

_GENERATIONS = 2
_ENTRY = struct.Struct("qq")
"""A generation's step plus one, or 0 while it is not whole, and the length of its index."""
_ALIGNMENT = 64


class _Index(msgspec.Struct, array_like=True):
    small: Small
    outline: Outline


def _offsets(start: int, tensors: Sequence[Tensor]) -> list[int]:
    """Where each tensor lies, after `start` bytes of index, and at last where they end."""
    return list(
        accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in (start, *(t.nbytes for t in tensors)))
    )


class Snapshots:
    """A new generation overwrites the oldest, so a kill in the middle of one loses nothing."""

    def __init__(self, borrow: Callable[..., int]) -> None:
        self._borrow = borrow
        self._table = borrow("snapshots")
        self._files: dict[int, int] = {}
        self._memories: dict[int, Tensor] = {}

    def _entry(self, slot: int) -> tuple[int, int]:
        step, length = _ENTRY.unpack(
            os.pread(self._table, _ENTRY.size, slot * _ENTRY.size).ljust(_ENTRY.size, b"\0")
        )
        return step - 1, length

    def _set_entry(self, slot: int, step: int, length: int = 0) -> None:
        os.pwrite(self._table, _ENTRY.pack(step + 1, length), slot * _ENTRY.size)

    def _slots(self) -> dict[int, int]:
        return {step: slot for slot in range(_GENERATIONS) if (step := self._entry(slot)[0]) >= 0}

    def steps(self) -> tuple[int, ...]:
        """The steps at whose start a whole snapshot was taken."""
        return tuple(sorted(self._slots()))

    def _memory(self, slot: int, size: int = 0) -> Tensor:
        if slot not in self._files:
            self._files[slot] = self._borrow(f"snapshot-{slot}", exclusive=True)
        file = self._files[slot]
        if os.fstat(file).st_size < size:
            os.ftruncate(file, size + (1 << 16))  # The index grows a little from step to step.
            self._memories.pop(slot, None)
        if slot not in self._memories:
            self._memories[slot] = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
        return self._memories[slot]

    def take(self, step: int, small: Small, outline: Outline, tensors: Sequence[Tensor]) -> None:
        slot = self._slots().get(step, min(range(_GENERATIONS), key=self._entry))
        self._set_entry(slot, -1)
        index = msgspec.msgpack.encode(_Index(small, outline))
        offsets = _offsets(len(index), tensors)
        memory = self._memory(slot, offsets[-1])
        os.pwrite(self._files[slot], index, 0)
        for tensor, offset in zip(tensors, offsets, strict=False):
            memory[offset : offset + tensor.nbytes].copy_(memory_of(tensor))
        self._set_entry(slot, step, len(index))

    def restore(self, step: int, state: ProtectedState) -> Small:
        """Put the bulk back, and return the small state that goes with it."""
        slot = self._slots()[step]
        memory, length = self._memory(slot), self._entry(slot)[1]
        index = msgspec.msgpack.decode(os.pread(self._files[slot], length, 0), type=_Index)
        tensors = state.room_for(index.outline)
        for tensor, offset in zip(tensors, _offsets(length, tensors), strict=False):
            memory_of(tensor).copy_(memory[offset : offset + tensor.nbytes])
        state.restore_bulk(index.outline, tensors)
        return index.small

    def discard_after(self, last: int) -> None:
        for step, slot in self._slots().items():
            if step > last:
                self._set_entry(slot, -1)

    def free(self) -> None:
        """Discard every generation, and give its memory back."""
        self.discard_after(-1)
        self._memories.clear()
        for file in self._files.values():
            os.ftruncate(file, 0)
