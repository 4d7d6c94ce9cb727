"""Page-locks host memory that torch did not allocate, for a device's copies."""

from contextlib import suppress

import torch
from torch import Tensor

_PORTABLE = 1


def page_lock(memory: Tensor, device: torch.device) -> bool:
    """Let the device write `memory` by itself. Where that fails copies still work, but more slowly."""
    if device.type != "cuda":
        return False
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)) == 0:
        return True
    with suppress(RuntimeError):  # The thread's next kernel reports the failure, and so clears it.
        torch.ones(1, device=device)
    return False


def page_unlock(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
