"""The one place where making groups reads torch's default group, of which every grid is a part."""

import torch.distributed as dist


def default_group() -> dist.ProcessGroup:
    group = dist.group.WORLD
    if group is None:
        raise RuntimeError("groups need a running job: call cr.init() or init_process_group() first")
    return group


def default_group_if_any() -> dist.ProcessGroup | None:
    return dist.group.WORLD
