"""What the optimizers need from torch's private or renamed parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def all_gather_flat(output: Tensor, ours: Tensor, group: dist.ProcessGroup) -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output, ours, group=group)


def multiply_each(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    for device, dtype in dict.fromkeys((tensor.device, tensor.dtype) for tensor in tensors):
        alike = [tensor for tensor in tensors if (tensor.device, tensor.dtype) == (device, dtype)]
        torch._foreach_mul_(alike, factor.to(device, dtype) if isinstance(factor, Tensor) else factor)


def join_meshes(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    """The mesh with the dimensions of both, as FSDP2 forms it. Raises if they do not compose."""
    return DeviceMesh._concatenate([outer, inner])


def state_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """The hooks of one kind: ``state_dict_pre``, ``load_state_dict_post`` and so on."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())
