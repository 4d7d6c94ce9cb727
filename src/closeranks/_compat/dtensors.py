"""Taking a DTensor apart and putting it together, with no collective."""

import sys
from typing import Any

import torch
from torch import Tensor

_known: dict[str, tuple[Any, Any]] = {}
"""Every mesh and placement that has been described here, so that a description can be read again."""
_names: dict[tuple[Any, Any], str] = {}


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that keeps its values somewhere of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def local_of(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def _mesh_name(mesh: Any) -> str:
    return f"{mesh.device_type} {mesh.mesh_dim_names} {mesh.mesh.tolist()}"


def describe(tensor: Any) -> list[Any]:
    key = (tensor.device_mesh, tuple(tensor.placements))
    if key not in _names:
        _names[key] = f"{_mesh_name(key[0])}: {key[1]!r}"
        _known[_names[key]] = key
    return [_names[key], list(tensor.shape), list(tensor.stride())]


def rebuild(local: Tensor, description: list[Any]) -> Tensor:
    from torch.distributed.tensor import DTensor

    name, shape, strides = description
    if name not in _known:
        raise ValueError(f"saved state has a DTensor on {name}, and no protected state here is laid out so")
    mesh, placements = _known[name]
    with torch.no_grad():
        return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))
