"""Taking a DTensor apart and putting it together, with no collective."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_known: dict[str, tuple[Any, Any]] = {}
"""Every mesh and placement that has been described here, so that a description can be read again."""
_names: dict[tuple[Any, Any], tuple[str, list[Any]]] = {}
_meshes: dict[str, Any] = {}
_described: dict[int, tuple[Any, Any, Any, list[Any]]] = {}
"""By the id of a spec: it, its placements and its metadata as they were, and their description."""
_MOST_DESCRIBED = 1 << 15


class _Subclasses(dict[type, bool]):
    """`isinstance` goes through torch's metaclass, which is slow. A snapshot asks thousands of times."""

    def __missing__(self, kind: type) -> bool:
        module = sys.modules.get("torch.distributed.tensor")
        self[kind] = module is not None and issubclass(kind, module.DTensor)
        return self[kind]


_are_dtensors = _Subclasses()


def is_dtensor(tensor: Tensor) -> bool:
    return _are_dtensors[type(tensor)]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that keeps its values somewhere of its own."""
    kind = type(tensor)
    return kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def local_of(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if _are_dtensors[type(tensor)] else tensor
    return local


def shards_of(tensors: Sequence[Any]) -> list[Tensor]:
    """`local_of` those that are DTensors."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return [] if kind is None else [tensor._local_tensor for tensor in tensors if type(tensor) is kind]


def taken_apart(tensors: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """`local_of` each, and for each what compares equal while it is laid out alike over the ranks."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    specs = [tensor._spec if isinstance(tensor, kind) else None for tensor in tensors]
    return [t if spec is None else t._local_tensor for t, spec in zip(tensors, specs, strict=True)], specs


def _mesh_name(mesh: Any) -> str:
    return f"{mesh.device_type} {mesh.mesh_dim_names} {mesh.mesh.tolist()}"


def introduce(mesh: Any) -> str:
    """Let saved state on this mesh be read, though no tensor here lies on it yet."""
    _meshes[name := _mesh_name(mesh)] = mesh
    return name


def _spelled(placement: Any) -> list[Any] | None:
    kind = type(placement).__name__
    fields = {"Replicate": (), "Shard": ("dim",), "_StridedShard": ("dim", "split_factor")}
    fields |= {"Partial": ("reduce_op",), "_NormPartial": ("norm_type",)}
    return [kind, {field: getattr(placement, field) for field in fields[kind]}] if kind in fields else None


def _placement(kind: str, fields: dict[str, Any]) -> Any:
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor._ops._math_ops import _NormPartial
    from torch.distributed.tensor.placement_types import _StridedShard

    kinds = (Replicate, Shard, _StridedShard, Partial, _NormPartial)
    return {each.__name__: each for each in kinds}[kind](**fields)


def describe(tensor: Any) -> list[Any]:
    """The caller must not change the list."""
    spec = tensor._spec
    known = _described.get(id(spec))
    if known is None or known[1] is not spec.placements or known[2] is not spec.tensor_meta:
        if len(_described) > _MOST_DESCRIBED:
            _described.clear()
        known = _described[id(spec)] = spec, spec.placements, spec.tensor_meta, _description(tensor)
    return known[3]


def _description(tensor: Any) -> list[Any]:
    key = (tensor.device_mesh, tuple(tensor.placements))
    if key not in _names:
        _names[key] = f"{introduce(key[0])}: {key[1]!r}", list(map(_spelled, key[1]))
        _known[_names[key][0]] = key
    name, placements = _names[key]
    return [name, list(tensor.shape), list(tensor.stride()), placements]


def rebuild(local: Tensor, description: list[Any]) -> Tensor:
    """`local` stays where it is. `from_local` would move state that FSDP2 has offloaded to the device."""
    from torch.distributed.tensor import DTensor

    name, shape, strides, spelled = description
    mesh_name = name.partition("]: ")[0] + "]"
    # An optimizer's state may be laid out unlike any weight, and a fresh optimizer has none.
    if name not in _known and mesh_name in _meshes and None not in spelled:
        _known[name] = _meshes[mesh_name], tuple(_placement(*each) for each in spelled)
    if name not in _known:
        raise ValueError(f"saved state has a DTensor on {name}, and no protected state here is laid out so")
    spec = _spec(*_known[name], torch.Size(shape), tuple(strides), local.dtype)
    return DTensor(local.detach(), spec, requires_grad=False)


@lru_cache(maxsize=4096)
def _spec(mesh: Any, placements: Any, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Any:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(shape, strides, dtype))


def sharded_alone(local: Tensor, device: torch.device) -> Tensor:
    """A DTensor that needs no process group. Its mesh equals no job's, as torch's caches compare meshes."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    mesh = DeviceMesh(device.type, [0], mesh_dim_names=("closeranks_alone",), _init_backend=False, _rank=0)
    return DTensor.from_local(local, mesh, [Shard(0)])
