"""NCCL's zero-CTA policy, and the registered memory that it applies to."""

import copy
from typing import Any

import torch

from closeranks._compat.device_libraries import DeviceLibrary, backend_class


def has_zero_cta(device: torch.device) -> bool:
    return device.type == "cuda" and hasattr(backend_class("nccl"), "NCCL_CTA_POLICY_ZERO")


def zero_cta_options(options: Any) -> Any:
    """A copy of `options`, which other groups may share, with the policy set."""
    nccl = backend_class("nccl")
    options = nccl.Options() if options is None else copy.deepcopy(options)
    options.config.cta_policy = nccl.NCCL_CTA_POLICY_ZERO
    return options


def can_make_window(library: DeviceLibrary, device: torch.device) -> bool:
    """torch gives out NCCL's allocator only on a GPU that has multicast, which takes an NVSwitch."""
    return bool(library._backend.supports_tensor_alloc(device))


class Window:
    """Memory from NCCL's allocator, registered as symmetric. Making it is a collective.

    The registration ends with the communicator, so drop this only after that is shut down or aborted.
    """

    def __init__(self, library: DeviceLibrary, nbytes: int, device: torch.device) -> None:
        backend = library._backend
        pool = torch.cuda.MemPool(backend.mem_allocator)
        with torch.cuda.use_mem_pool(pool, device):
            self.data = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._pool = pool
        backend.register_mem_pool(pool, symm=True)

    def __del__(self) -> None:
        self.data = torch.empty(0)  # The pool frees only memory that no tensor holds.
