"""Copies and checksums of batches."""

import copy
from collections import deque
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from torch import Tensor

from closeranks._compat.dtensors import is_wrapper, local_of
from closeranks.tensors.byte_views import bytes_of
from closeranks.tensors.checksums import device_checksums, host_checksum

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_DEPTH = 16


def copy_of(batch: Any) -> Any:
    """A copy that the step may change as it likes. Pinned memory stays pinned."""
    kind = type(batch)
    if kind in SCALARS:
        return batch
    if kind is Tensor:
        pinned = batch.layout is torch.strided and batch.is_cpu and _has_device() and batch.is_pinned()
        return torch.empty_like(batch, pin_memory=True).copy_(batch) if pinned else batch.clone()
    if kind in (list, tuple):
        return kind(batch if _is_flat(batch) else map(copy_of, batch))
    if kind is dict:
        return {key: copy_of(item) for key, item in batch.items()}
    try:
        return copy.deepcopy(batch)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"a batch must be copyable, so that a step can be repeated: {error}") from error


def _is_flat(items: Any) -> bool:
    return SCALARS.issuperset(map(type, items))


def _has_device() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and torch.get_device_module(accelerator).is_initialized()


class Checksum:
    """Of a batch's structure and every byte. Making one does not wait for a device; `value` does."""

    def __init__(self, batch: Any, *, opens_objects: bool = True) -> None:
        self.nbytes = 0
        self._opens_objects = opens_objects
        self._hash = xxhash.xxh3_64()
        self._on_device: list[Tensor] = []
        self._seen: set[int] = set()
        self._add(batch, 0)

    @property
    def is_on_device(self) -> bool:
        return bool(self._on_device)

    def value(self) -> int:
        for sums in self._on_device:
            self._hash.update(repr(sums.tolist()).encode())
        self._on_device.clear()
        return self._hash.intdigest() >> 1

    def _add_bytes(self, data: bytes) -> None:
        self._hash.update(data)
        self.nbytes += len(data)

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, bytes | bytearray):
            self._add_bytes(b"%d:%b" % (len(value), bytes(value)))
        elif isinstance(value, str | int | float | np.generic | None):
            self._add_bytes(f"{value!r},".encode(errors="backslashreplace"))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._add_bytes(f"{value.shape}{value.dtype}".encode())
            self._hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            self.nbytes += value.nbytes
        elif type(value) in (list, tuple) and (packed := _packed(value)) is not None:
            self._add_bytes(packed)
        elif depth < _DEPTH and id(value) not in self._seen:
            self._seen.add(id(value))
            parts = self._parts(value)
            self._add_bytes(b"[%d" % len(parts))
            for part in parts:
                self._add(part, depth + 1)
            self._seen.remove(id(value))

    def _add_tensor(self, tensor: Any) -> None:
        tensor = local_of(tensor).detach()
        if tensor.is_nested:
            pieces = tensor.unbind()
        elif tensor.layout is not torch.strided:
            sparse = tensor.to_sparse_coo()
            pieces = sparse._indices(), sparse._values()
        elif tensor.is_quantized:
            pieces = (tensor.int_repr(),)
        else:
            pieces = (tensor,)
        for piece in pieces:
            self._add_bytes(f"{tuple(piece.shape)}{piece.dtype}".encode())
            if not piece.numel() or piece.is_meta or is_wrapper(piece):
                continue
            is_plain = piece.is_contiguous() and not (piece.is_conj() or piece.is_neg())
            memory = piece if is_plain else bytes_of(piece)
            self.nbytes += memory.nbytes
            if memory.is_cpu:
                self._hash.update(b"%d" % host_checksum(memory))
            else:
                self._on_device.append(device_checksums([memory]))

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, Mapping):
            return [part for item in value.items() for part in item]
        if isinstance(value, list | tuple | deque):
            return list(value)
        if isinstance(value, np.ndarray):
            return list(value.flat)
        if isinstance(value, set | frozenset):
            return sorted(Checksum(item, opens_objects=self._opens_objects).value() for item in value)
        if not self._opens_objects:
            return [id(value)]
        if is_dataclass(value) and not isinstance(value, type):
            return [getattr(value, field.name, None) for field in fields(value)]
        if hasattr(value, "__array_interface__"):  # An image, whose attributes do not hold its pixels.
            return [np.asarray(value)]
        if callable(value):
            return []
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        return [*getattr(value, "__dict__", {}).values(), *slots]


def _packed(items: Any) -> bytes | None:
    """A list of token ids in one call."""
    try:
        return msgspec.msgpack.encode(items) if _is_flat(items) else None
    except (OverflowError, UnicodeError):
        return None
