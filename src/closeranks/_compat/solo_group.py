"""A process group that holds only this rank, and has no communicator.

It stands for an axis that is off. ``None`` cannot: torch reads ``group=None`` as the default group, so
``all_reduce(x, group=groups.tp)`` would sum over the whole job the day that tp is set to 1.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d

from closeranks._compat.compiler import never_compiled
from closeranks._compat.default_group import default_group

_NAME = "closeranks_solo"
_BACKEND = "solo"


def solo_group() -> dist.ProcessGroup:
    """This rank's group of one. Not collective. It lives as long as torch's default group."""
    world = c10d._world
    for group, name in world.pg_names.items():
        if name == _NAME:
            return group
    rank = default_group().rank()
    group = _Solo(0, 1)  # type: ignore[call-arg]
    world.pg_map[group] = (_BACKEND, native.HashStore())
    world.pg_names[group] = _NAME  # type: ignore[assignment]
    world.pg_group_ranks[group] = {rank: 0}
    world.pg_backend_config[group] = f"cpu:{_BACKEND},cuda:{_BACKEND},xpu:{_BACKEND}"
    world.tags_to_pg.setdefault(f"ptd:{_NAME}", []).append(group)
    world.pg_to_tag[group] = f"ptd:{_NAME}"
    native._register_process_group(_NAME, group)  # type: ignore[arg-type]
    return group


def _done(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return native._create_work_from_future(future)  # type: ignore[attr-defined]


def _copy(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
    for output, source in zip(outputs, inputs, strict=True):
        output.detach().copy_(source.detach().reshape(output.shape))
    return _done(list(outputs))


def _check_reduction(options: Any) -> None:
    if options is not None and getattr(options, "reduceOp", options) == dist.ReduceOp.PREMUL_SUM:
        raise NotImplementedError("PREMUL_SUM on an axis that is off: multiply the tensor, then use SUM")


@never_compiled
class _Collectives:
    """Every collective over one rank is a copy or nothing. Names that differ by version are all here."""

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:
        return _done(tensors)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        _check_reduction(opts)
        return _done(tensors)

    def barrier(self, opts: Any = None) -> Any:
        return _done([])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _copy([only for (only,) in outputs], inputs)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _copy(outputs, [only for (only,) in inputs])

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _copy(outputs, inputs)

    def alltoall_base(self, output: Tensor, source: Tensor, *splits_and_options: Any, **_: Any) -> Any:
        return _copy([output], [source])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        _check_reduction(opts)
        return self.scatter(outputs, inputs)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        _check_reduction(opts)
        return _copy(outputs, inputs)

    reduce = allreduce_coalesced = allreduce
    gather = allgather
    all_gather_single = _allgather_base = all_to_all_single = alltoall_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced = alltoall
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced


@never_compiled
class _Solo(_Collectives, dist.ProcessGroup):  # type: ignore[misc]
    def getBackendName(self) -> str:
        return _BACKEND

    def getGroupName(self) -> str:
        return _NAME

    def setGroupName(self, name: str) -> None:
        """The name is fixed. torch's own setter would hand it to a backend, and there is none."""

    @property
    def group_name(self) -> Any:
        return _NAME

    @property
    def group_desc(self) -> str:
        return "off"

    def __repr__(self) -> str:
        return "<a group of this rank alone>"
