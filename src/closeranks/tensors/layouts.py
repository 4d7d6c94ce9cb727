"""A tensor's memory. Strides are kept, since they can decide the order in which a kernel sums."""

from functools import lru_cache

import msgspec
import torch
from torch import Tensor


class Layout(msgspec.Struct, array_like=True, frozen=True, cache_hash=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_cpu: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return _layout(tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu)

    def allocate(self, device: torch.device) -> Tensor:
        dtype = getattr(torch, self.dtype)
        return torch.empty_strided(
            self.shape, self.strides, dtype=dtype, device="cpu" if self.on_cpu else device
        )


@lru_cache(maxsize=4096)
def _layout(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], on_cpu: bool) -> Layout:
    """A model has few that differ, and two lists of the very same ones are quick to compare."""
    return Layout(str(dtype).removeprefix("torch."), tuple(shape), strides, on_cpu)


def is_dense(tensor: Tensor) -> bool:
    """Whether its values, as they are, fill one range of memory in any order."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself if it is dense, or else a copy that is."""
    tensor = tensor.detach()
    if is_dense(tensor):
        return tensor
    tensor = tensor.resolve_conj().resolve_neg()
    return tensor if is_dense(tensor) else tensor.contiguous()


def memory_of(tensor: Tensor) -> Tensor:
    """The bytes of a dense tensor, in the order of memory, as a view."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
