"""The insides of DistributedDataParallel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from closeranks._compat.versions import is_before

_PINNED = "_closeranks_buckets_are_pinned"


def with_pinned_buckets(module: nn.Module, **options: Any) -> DistributedDataParallel:
    """Stock DDP, with the buckets that it will keep for good.

    Left alone, DDP lays its buckets out again after its first step, by a broadcast that a newcomer would
    make at another time than its peers. Here it does so at once, in the reverse of the parameters' order,
    which is about the order of the backward pass, so the all-reduces still overlap it.
    """
    ddp = DistributedDataParallel.__new__(DistributedDataParallel)
    if not options.get("find_unused_parameters"):  # With that, DDP never lays them out again.

        def reversed_parameters() -> tuple[list[Any], ...]:
            lists = DistributedDataParallel._build_params_for_reducer(ddp)
            return tuple(items[::-1] for items in lists)

        ddp.__dict__["_build_params_for_reducer"] = reversed_parameters
    ddp.__init__(module, **options)  # type: ignore[misc]
    ddp.__dict__.pop("_build_params_for_reducer", None)
    _pin(ddp)
    return ddp


def _pin(ddp: Any) -> None:
    if hasattr(ddp, "reducer") and not ddp.find_unused_parameters:
        ddp.reducer._push_all_rebuilt_params()
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    setattr(ddp, _PINNED, True)


def has_pinned_buckets(ddp: DistributedDataParallel) -> bool:
    return not ddp.static_graph and (ddp.find_unused_parameters or hasattr(ddp, _PINNED))


def reduced_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """The parameters that DDP keeps equal on all its ranks."""
    return list(ddp._module_parameters)


def overwritten_buffers(ddp: Any) -> list[Tensor]:
    """This rank's buffers that the next forward replaces with those of the group's first rank."""
    return broadcast_buffers(ddp) if ddp.process_group.rank() else []


def broadcast_buffers(ddp: Any) -> list[Tensor]:
    syncs = getattr(ddp, "forward_sync_buffers", None)
    syncs = ddp.broadcast_buffers if syncs is None else syncs
    if not syncs:
        return []
    return [buffer for name, buffer in ddp.module.named_buffers() if name not in ddp.parameters_to_ignore]


def _broadcast_unseen(ddp: Any, rank: int) -> None:
    with torch.autograd._unsafe_preserve_version_counter(tuple(ddp.modules_buffers)):
        type(ddp)._sync_module_buffers(ddp, rank)


@contextmanager
def broadcasting_unseen(ddp: DistributedDataParallel) -> Iterator[None]:
    """Before torch 2.13 the broadcast counts as a change to each buffer, even to a constant."""
    if is_before(2, 13):
        ddp.__dict__["_sync_module_buffers"] = partial(_broadcast_unseen, ddp)
    try:
        yield
    finally:
        ddp.__dict__.pop("_sync_module_buffers", None)


def expect_buffer_broadcast(ddp: DistributedDataParallel) -> None:
    """DDP skips the broadcast after a forward without gradients, which a newcomer cannot know of."""
    ddp.__dict__["require_forward_param_sync"] = True


def forget_backward(ddp: Any) -> None:
    """After a backward that raised. Call it while the group's collectives return at once."""
    if not hasattr(ddp, "reducer"):
        return
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        ddp.reducer._reset_state()  # This also forgets that the buckets were laid out.
        _pin(ddp)
