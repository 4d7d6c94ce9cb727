"""The bytes of one generation: a head, the tensors that the rank holds, all checksums, and an index.

A generation lives only as long as the job, so every host must run the same closeranks.
"""

import os
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from closeranks.control.seat_memory import SNAPSHOT_HEAD
from closeranks.snapshot.surroundings import Surroundings
from closeranks.state.codec import Outline
from closeranks.state.protected import SmallState
from closeranks.tensors.checksums import checksum_of_bytes

HEAD_BYTES = 4096
ELSEWHERE = -1
_VERSION = 3


class DamagedSnapshotError(Exception):
    """Its bytes are not those that were written."""


class Index(msgspec.Struct, array_like=True):
    """Its lists have an item for each tensor of `outline`."""

    small: SmallState
    outline: Outline
    offsets: list[int]
    """In the generation, or `ELSEWHERE`."""
    shares: list[tuple[tuple[int, ...], int, list[int]]]
    """A set of replicas, the one that holds some tensors for all of them, and those tensors.

    Under `snapshot_every=0` the holder is `ELSEWHERE`: they are only in the live state."""
    parted: int
    """The replicas that the script makes differ; see `sharing.bit_of`."""
    keys: bytes = b""
    """What a checkpoint needs besides, so that one can be made without the script."""
    surroundings: Surroundings = msgspec.field(default_factory=Surroundings)
    fixed: dict[str, int] = {}
    """For a checkpoint that is made of this; see `ProtectedState.fixed`."""


def write_index(file: int, start: int, index: bytes, checksums: Sequence[int], balance: int) -> int:
    """Complete a generation whose tensors end at `start`. Returns its size."""
    tail = np.array(checksums, np.int64).tobytes() + index
    with os.fdopen(file, "r+b", closefd=False) as writer:
        writer.seek(start)
        writer.write(tail)
    os.pwrite(file, SNAPSHOT_HEAD.pack(_VERSION, start, len(checksums), checksum_of_bytes(tail), balance), 0)
    return start + len(tail)


def read_index(file: int, size: int) -> tuple[Index, list[int], int]:
    """With each tensor's checksum, and where the tensors end. Raises `DamagedSnapshotError`."""
    return index_from(lambda offset, length: os.pread(file, length, offset), size)


def index_from(read: Callable[[int, int], bytes | bytearray], size: int) -> tuple[Index, list[int], int]:
    """`read_index`, for a generation of which `read` gives the bytes at an offset and of a length."""
    version, start, count, checksum, _ = SNAPSHOT_HEAD.unpack(read(0, SNAPSHOT_HEAD.size))
    if version != _VERSION or not HEAD_BYTES <= start <= size - 8 * count <= size:
        raise DamagedSnapshotError("its head is wrong")
    tail = read(start, size - start)
    if checksum_of_bytes(tail) != checksum:
        raise DamagedSnapshotError("its index has a wrong checksum")
    try:
        index = msgspec.msgpack.decode(memoryview(tail)[8 * count :], type=Index)
    except msgspec.DecodeError:
        raise DamagedSnapshotError("its head is wrong") from None
    return index, np.frombuffer(tail, np.int64, count).tolist(), start
