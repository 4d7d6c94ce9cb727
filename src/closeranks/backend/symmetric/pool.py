"""Tensors in memory that the other ranks can map. The memory is this process's, and outlasts any term."""

import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from closeranks.transport.cuda import DeviceMemory
from closeranks.transport.memory import Shareable, SharedMemory

_GRANULE = {"cpu": 64 << 10, "cuda": 2 << 20}
_numbers = count(1)
_blocks: "weakref.WeakValueDictionary[int, Block]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Block:
    number: int
    memory: Shareable
    readers: list[torch.cuda.Event] = field(default_factory=list)
    """When these have passed, no other rank reads the block."""


def new_memory(nbytes: int, device: torch.device) -> Shareable:
    return SharedMemory(nbytes) if device.type == "cpu" else DeviceMemory(nbytes, device.index)


def block_of(tensor: Tensor) -> Block | None:
    """The block that holds the tensor, if it came from a pool."""
    return _blocks.get(tensor.untyped_storage().data_ptr())


def reuse_after(tensor: Tensor, event: torch.cuda.Event) -> None:
    """The stream that next takes the tensor's block will wait for `event`."""
    block = block_of(tensor)
    assert block is not None
    block.readers.append(event)


class _Lease:
    """A storage made from this keeps it alive, so it dies with the last view of that storage."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._memory.__cuda_array_interface__


class Pool:
    """Reuses memory by the rule of torch's CUDA allocator, which FSDP2's synchronisation is written for:
    a block is free once its tensors are gone, and only for the stream that it was allocated on.

    Do not write to a tensor that has been a collective's input: on a device, peers may still be reading it
    when the work is done. Drop it, and take another.

    It never shrinks, since the peers keep what they have mapped.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.nbytes = 0
        self._free: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        stream = None if self.device.type == "cpu" else torch.cuda.current_stream(self.device.index)
        with self._lock:
            free = self._free[0 if stream is None else stream.cuda_stream]
            block = self._take(free, nbytes)
        while block.readers:
            block.readers.pop().wait(stream)
        lease: Any
        if isinstance(block.memory, SharedMemory):
            lease = block.memory.array[:]
            data = torch.from_numpy(lease)
        else:
            lease = _Lease(block.memory)
            data = torch.as_tensor(lease, device=self.device)
        # This may run inside a garbage collection on any thread, so it takes no lock.
        weakref.finalize(lease, free.append, block).atexit = False
        flat = data[:nbytes].view(dtype)
        return flat if len(shape) == 1 else flat.view(tuple(shape))

    def _take(self, free: deque[Block], nbytes: int) -> Block:
        granule = _GRANULE[self.device.type]
        size = -(-max(nbytes, 1) // granule) * granule
        # A small tensor must not occupy a large block, or the next large one would need another.
        fitting = [block for block in free.copy() if size <= block.memory.nbytes <= 2 * size]
        if fitting:
            block = min(fitting, key=lambda block: block.memory.nbytes)
            free.remove(block)
            return block
        block = Block(next(_numbers), new_memory(size, self.device))
        _blocks[block.memory.address] = block
        self.nbytes += size
        return block
