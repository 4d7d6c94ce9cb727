"""How a parameter lies on the grid: which ranks hold other pieces of it, and which hold copies."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from closeranks._compat.dtensors import local_of
from closeranks.groups import Groups

Parameters = nn.Module | Tensor | Iterable[nn.Module | Tensor]

_EXPERT_AXES = ("ep", "expt_tp", "expt_gtp_remat")
_SPLIT_AXES = ("tp", "gtp_remat", *_EXPERT_AXES)


@dataclass(frozen=True)
class Placement:
    copies: int  # the ranks of the grid that hold this very piece, this one included
    peers: frozenset[int]  # the ranks that are this one's neighbours along an axis that splits the parameter
    is_expert: bool
    differs_over_dp: bool  # whether a data-parallel peer holds another piece


class Declarations:
    """What the user said about parameters that are plain tensors, and so cannot speak for themselves."""

    def __init__(self, split: Mapping[str, Parameters] | None, tied: Parameters | None) -> None:
        for axis in split or {}:
            if axis not in _SPLIT_AXES:
                raise ValueError(
                    f"split names the axis {axis!r}, which is not one of {', '.join(_SPLIT_AXES)}"
                )
        self.split = {axis: _tensors(given) for axis, given in (split or {}).items()}
        self.tied = set() if tied is None else _tensors(tied)

    def axes(self, parameter: Tensor) -> set[str]:
        """The axes that split ``parameter``, going by the user's word or by Megatron's attributes."""
        axes = {axis for axis, members in self.split.items() if parameter in members}
        is_expert = not getattr(parameter, "allreduce", True)
        if is_expert:
            axes.add("ep")
        if getattr(parameter, "tensor_model_parallel", False):
            axes.add("expt_tp" if is_expert else "tp")
        if getattr(parameter, "is_gtp_weight_remat", False):
            axes.add("expt_gtp_remat" if is_expert else "gtp_remat")
        return axes

    def is_tied(self, parameter: Tensor) -> bool:
        return parameter in self.tied or getattr(parameter, "shared_embedding", False)

    def fields(self, parameters: Iterable[Tensor]) -> set[str]:
        """The groups that placing ``parameters`` reads, beyond those that every optimizer does."""
        fields = set(self.split)
        for parameter in parameters:
            fields |= self.axes(parameter) | ({"embd"} if self.is_tied(parameter) else set())
        return fields


def place(parameter: Tensor, declared: Declarations, groups: Groups) -> Placement:
    axes = declared.axes(parameter)
    is_expert = bool(axes.intersection(_EXPERT_AXES))
    if is_expert and not axes.issubset(_EXPERT_AXES):
        raise ValueError(
            f"{described(parameter)} is split over {', '.join(sorted(axes))}, which mixes dense and expert "
            "axes. An expert is split over ep, expt_tp and expt_gtp_remat."
        )
    # A set, so that an axis counts once when a DTensor is declared as well.
    splitters = {others_in(groups[axis]) for axis in axes}
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        for dimension, placement in enumerate(parameter.placements):
            if not placement.is_replicate():
                splitters.add(others_in(mesh.get_group(dimension)))
        is_expert |= any(name == "ep" or name.startswith("expt_") for name in mesh.mesh_dim_names or ())

    peers = frozenset[int]().union(*splitters)
    pieces = math.prod(len(others) + 1 for others in splitters)
    stage = groups.world.size() // groups.pp.size()
    if not peers <= others_in(groups.world) or peers & others_in(groups.pp) or stage % pieces:
        raise ValueError(
            f"{described(parameter)} is split in {pieces}, with ranks {sorted(peers)}, which does not fit "
            f"the optimizer's groups (a stage of {stage} ranks, out of {sorted(_ranks(groups.world))}). "
            "Give the optimizer the same groups as the model."
        )
    holders = groups.embd.size() if declared.is_tied(parameter) else 1
    replicas = others_in(groups.dp_cp)
    differs = bool(peers & replicas) or (is_expert and not replicas <= others_in(groups.expt_dp))
    return Placement(stage // pieces * holders, peers, is_expert, differs)


def check_axis_is_accounted_for(
    axis: str, placements: Iterable[Placement], declared: Declarations, groups: Groups
) -> None:
    """Refuse to guess when ``axis`` is on and seems to split nothing. A wrong guess would go unnoticed."""
    others = others_in(groups[axis])
    if not others or axis in declared.split:
        return
    if not any(others <= each.peers and (axis != "ep" or each.is_expert) for each in placements):
        raise ValueError(
            f"{axis} has {len(others) + 1} ranks, but no parameter is known to be split over it. Name those "
            f"that are, with split={{{axis!r}: [modules or parameters]}}; an empty list says that none is."
        )


def others_in(group: dist.ProcessGroup) -> frozenset[int]:
    """The job's ranks in ``group``, without this one."""
    return _ranks(group) - {dist.get_global_rank(group, group.rank())}


def local(tensor: Tensor) -> Tensor:
    """The part of ``tensor`` that this rank holds, sharing its memory."""
    return local_of(tensor).detach()


def described(parameter: Tensor) -> str:
    return f"a {str(parameter.dtype).removeprefix('torch.')} parameter of shape {list(parameter.shape)}"


def _ranks(group: dist.ProcessGroup) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(group=group))


def _tensors(given: Parameters) -> set[Tensor]:
    if isinstance(given, Tensor):
        return {given}
    if isinstance(given, nn.Module):
        return set(given.parameters())
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"expected modules or parameters, not {given!r}")
    return {tensor for item in given for tensor in _tensors(item)}
