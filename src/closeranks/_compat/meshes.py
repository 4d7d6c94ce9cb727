"""What making groups and device meshes needs from torch's private or newer parts."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh


def new_ordered_group(ranks: Sequence[int], **options: Any) -> Any:
    """``new_group``, with the group's own ranks counting in the order of ``ranks``."""
    if list(ranks) != sorted(ranks):
        if "sort_ranks" not in inspect.signature(dist.new_group).parameters:
            raise ValueError(
                f"torch {torch.__version__} sorts the ranks of a group, so it cannot make {list(ranks)}. "
                "List the grid's ranks in ascending order, or use torch 2.13 or later."
            )
        options["sort_ranks"] = False
    return dist.new_group(list(ranks), **options)


def control_device(group: dist.ProcessGroup) -> torch.device:
    """Where a small tensor must be for a collective on ``group``: the CPU if the group accepts that."""
    if not group._device_types:
        return torch.device("cpu")
    return torch.device(c10d._get_object_coll_device(group))


def share_groups(mesh: DeviceMesh, groups: Iterable[dist.ProcessGroup]) -> None:
    """Let ``mesh`` find ``groups`` by name.

    FSDP2 joins its mesh with the tensor-parallel one, and compiled code then looks up the groups of both
    in the root of the first.
    """
    registry = getattr(mesh, "_pg_registry", None)
    if registry is not None:
        registry.update({group.group_name: group for group in groups})
