"""Turns a set of snapshots into a checkpoint, without the script and without a process group.

Each snapshot's tensors are written where it is held, and leave a `Piece`. Replicas hold a share each, so the
ranks' parts can be written only from all pieces together.
"""

import os
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from torch import Tensor

from closeranks.checkpoint import convert, file_copies, seal, trees, writer
from closeranks.checkpoint.reader import read_tensor
from closeranks.checkpoint.schema import Files, Layout, Place
from closeranks.checkpoint.storage import DiskStorage, Storage
from closeranks.control.seat_memory import Held, whole_snapshots
from closeranks.snapshot.schema import ELSEWHERE, DamagedSnapshotError, Index, read_index
from closeranks.tensors.checksums import device_checksum, host_checksum

_BATCH_BYTES = 128 << 20
"""About as much memory as an export needs, besides the largest tensor."""


class Piece(msgspec.Struct):
    index: Index
    checksums: list[int]
    written: writer.Written
    """The digest of a tensor that another replica holds is empty."""
    files: Files = msgspec.field(default_factory=Files)


def snapshots_in(files: Mapping[str, int]) -> dict[int, Held]:
    """By step, from the named files of a seat's memory or of its mirror."""
    return {
        step: held for step, held in whole_snapshots(files).items() if _has_all_shares(held.file, held.size)
    }


def _has_all_shares(file: int, size: int) -> bool:
    """Under `snapshot_every=0` the replicated tensors are only in the workers."""
    try:
        index, _, _ = read_index(file, size)
    except DamagedSnapshotError:
        return False
    return not any(holder == ELSEWHERE and indices for _, holder, indices in index.shares)


def write_piece(storage: DiskStorage, held: Held) -> Piece:
    """Each tensor is copied and then checked, so a worker may overwrite the snapshot meanwhile.

    Raises `DamagedSnapshotError`.
    """
    index, checksums, _ = read_index(held.file, held.size)
    layouts = convert.stored_outline(index.outline).layouts
    written = writer.Written([""] * len(layouts), {})
    for batch in _batches(index.offsets, layouts):
        tensors = [_checked_copy(held.file, index.offsets[at], layouts[at], checksums[at]) for at in batch]
        new = writer.write_tensors(storage, tensors)
        written.places |= new.places
        for at, digest in zip(batch, new.digests, strict=True):
            written.digests[at] = digest
    around = index.surroundings
    sizes = {path: mark[0] for path, mark in around.logs.items() if mark is not None}
    return Piece(index, checksums, written, file_copies.write(storage, around.outputs, sizes))


def _batches(offsets: Sequence[int], layouts: Sequence[Layout]) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for at, offset in enumerate(offsets):
        if offset != ELSEWHERE:
            batch.append(at)
            size += trees.size_of(layouts[at])
        if size >= _BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    yield batch


def _checked_copy(file: int, offset: int, layout: Layout, expected: int) -> Tensor:
    memory = memoryview(bytearray(trees.size_of(layout)))
    done = 0
    while done < len(memory) and (count := os.preadv(file, [memory[done:]], offset + done)):
        done += count
    return checked_tensor(memory, layout, expected)


def checked_tensor(memory: memoryview, layout: Layout, expected: int) -> Tensor:
    """Over bytes of a snapshot. Raises `DamagedSnapshotError`."""
    tensor = trees.tensor_over(memory, layout)
    if (host_checksum(tensor) if layout.on_cpu else int(device_checksum(tensor))) != expected:
        raise DamagedSnapshotError("a tensor has a wrong checksum")
    return tensor


def assemble(storage: Storage, step: int, pieces: Sequence[Piece], earlier_loops: Sequence[int] = ()) -> None:
    """Complete the checkpoint, given every rank's piece in order. Raises `DamagedSnapshotError`."""
    places: dict[str, Place] = {}
    for piece in pieces:
        places |= piece.written.places
    shares = {
        (ranks, holder): [(piece.written.digests[at], piece.checksums[at]) for at in indices]
        for rank, piece in enumerate(pieces)
        for ranks, holder, indices in piece.index.shares
        if holder == rank
    }
    for rank, piece in enumerate(pieces):
        index = piece.index
        digests = piece.written.digests
        for ranks, holder, indices in index.shares:
            share = shares.get((ranks, holder), [])
            if [piece.checksums[at] for at in indices] != [checksum for _, checksum in share]:
                raise DamagedSnapshotError(f"the replicas on ranks {rank} and {holder} differ")
            for at, (digest, _) in zip(indices, share, strict=True):
                digests[at] = digest

        def tensor_at(at: int, digests: list[str] = digests) -> Tensor:
            return read_tensor(storage, places[digests[at]], digests[at])

        contents = writer.Contents.of(index.small, index.outline, index.keys)
        contents.files = piece.files
        contents.fixed = index.fixed
        writer.write_part(storage, rank, contents, piece.written, tensor_at)
    seal(storage, step, len(pieces), earlier_loops)
