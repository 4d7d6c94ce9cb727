"""The option objects of torch.distributed, and its table of groups."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d

_OPTIONS = {
    "all_reduce": native.AllreduceOptions,
    "all_reduce_coalesced": native.AllreduceCoalescedOptions,
    "broadcast": native.BroadcastOptions,
    "reduce": native.ReduceOptions,
    "all_gather": native.AllgatherOptions,
    "all_gather_single": native.AllgatherOptions,
    "reduce_scatter": native.ReduceScatterOptions,
    "reduce_scatter_single": native.ReduceScatterOptions,
    "all_to_all": native.AllToAllOptions,
    "all_to_all_single": native.AllToAllOptions,
    "gather": native.GatherOptions,
    "scatter": native.ScatterOptions,
    "barrier": native.BarrierOptions,
}
_NAMES = {member.value: name.lower() for name, member in dist.ReduceOp.RedOpType.__members__.items()}


def options_for(
    kind: str,
    timeout: timedelta | None,
    *,
    root: int | None = None,
    reduction: Any = None,
    asynchronous: bool = True,
) -> Any:
    options: Any = _OPTIONS[kind]()
    options.asyncOp = asynchronous
    if timeout is not None:
        options.timeout = timeout
    if root is not None:
        options.rootRank = root
    if reduction is not None:
        options.reduceOp = reduction
    return options


def reduction_name(reduction: Any) -> str:
    return _NAMES[int(getattr(reduction, "op", reduction))]


def premul_factor(reduction: Any) -> Any:
    return reduction.__getstate__()[1]


def all_groups() -> list[dist.ProcessGroup]:
    """Every group of torch's that this process belongs to."""
    return [group for group in distributed_c10d._world.pg_map if isinstance(group, dist.ProcessGroup)]


def clone_of(store: Any) -> dist.Store:
    """Another client of the same store. torch's stubs lack the method."""
    clone: dist.Store = store.clone()
    return clone
