"""A tensor's memory. Strides are kept, since they can decide the order in which a kernel sums."""

import msgspec
import torch
from torch import Tensor


class Layout(msgspec.Struct, array_like=True, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_cpu: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(str(tensor.dtype)[len("torch.") :], tuple(tensor.shape), tensor.stride(), tensor.is_cpu)

    def allocate(self, device: torch.device) -> Tensor:
        dtype = getattr(torch, self.dtype)
        return torch.empty_strided(
            self.shape, self.strides, dtype=dtype, device="cpu" if self.on_cpu else device
        )


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself if its elements fill one range of memory, in any order, or else such a copy."""
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else tensor.contiguous()


def memory_of(tensor: Tensor) -> Tensor:
    """The bytes of a dense tensor, in the order of memory, as a view."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
