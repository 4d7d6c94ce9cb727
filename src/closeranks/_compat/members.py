"""torch's table of each group's members, which it fills once and never looks at again."""

from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed import distributed_c10d

from closeranks._compat.default_group import default_group_if_any


def is_default(group: dist.ProcessGroup) -> bool:
    return default_group_if_any() is group


def rank_in_default_group() -> int:
    default = default_group_if_any()
    return 0 if default is None else default.rank()


def set_members(group: dist.ProcessGroup, ranks: Sequence[int]) -> None:
    """So that `get_process_group_ranks`, `src=` and `dst=` follow a new membership."""
    if group in distributed_c10d._world.pg_group_ranks:
        distributed_c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
