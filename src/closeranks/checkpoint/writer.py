"""One rank's part of a checkpoint, from a copy of its live state or from its snapshot."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import torch
from torch import Tensor

from closeranks._compat import dcp
from closeranks.checkpoint import convert, keys, schema, trees
from closeranks.checkpoint.description import Description, describe
from closeranks.checkpoint.schema import Chunk, Item, Key, Part, Place
from closeranks.checkpoint.storage import Storage, write
from closeranks.state import codec
from closeranks.state.protected import ProtectedState, SmallState
from closeranks.tensors.layouts import memory_of

_FILE_BYTES = 128 << 20
_SMALL_BYTES = 1 << 18
"""A smaller tensor may be a buffer that differs between replicas, so it shares no file with a larger one."""


class CalledOffError(Exception):
    """The save was abandoned."""


@dataclass
class Contents:
    """A rank's state, but for its large tensors."""

    state: schema.State
    outline: schema.Outline
    description: Description
    files: schema.Files = field(default_factory=schema.Files)
    fixed: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, small: SmallState, outline: codec.Outline, description: bytes) -> "Contents":
        decoded = msgspec.msgpack.decode(description, type=Description)
        return cls(convert.stored_state(small), convert.stored_outline(outline), decoded)


@dataclass
class Copy:
    """A rank's state in host memory, which training no longer touches."""

    contents: Contents
    tensors: list[Tensor]


class Written(msgspec.Struct):
    digests: list[str]
    places: dict[str, Place]
    """Of those that no other writer had claimed."""


def capture(state: ProtectedState, small: SmallState) -> Copy:
    """Call this between two steps."""
    outline, live = state.bulk()
    copies = [
        torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu").copy_(
            tensor.detach()
        )
        for tensor in live
    ]
    contents = Contents.of(small, outline, describe(state, outline, live))
    contents.fixed = state.fixed()
    return Copy(contents, copies)


def write_copy(storage: Storage, rank: int, copy: Copy, called_off: threading.Event | None = None) -> None:
    """Write what no other rank has claimed, and empty `copy`."""
    try:
        written = write_tensors(storage, copy.tensors, called_off)
        write_part(storage, rank, copy.contents, written, copy.tensors.__getitem__)
    finally:
        copy.tensors.clear()


def write_tensors(
    storage: Storage, tensors: Sequence[Tensor], called_off: threading.Event | None = None
) -> Written:
    """They are dense, on the CPU, and each alone in its storage."""
    written = Written([""] * len(tensors), {})
    for indices in _files(tensors):
        if called_off is not None and called_off.is_set():
            raise CalledOffError
        for index in indices:
            written.digests[index] = digest_of(tensors[index])
        written.places |= _write_once(storage, {written.digests[index]: tensors[index] for index in indices})
    return written


def write_part(
    storage: Storage, rank: int, contents: Contents, bulk: Written, tensor_at: Callable[[int], Tensor]
) -> None:
    """`bulk` has a digest for each of the outline's tensors. Only those inside values are fetched."""
    description = contents.description
    part = Part(
        description.signature, contents.outline, bulk.digests, [], [], dict(bulk.places), contents.state
    )
    part.settings = description.settings
    part.files = contents.files
    part.fixed = contents.fixed
    large = trees.unfolded(contents.outline.tree)
    for name, value in large.items():
        names = description.names.get(name)
        buffers = (
            {(name, buffer) for buffer in names.buffers} if isinstance(names, keys.ModuleNames) else set()
        )
        source = _Source(rank, contents.outline.layouts, bulk.digests, tensor_at)
        for key, leaf in keys.leaves(keys.by_name(names, value), (name,)):
            source.add(part, key, leaf, is_buffer=key in buffers)
    for name, data in (contents.state.entries | contents.state.replicated_entries).items():
        if name in large or name not in description.names:
            continue
        outline, tensors = trees.decode(data)
        small = write_tensors(storage, tensors)
        part.written |= small.places
        source = _Source(rank, outline.layouts, small.digests, tensors.__getitem__)
        for key, leaf in keys.leaves(trees.unfolded(outline.tree), (name,)):
            source.add(part, key, leaf, is_buffer=True)
    write(storage, schema.part_name(rank), msgspec.msgpack.encode(part))


@dataclass
class _Source:
    """The tensors to which one tree refers."""

    rank: int
    layouts: Sequence[schema.Layout]
    digests: Sequence[str]
    tensor_at: Callable[[int], Tensor]

    def add(self, part: Part, key: Key, leaf: object, *, is_buffer: bool) -> None:
        match tree := trees.folded(leaf):
            case ["tensor", index]:
                shape = self.layouts[index].shape
                offsets = (0,) * len(shape)
            case ["dtensor", ["tensor", index], description]:
                shape = tuple(description[1])
                offsets = dcp.offsets_at(self.rank, description)
            case _:
                part.values.append((key, trees.encode(tree, self.layouts, self.tensor_at)))
                return
        layout = self.layouts[index]
        chunk = Chunk(offsets, layout.shape, self.digests[index])
        part.items.append(Item(key, layout.dtype, shape, layout.on_cpu, is_buffer, [chunk]))


def digest_of(tensor: Tensor) -> str:
    """Of a dense tensor on the CPU. Equal tensors are stored once, whichever ranks hold them."""
    layout = schema.Layout(
        str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride(), True
    )
    hashed = hashlib.sha256(msgspec.msgpack.encode(layout))
    if tensor.numel():
        hashed.update(memory_of(tensor).numpy().data)
    return hashed.hexdigest()[:32]


def _files(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Replicas divide their tensors alike, so they come to the same files."""
    for wants_small in (False, True):
        indices: list[int] = []
        size = 0
        for index, tensor in enumerate(tensors):
            if (tensor.nbytes <= _SMALL_BYTES) == wants_small:
                indices.append(index)
                size += tensor.nbytes
            if size >= _FILE_BYTES:
                yield indices
                indices = []
                size = 0
        if indices:
            yield indices


def _write_once(storage: Storage, tensors: dict[str, Tensor]) -> dict[str, Place]:
    """A file is named by its contents, and the first rank to create it writes it."""
    name = f"{schema.checksum(''.join(tensors).encode())[:32]}_0.distcp"
    places = {}
    try:
        with storage.create(name, exclusive=True) as file:
            for digest, tensor in tensors.items():
                offset = file.tell()
                torch.save(tensor, file)
                places[digest] = (name, offset, file.tell() - offset)
    except FileExistsError:
        return {}
    return places
