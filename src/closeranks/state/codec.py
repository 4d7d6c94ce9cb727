"""A state dict as an outline of plain data, and a list of tensors. Nothing is pickled."""

import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from closeranks._compat import dtensors
from closeranks.tensors.layouts import Layout, dense, memory_of

_PLAIN = frozenset({type(None), bool, float, str, bytes})
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class UnsavableError(TypeError):
    def __init__(self, what: str) -> None:
        self.what, self.keys = what, ""

    def __str__(self) -> str:
        return (
            f"state{self.keys} is {self.what}, which cannot be saved. A state dict may hold tensors, arrays, "
            "numbers, strings and bytes, in dicts, lists, tuples, sets and dataclasses."
        )


class Outline(msgspec.Struct, array_like=True):
    """`tree` is plain values, and lists that begin with a tag. A tensor is an index into `layouts`."""

    tree: Any
    layouts: list[Layout]


def flatten(value: Any) -> tuple[Outline, list[Tensor]]:
    """The tensors are the live ones wherever those are dense. One that appears twice is listed once."""
    flattener = _Flattener()
    tree = flattener.walk(value)
    return Outline(tree, flattener.layouts), flattener.tensors


class _Flattener:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.layouts: list[Layout] = []
        self._indices: dict[tuple[int, Layout, bool, bool], int] = {}

    def walk(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is int:
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if kind is _MAPPINGS.get(kind.__name__):
            # A module's state dict carries its layers' versions, without which old defaults are assumed.
            return [kind.__name__, self._items(value.items()), self.walk(getattr(value, "_metadata", None))]
        if kind is _SEQUENCES.get(kind.__name__):
            return [kind.__name__, [item for _, item in self._items(enumerate(value))]]
        return self._rare(value)

    def _items(self, items: Any) -> list[Any]:
        walked = []
        for key, item in items:
            try:
                walked.append((key if type(key) is str else self.walk(key), self.walk(item)))
            except UnsavableError as error:
                error.keys = f"[{key!r}]{error.keys}"
                raise
        return walked

    def _tensor(self, tensor: Tensor) -> Any:
        if dtensors.is_dtensor(tensor):
            return ["dtensor", self._tensor(dtensors.local_of(tensor)), dtensors.describe(tensor)]
        kind = tensor.layout
        if kind is torch.sparse_coo:
            parts = self._tensor(tensor._indices()), self._tensor(tensor._values())
            return ["sparse", *parts, list(tensor.shape)]
        if kind is not torch.strided or tensor.is_meta or tensor.is_quantized or dtensors.is_wrapper(tensor):
            raise UnsavableError(f"a {type(tensor).__name__} with no plain memory on {tensor.device}")
        layout = Layout.of(tensor)
        is_conj = tensor.is_conj()
        is_neg = tensor.is_neg()
        fresh = len(self.tensors)
        index = self._indices.setdefault((tensor.data_ptr() or id(tensor), layout, is_conj, is_neg), fresh)
        if index != fresh and tensor.numel():
            return ["tensor", index]
        if is_conj or is_neg or not tensor.is_contiguous():
            tensor = dense(tensor)
            layout = Layout.of(tensor)
        self.tensors.append(tensor.detach())
        self.layouts.append(layout)
        return ["tensor", fresh]

    def _rare(self, value: Any) -> Any:
        kind = type(value)
        name = [kind.__module__, kind.__qualname__]
        match value:
            case np.ndarray() | np.generic() if not value.dtype.hasobject and value.dtype.names is None:
                shape = list(value.shape) if isinstance(value, np.ndarray) else None
                data = np.frombuffer(value.tobytes(), np.uint8).copy()
                return ["array", self._tensor(torch.from_numpy(data)), value.dtype.str, shape]
            case defaultdict() if value.default_factory in _FACTORIES.values():
                return [
                    "defaultdict",
                    self._items(value.items()),
                    getattr(value.default_factory, "__name__", ""),
                ]
            case deque():
                return ["deque", self.walk(list(value)), value.maxlen]
            case torch.dtype() | torch.device() | complex() | Path():
                return ["Path" if isinstance(value, Path) else kind.__name__, str(value)]
            case _ if "<locals>" in kind.__qualname__:
                pass
            case Enum():
                return ["enum", self.walk(value.value), name]
            case tuple() if hasattr(value, "_fields"):
                return ["namedtuple", self.walk(list(value)), name]
            case _ if dataclasses.is_dataclass(kind):
                fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
                return ["dataclass", self.walk(fields), name]
        raise UnsavableError(f"a {kind.__name__}")


def rebuild(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """The opposite of `flatten`. It builds no class that is not already imported, and runs no constructor."""
    if not isinstance(tree, list | tuple):
        return tree
    tag, content, *rest = tree
    if tag == "tensor":
        return tensors[content]
    if tag in _MAPPINGS or tag == "defaultdict":
        items = {rebuild(key, tensors): rebuild(item, tensors) for key, item in content}
        if tag == "defaultdict":
            return defaultdict(_FACTORIES[rest[0]], items)
        mapping = _MAPPINGS[tag](items)
        if rest[0] is not None:
            mapping._metadata = rebuild(rest[0], tensors)
        return mapping
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([rebuild(item, tensors) for item in content])
    return _rebuild_rare(tag, rebuild(content, tensors), rest, tensors)


def _rebuild_rare(tag: str, content: Any, rest: list[Any], tensors: Sequence[Tensor]) -> Any:
    match tag:
        case "dtensor":
            return dtensors.rebuild(content, rest[0])
        case "sparse":
            return torch.sparse_coo_tensor(content, rebuild(rest[0], tensors), rest[1], check_invariants=True)
        case "array":
            array = np.frombuffer(content.numpy().tobytes(), np.dtype(rest[0]))
            return array[0] if rest[1] is None else array.reshape(rest[1]).copy()
        case "deque":
            return deque(content, rest[0])
        case "int":
            return int(content, 16)
        case "dtype":
            return getattr(torch, content.removeprefix("torch."))
        case "device" | "complex" | "Path":
            return {"device": torch.device, "complex": complex, "Path": Path}[tag](content)
    module, name = rest[0]
    kind: Any = reduce(getattr, name.split("."), sys.modules[module])
    if tag == "enum" and issubclass(kind, Enum):
        return kind(content)
    if tag == "namedtuple" and issubclass(kind, tuple):
        return tuple.__new__(kind, content)
    if tag == "dataclass" and isinstance(kind, type) and dataclasses.is_dataclass(kind):
        instance: Any = object.__new__(kind)
        for field in dataclasses.fields(kind):
            object.__setattr__(instance, field.name, content[field.name])
        return instance
    raise ValueError(f"saved state names {module}.{name} as a {tag}, which it is not")


def paths(tree: Any, path: str = "") -> Iterator[tuple[str, int]]:
    """The place of each tensor in an outline's tree, with its index."""
    if not isinstance(tree, list | tuple):
        return
    tag, content = tree[0], tree[1]
    if tag == "tensor":
        yield path, content
    elif tag in _MAPPINGS or tag == "defaultdict":
        for key, item in content:
            yield from paths(item, f"{path}[{key!r}]")
    elif tag in _SEQUENCES:
        for position, item in enumerate(content):
            yield from paths(item, f"{path}[{position}]")
    elif tag != "array":
        yield from paths(content, path)


def targets(outline: Outline, live: Mapping[str, Tensor], device: torch.device) -> list[Tensor]:
    """Memory for an outline's tensors: the live tensor of the same path where it fits, or else new."""
    found: dict[int, Tensor] = {}
    claimed: set[int] = set()
    for path, index in paths(outline.tree):
        tensor = live.get(path)
        if index in found or tensor is None or tensor.data_ptr() in claimed:
            continue
        if Layout.of(tensor) == outline.layouts[index]:
            found[index] = tensor
            claimed.add(tensor.data_ptr())
    return [found[i] if i in found else layout.allocate(device) for i, layout in enumerate(outline.layouts)]


def to_bytes(value: Any) -> bytes:
    """A whole copy, for small state. Equal values give equal bytes."""
    outline, tensors = flatten(value)
    return msgspec.msgpack.encode((outline, pack(tensors)))


def from_bytes(data: bytes, device: torch.device) -> Any:
    outline, packed = msgspec.msgpack.decode(data, type=tuple[Outline, bytearray])
    tensors = [layout.allocate(device) for layout in outline.layouts]
    unpack(packed, tensors)
    return rebuild(outline.tree, tensors)


def _by_place(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Those of the CPU and those of the device, so that the device is waited for once."""
    memories = [memory_of(tensor) for tensor in tensors if tensor.numel()]
    return [group for cpu in (True, False) if (group := [m for m in memories if m.is_cpu == cpu])]


def pack(tensors: Sequence[Tensor]) -> bytes:
    return (
        b"".join(torch.cat(group).cpu().numpy().tobytes() for group in _by_place(tensors)) if tensors else b""
    )


def unpack(data: bytearray, tensors: Sequence[Tensor]) -> None:
    offset = 0
    for group in _by_place(tensors):
        sizes = [len(memory) for memory in group]
        source = torch.frombuffer(data, dtype=torch.uint8, count=sum(sizes), offset=offset)
        for memory, part in zip(group, source.to(group[0].device).split(sizes), strict=True):
            memory.copy_(part)
        offset += sum(sizes)
