"""The values in the tensors and arrays of the baseline.

Each is known by a checksum of all its bytes, so one that has not changed is read but never stored. Each is
also copied once, to the host, since a survivor must be able to undo the first change to it.
"""

import os
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from closeranks._compat import dtensors
from closeranks.tensors.checksums import checksums
from closeranks.tensors.layouts import dense

_SHARE_OF_FREE_MEMORY = 4
"""The copies of all ranks on a host take at most one part in this many."""
_CHECKED_AT_ONCE = 256

Extent = tuple[int, int]
"""The address and the size of a tensor's memory."""


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in memory of its own, by strides."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    if type(tensor) is not Tensor and (dtensors.is_wrapper(tensor) or torch.nn.parameter.is_lazy(tensor)):
        return False
    return not tensor.numel() or tensor.data_ptr() != 0


def extent_of(tensor: Tensor) -> Extent:
    return tensor.data_ptr(), tensor.nbytes


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that it uses, and the one after its last."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def unrepeated(owner: Any) -> Any:
    """A tensor or an array itself, or if its elements overlap, the memory under them as a flat view.

    Sliding windows over a corpus, as `unfold` makes them, may count a thousand times its size.
    """
    if isinstance(owner, np.ndarray) and not owner.flags.forc and min(owner.strides) >= 0:
        span = sum((size - 1) * stride for size, stride in zip(owner.shape, owner.strides, strict=True))
        count, rest = divmod(span + owner.itemsize, owner.itemsize)
        if count < owner.size and not rest:
            return np.lib.stride_tricks.as_strided(owner, (count,), (owner.itemsize,))
    elif isinstance(owner, Tensor) and is_plain(owner) and not owner.is_contiguous():
        first, end = span_of(owner)
        if end - first < owner.nbytes:
            return owner.detach().as_strided(((end - first) // owner.itemsize,), (1,))
    return owner


def bytes_of_array(array: Any) -> Tensor:
    """A view if it is contiguous and can be written, and a copy otherwise."""
    flat = np.require(array, requirements=["C", "W", "E"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(flat) if flat.size else torch.empty(0, dtype=torch.uint8, device="cpu")


def array_from(data: Tensor, dtype: Any, shape: Sequence[int]) -> Any:
    return data.numpy().view(dtype).reshape(shape) if data.numel() else np.empty(shape, dtype)


def values_of(owner: Any) -> Tensor:
    """Of a tensor or an array, as a tensor that shares its memory where that is possible."""
    if isinstance(owner, np.ndarray):
        return bytes_of_array(owner)
    local = dtensors.local_of(owner).detach()
    if local.layout is not torch.strided:
        entries = local.to_sparse_coo().coalesce()
        return torch.cat(
            [part.reshape(-1).view(torch.uint8) for part in (entries.indices(), entries.values())]
        )
    return local


def assign(owner: Any, source: Tensor) -> None:
    if isinstance(owner, np.ndarray):
        np.copyto(owner, array_from(source, owner.dtype, owner.shape))
        return
    target = values_of(owner)
    source = dtensors.local_of(source)
    if target.data_ptr() != source.data_ptr() or target.device != source.device:
        once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
        with torch.inference_mode(target.is_inference()):
            target[once].copy_(source[once])


class _Place(NamedTuple):
    address: int
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Place":
        offset = int(tensor.storage_offset())
        return cls(tensor.data_ptr(), offset, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class Watched:
    """One tensor or array."""

    __slots__ = ("checksum", "copy", "has_changed", "owner", "place", "storage")

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.checksum: int | None = None
        """None if an entry of `state=` held it at the baseline."""
        self.copy: Tensor | None = None
        self.has_changed = False
        """Once it has, it is stored every time, and not read twice."""
        # FSDP2 gives its parameters other memory as it likes, so only a plain tensor's is followed.
        is_followed = isinstance(owner, Tensor) and is_plain(owner)
        self.place = _Place.of(owner) if is_followed else None
        self.storage = weakref.ref(owner.untyped_storage()) if is_followed else None

    @property
    def contents(self) -> Any:
        """What is checksummed, copied and stored for it."""
        return unrepeated(self.owner)

    @property
    def has_moved(self) -> bool:
        """Whether it has other memory, as after `tensor.data = other`."""
        return self.place is not None and _Place.of(self.owner) != self.place

    @property
    def can_be_set(self) -> bool:
        return isinstance(self.owner, np.ndarray) or dtensors.local_of(self.owner).layout is torch.strided

    def move_back(self) -> None:
        """Its old memory is not kept alive, since a script may replace every weight in every step."""
        assert self.place is not None and self.storage is not None
        _, offset, shape, strides, dtype, device = self.place
        storage = self.storage()
        if storage is None:
            home = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        else:
            home = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)
        self.owner.data = home
        self.place = _Place.of(home)
        self.storage = weakref.ref(home.untyped_storage())


def _can_change(owner: Any) -> bool:
    if isinstance(owner, np.ndarray):
        return owner.flags.writeable and not owner.dtype.hasobject and not isinstance(owner.base, np.memmap)
    if dtensors.is_dtensor(owner):
        dtensors.describe(owner)  # Saved values that are laid out so can then be read.
    local = dtensors.local_of(owner)
    return is_plain(local) or local.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def _checksums(watched: Sequence[Watched]) -> Iterator[int]:
    """A few at a time, since one that is not dense is copied for it."""
    for start in range(0, len(watched), _CHECKED_AT_ONCE):
        some = watched[start : start + _CHECKED_AT_ONCE]
        yield from checksums([dense(values_of(each.contents)) for each in some]).tolist()


def spare_host_memory() -> int:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(psutil.virtual_memory().available) // (_SHARE_OF_FREE_MEMORY * ranks)


class Memory:
    def __init__(self, owners: Sequence[Any], covered: Container[Extent], room: int) -> None:
        """`covered` is the memory that entries of `state=` restore. Copies take at most `room` bytes."""
        self.watched = {id(owner): Watched(owner) for owner in owners if _can_change(owner)}
        self._by_storage: dict[int, list[Watched]] = defaultdict(list)
        for each in self.watched.values():
            if each.place is not None:
                self._by_storage[each.owner.untyped_storage().data_ptr()].append(each)
        self.own = [each for each in self.watched.values() if not self._is_covered(each, covered)]
        """Those that no entry held at the baseline."""
        self._room: int | None = room

    def read(self) -> None:
        """Take the checksums and the copies. Only the first call does anything."""
        room = self._room
        self._room = None
        if room is None:
            return
        own = self.own
        for each, checksum in zip(own, _checksums(own), strict=True):
            each.checksum = checksum
        for each in sorted((each for each in own if each.can_be_set), key=lambda each: _size(each.contents)):
            room -= _size(each.contents)
            if room < 0:
                break
            each.copy = values_of(each.contents).to("cpu", copy=True)

    @staticmethod
    def _is_covered(each: Watched, covered: Container[Extent]) -> bool:
        is_tensor = isinstance(each.owner, Tensor) and each.can_be_set
        return is_tensor and extent_of(dtensors.local_of(each.owner)) in covered

    def changed(self, covered: Container[Extent], among: Iterable[Watched] | None = None) -> list[Watched]:
        """Those that must be stored."""
        found = []
        unknown = []
        for each in self.watched.values() if among is None else among:
            if each.has_changed or each.has_moved:
                found.append(each)
            elif each.checksum is not None:
                unknown.append(each)
            elif not self._is_covered(each, covered):
                found.append(each)
        for each in self.differing(unknown):
            each.has_changed = True
            found.append(each)
        return found

    @staticmethod
    def differing(watched: Sequence[Watched]) -> list[Watched]:
        return [each for each, now in zip(watched, _checksums(watched), strict=True) if now != each.checksum]

    def base_of(self, view: Tensor) -> Tensor | None:
        """A tensor of the baseline that holds all of this one's values."""
        first, end = span_of(view)
        for each in self._by_storage.get(view.untyped_storage().data_ptr(), ())[:64]:
            base = each.owner
            if not each.has_moved and base.device == view.device and base.numel():
                start, stop = span_of(base)
                if start <= first and end <= stop and stop - start == base.nbytes:
                    return base  # type: ignore[no-any-return]
        return None


def _size(owner: Any) -> int:
    return int(owner.nbytes if isinstance(owner, np.ndarray) else dtensors.local_of(owner).nbytes)


def checksums_of(owners: Sequence[Any]) -> list[int | None]:
    """Of tensors and arrays. None for one whose values cannot change, or cannot be read."""
    readable = [Watched(owner) for owner in owners if _can_change(owner)]
    found = dict(zip((id(each.owner) for each in readable), _checksums(readable), strict=True))
    return [found.get(id(owner)) for owner in owners]
