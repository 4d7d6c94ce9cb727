"""Copies into host memory that torch did not allocate."""

from collections.abc import Sequence

import torch
from torch import Tensor

_PORTABLE = 1


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool) -> None:
    """One call, which releases the GIL once for all of them."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=non_blocking)


def page_lock(memory: Tensor, device: torch.device) -> bool:
    """Let the device write `memory` by itself. Where that fails copies still work, but more slowly."""
    if device.type != "cuda":
        return False
    runtime = torch.cuda.cudart()
    return int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)) == 0


def page_unlock(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
