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
