"""How a seat's memory and its mirrors are named and indexed. Agents read this too, so it needs no torch.

An agent keeps the same things for its own seats and for those that it mirrors: the set-up record,
and an `Index` of the snapshots that can be copied without asking anyone.
"""

import os
import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

SET_UP, RECORDS, INDEX = "set-up", "records", "mirrored"
BATCHES = "batches"
"""See `state.data.ledger`. It is not mirrored."""
COPIES = ("copy-0", "copy-1")
"""Snapshots that have come from another host."""
TABLE = "snapshots"
TABLE_ENTRY = struct.Struct("<qq?7x")
"""One for each slot: the step plus 1, or 0 if it is empty, the snapshot's size, and whether it is pinned."""
SNAPSHOT_HEAD = struct.Struct("<qqqqQ")
"""The version, where the checksums begin, their count, a checksum of them and the index, and the balance."""
_PREFIX = "mirror/"
_HEAD = struct.Struct("II")
_LARGEST_INDEX = 4096


def mirror_of(rank: int, name: str) -> str:
    """What a worker borrows to keep another seat's memory."""
    return f"{_PREFIX}{rank}/{name}"


def whose(borrower: int, name: str) -> tuple[int, str]:
    """The rank and the name that a borrowed name stands for."""
    if not name.startswith(_PREFIX):
        return borrower, name
    rank, _, name = name.removeprefix(_PREFIX).partition("/")
    return int(rank), name


class Copy(msgspec.Struct, frozen=True, array_like=True):
    """A whole snapshot. Its bytes do not change until the index has stopped listing it."""

    step: int
    inode: int
    """Of the agent's memory that begins with it."""
    size: int


class Index(msgspec.Struct, frozen=True, array_like=True):
    copies: tuple[Copy, ...] = ()
    safe: int | None = None
    """The newest step whose snapshot is known to be mirrored on every rank."""

    @classmethod
    def read(cls, descriptor: int) -> "Index":
        """One that was never written, or is just being written, is empty."""
        data = os.pread(descriptor, _LARGEST_INDEX, 0)
        length, checksum = _HEAD.unpack_from(data.ljust(_HEAD.size, b"\0"))
        body = data[_HEAD.size : _HEAD.size + length]
        return msgspec.msgpack.decode(body, type=cls) if body and zlib.crc32(body) == checksum else cls()

    def write(self, descriptor: int) -> None:
        body = msgspec.msgpack.encode(self)
        os.pwrite(descriptor, _HEAD.pack(len(body), zlib.crc32(body)) + body, 0)


class Held(NamedTuple):
    """One rank's snapshot: the first `size` bytes of a file."""

    file: int
    size: int
    balance: int


def slot_name(slot: int) -> str:
    return f"snapshot-{slot}"


def read_balance(file: int) -> int:
    """See `snapshot.sharing.balance`."""
    return int(SNAPSHOT_HEAD.unpack(os.pread(file, SNAPSHOT_HEAD.size, 0))[-1])


def whole_snapshots(files: Mapping[str, int]) -> dict[int, Held]:
    """By step, from the named files of a seat's memory or of its mirror."""
    places: dict[int, tuple[int, int]] = {}
    if INDEX in files:
        by_inode = {inode_of(file): file for file in files.values()}
        for copy in Index.read(files[INDEX]).copies:
            if copy.inode in by_inode:
                places[copy.step] = by_inode[copy.inode], copy.size
    if TABLE in files:
        for slot, (number, size, _) in enumerate(TABLE_ENTRY.iter_unpack(read_all(files[TABLE]))):
            if number and slot_name(slot) in files:
                places[number - 1] = files[slot_name(slot)], size
    return {
        step: Held(file, size, read_balance(file))
        for step, (file, size) in places.items()
        if os.fstat(file).st_size >= size
    }


def inode_of(descriptor: int) -> int:
    return os.fstat(descriptor).st_ino


def read_all(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
