"""Takes out of torch what one run of the script has left there, so that another can run as any rank."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import count
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _random, debug
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers
from torch.utils.hooks import RemovableHandle

from closeranks._compat import dtensor_generator, dtensors

_stale_meshes = count(-1, -1)
_COMPILING = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.async_compile")


def saved_settings() -> Callable[[], None]:
    """Returns a function that puts torch's global settings and hooks back as they are now."""
    dtype = torch.get_default_dtype()
    device = torch.get_default_device()
    has_grad = torch.is_grad_enabled()
    threads = torch.get_num_threads()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    next_hook = RemovableHandle.next_id  # Compiled code is guarded by the keys of the hooks that it saw.
    hooks = [
        (table, dict(table))
        for owner in (modules, optimizers)
        for name, table in vars(owner).items()
        if name.startswith("_global_") and isinstance(table, dict)
    ]

    def restore() -> None:
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != device:
            torch.set_default_device(None if device.type == "cpu" else device)
        torch.set_grad_enabled(has_grad)
        torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled() != is_deterministic:
            torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)
        RemovableHandle.next_id = next_hook
        for table, before in hooks:
            table.clear()
            table.update(before)

    return restore


def let_settings_repeat() -> None:
    """torch refuses to set the inter-op threads a second time, even to the same number."""
    real = torch.set_num_interop_threads

    @wraps(real)
    def set_threads(number: int, /) -> None:
        if number != torch.get_num_interop_threads():
            real(number)

    vars(torch)["set_num_interop_threads"] = set_threads


def forget_groups() -> None:
    """Two meshes are equal whatever their rank, so a cache would hand one rank another's coordinates."""
    if dist.is_initialized():
        dist.destroy_process_group()
    debug._clear_sharding_prop_cache()
    _random._rng_tracker = None
    dtensor_generator._set_aside.clear()
    for table in (dtensors._known, dtensors._names, dtensors._meshes):
        table.clear()
    gc.collect()
    for mesh in gc.get_objects():
        if issubclass(type(mesh), DeviceMesh):
            mesh._thread_id = next(_stale_meshes)  # It now equals no other.


def allow_one_more_compilation() -> None:
    """What a rehearsal has compiled must not bring the script nearer to Dynamo's fall-back to eager."""
    torch._dynamo.config.recompile_limit += 1


def forget_compiled_code() -> None:
    torch._dynamo.reset()


def is_compiling(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name.startswith(_COMPILING)


@contextmanager
def watching_for_baked_ranks(group_type: Any, on_baked: Callable[[], None]) -> Iterator[None]:
    """Dynamo folds `dist.get_rank()` into a constant, with no guard."""
    get_rank = group_type.getRank

    def watched(group: Any) -> int:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and str(frame.f_globals.get("__name__")).startswith("torch.distributed"):
            frame = frame.f_back
        if frame is not None and str(frame.f_globals.get("__name__")).startswith("torch._dynamo.variables"):
            on_baked()
        return int(get_rank(group))

    group_type.getRank = watched
    try:
        yield
    finally:
        group_type.getRank = get_rank
