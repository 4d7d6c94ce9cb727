"""PyTorch distributed training that outlives a dead, hung or slow rank, bit for bit.

Names are loaded on first use, so that importing this package does not import torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Grid": "groups",
    "GroupFallbackWarning": "groups",
    "Groups": "groups",
    "resolve_groups": "groups",
}
_PACKAGES = ("optim", "transport", "weights")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
