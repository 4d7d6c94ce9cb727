"""Registered tensors and views of them, in the shape that torch's transport interface asks for."""

import builtins
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from .addresses import Descriptor, slice_range, subrange
from .memory import Buffer, as_buffer
from .regions import Region

if TYPE_CHECKING:
    import torch


class Memory:
    """One registration. Registering the same bytes again gives the same object."""

    def __init__(self, tensor: "torch.Tensor", buffer: Buffer, region: Region) -> None:
        self.tensor, self.buffer, self.region = tensor, buffer, region
        self.registered = True

    def to_view(self, offset: int | None = None, length: int | None = None) -> "View":
        return View(self, 0, self.buffer.nbytes).slice(offset, length)

    def to_mutable_view(self, offset: int | None = None, length: int | None = None) -> "MutableView":
        return MutableView(self, 0, self.buffer.nbytes).slice(offset, length)

    def to_remote_buffer(self, *, timeout: float | None = None) -> Descriptor:
        self.check()
        return self.region.descriptor

    def check(self) -> None:
        if not self.registered:
            raise RuntimeError("the memory has been unregistered")
        now = as_buffer(self.tensor)
        if (now.address, now.nbytes) != (self.buffer.address, self.buffer.nbytes):
            raise RuntimeError("the registered tensor was resized, or its storage was replaced")


@dataclass(frozen=True, eq=False)
class View:
    memory: Memory
    offset: int
    nbytes: int

    def size(self) -> int:
        return self.nbytes

    def slice(self, offset: int | None = None, length: int | None = None) -> Self:
        self.memory.check()
        offset, length = subrange(self.nbytes, offset, length)
        return replace(self, offset=self.offset + offset, nbytes=length)

    def __getitem__(self, key: builtins.slice) -> Self:
        return self.slice(*slice_range(self.nbytes, key))

    def buffer(self) -> Buffer:
        whole = self.memory.buffer
        return Buffer(whole.address + self.offset, self.nbytes, whole.device, whole.writable, whole.owner)


class MutableView(View):
    writable: Literal[True] = True
