"""Labels for torch's profiler that cost nothing while it is off."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._C._autograd import _profiler_enabled

_NOTHING = nullcontext()


def labelled(operation: str) -> AbstractContextManager[Any]:
    """`closeranks overlap` attributes what is launched inside to this collective."""
    if _profiler_enabled():
        return torch.profiler.record_function(f"closeranks:{operation}")
    return _NOTHING


def is_profiling() -> bool:
    return _profiler_enabled()


def copy_through_torch(target: int, source: int, nbytes: int, device: torch.device) -> None:
    """A copy between device addresses on the current stream. torch's profiler records the runtime call that
    launches this one, but not a direct call to the driver, whose copy it then cannot attribute."""
    into, out_of = (
        torch._C._construct_storage_from_data_pointer(at, device, nbytes) for at in (target, source)
    )
    into.copy_(out_of, non_blocking=True)  # type: ignore[attr-defined]
