"""Page-locks host memory that torch did not allocate, for a device's copies."""

import torch
from torch import Tensor

_PORTABLE = 1


def page_lock(memory: Tensor, device: torch.device) -> bool:
    """Let the device write `memory` by itself. Where that fails copies still work, but more slowly."""
    if device.type != "cuda":
        return False
    runtime = torch.cuda.cudart()
    return int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)) == 0


def page_unlock(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
