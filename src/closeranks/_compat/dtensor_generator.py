"""Whether DTensor has synchronised the devices' generators, which it does at its first random operation.

That is a broadcast, so the fact is saved with the generators, or a newcomer would make it alone.
"""

import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

_MODULE = "torch.distributed.tensor._random"
_set_aside: list[Any] = []


def is_synchronised() -> bool:
    return getattr(sys.modules.get(_MODULE), "_rng_tracker", None) is not None


def set_synchronised(wanted: bool, device: torch.device) -> None:
    """It makes no collective."""
    if wanted == is_synchronised() or device.type == "cpu":
        return
    module: Any = import_module(_MODULE)
    if not wanted:
        _set_aside[:], module._rng_tracker = [module._rng_tracker], None
    elif _set_aside:
        module._rng_tracker = _set_aside.pop()
    else:
        mesh = SimpleNamespace(device_type=device.type, get_rank=lambda: device.index)
        module._rng_tracker = module.OffsetBasedRNGTracker(mesh, run_state_sync=False)
