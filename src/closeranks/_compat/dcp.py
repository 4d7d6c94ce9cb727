"""DCP's writer, driven without its collectives: a lost rank would leave those waiting."""

import io
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closeranks._compat.dtensors import is_dtensor

Place = tuple[str, int, int]
"""A file's name, an offset and a length. What lies there is in the format of `torch.save`."""


class Described(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    chunks: list[tuple[Sequence[int], Sequence[int], Place]]
    """Offsets, sizes and place of each."""


def preload() -> None:
    """Call this on the main thread: two threads that import at once can deadlock."""
    import_module("torch.distributed.checkpoint")


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part lies in the whole, as DCP sees it."""
    if not is_dtensor(tensor):
        return (0,) * int(tensor.dim())
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(map(int, offsets))


def file_name(stem: str) -> str:
    return f"{stem}_0.distcp"


def write(folder: Path, stem: str, contents: Mapping[str, Tensor | io.BytesIO]) -> dict[str, Place]:
    """Write one file, and wait until it is on the disk. The tensors are on the CPU."""
    from torch.distributed.checkpoint import filesystem, metadata, planner

    items = []
    for name, content in contents.items():
        index = metadata.MetadataIndex(name)
        if isinstance(content, Tensor):
            chunk = metadata.ChunkStorageMetadata(torch.Size([0] * content.dim()), content.shape)
            data = planner.TensorWriteData(chunk, metadata.TensorProperties(content.dtype), content.shape)
            items.append(planner.WriteItem(index, planner.WriteItemType.TENSOR, tensor_data=data))
        else:
            items.append(planner.WriteItem(index, planner.WriteItemType.BYTE_IO))
    plan = planner.SavePlan(items, storage_data=filesystem._StoragePrefix(f"{stem}_"))
    source: Any = SimpleNamespace(resolve_data=lambda item: contents[item.index.fqn])
    # Copying ahead would synchronise with the device, on which training goes on.
    results = filesystem.FileSystemWriter(folder, per_thread_copy_ahead=0).write_data(plan, source).wait()
    stored = {result.index.fqn: result.storage_data for result in results}
    return {name: (info.relative_path, info.offset, info.length) for name, info in stored.items()}


def write_metadata(
    folder: Path,
    tensors: Mapping[str, Described],
    values: Mapping[str, Place],
    paths: Mapping[str, Sequence[str | int]],
) -> None:
    """Write `.metadata`, which makes the folder a checkpoint to DCP. `paths` says how the keys nest."""
    from torch.distributed.checkpoint import filesystem, metadata, storage

    described: dict[str, Any] = {key: metadata.BytesStorageMetadata() for key in values}
    places = {metadata.MetadataIndex(key): place for key, place in values.items()}
    for key, (dtype, shape, chunks) in tensors.items():
        boxes = [metadata.ChunkStorageMetadata(torch.Size(at), torch.Size(sizes)) for at, sizes, _ in chunks]
        properties = metadata.TensorProperties(dtype)
        described[key] = metadata.TensorStorageMetadata(properties, torch.Size(shape), boxes)
        places |= {metadata.MetadataIndex(key, at, n): place for n, (at, _, place) in enumerate(chunks)}
    results = [
        storage.WriteResult(i, place[2], filesystem._StorageInfo(*place)) for i, place in places.items()
    ]
    nesting = {key: tuple(path) for key, path in paths.items()}
    filesystem.FileSystemWriter(folder).finish(metadata.Metadata(described, planner_data=nesting), [results])
    with Path(folder, ".metadata").open("rb") as file:  # Before torch 2.16 it is synced before it is flushed.
        os.fsync(file.fileno())
