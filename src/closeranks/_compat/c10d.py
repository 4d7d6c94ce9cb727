"""The option objects of torch.distributed, its tables of groups and their members, and how it makes one."""

import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import wraps
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d

from closeranks._compat.default_group import default_group_if_any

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
    """Of a `ReduceOp` or its kind. The hash of either is the kind's number, and the quickest way to it."""
    return _NAMES[hash(reduction)]


def premul_factor(reduction: Any) -> Any:
    return reduction.__getstate__()[1]


def all_groups() -> list[dist.ProcessGroup]:
    """Every group of torch's that this process belongs to."""
    return [group for group in distributed_c10d._world.pg_map if isinstance(group, dist.ProcessGroup)]


def clone_of(store: Any) -> dist.Store:
    """Another client of the same store. torch's stubs lack the method."""
    clone: dist.Store = store.clone()
    return clone


def is_gloo_options(options: Any) -> bool:
    return isinstance(options, dist.ProcessGroupGloo._Options)  # type: ignore[attr-defined]


_new_process_group_helper = distributed_c10d._new_process_group_helper


def redirect_new_groups(redirect: Callable[[str, Any], tuple[str, Any] | None]) -> None:
    """`redirect` may answer a new group's backend and options with others. `get_backend` gives the first.

    Every way to make a group ends in this one function of torch's, however the caller imported it.
    """
    signature = inspect.signature(_new_process_group_helper)
    if not {"backend", "backend_options"} <= signature.parameters.keys():
        raise RuntimeError("this torch makes its groups in a way that closeranks does not know")

    @wraps(_new_process_group_helper)
    def make_group(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        asked = call.arguments["backend"]
        other = redirect(str(asked), call.arguments.get("backend_options"))
        if other is not None:
            call.arguments.update(backend=dist.Backend(other[0]), backend_options=other[1])
        group, store = _new_process_group_helper(*call.args, **call.kwargs)
        if other is not None and group in distributed_c10d._world.pg_map:
            distributed_c10d._world.pg_map[group] = (asked, store)
        return group, store

    distributed_c10d._new_process_group_helper = make_group


def is_default(group: dist.ProcessGroup) -> bool:
    return default_group_if_any() is group


def rank_in_default_group() -> int:
    default = default_group_if_any()
    return 0 if default is None else default.rank()


def set_members(group: dist.ProcessGroup, ranks: Sequence[int]) -> None:
    """So that `get_process_group_ranks`, `src=` and `dst=` follow a new membership."""
    if group in distributed_c10d._world.pg_group_ranks:
        distributed_c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
