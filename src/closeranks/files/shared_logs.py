"""Files to which several ranks or threads append. None can be cut back, so each rank takes out its own bytes.

The journal notes each piece before it is written. The other ranks take theirs out at the same time, under the
same lock, so a piece may have moved by the time it is looked for. Equal pieces stand in for each other.
"""

import fcntl
import mmap
import os
import zlib
from collections.abc import Container, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

_HEAD_BYTES = 24
_BLOCK_BYTES = 1 << 20


class Piece(NamedTuple):
    start: int
    """The file's size just before."""
    end: int
    proof: str
    """Its checksum and its first bytes, in hex."""

    @classmethod
    def of(cls, data: bytes | memoryview, start: int) -> "Piece":
        return cls(start, start + len(data), f"{zlib.crc32(data):08x}{data[:_HEAD_BYTES].hex()}")

    def _places(self, text: mmap.mmap, first: int, last: int) -> Iterator[int]:
        head = bytes.fromhex(self.proof[8:])
        while last >= first and (at := text.rfind(head, first, last + len(head))) >= 0:
            if self.of(text[at : at + self.end - self.start], 0).proof == self.proof:
                yield at
            last = at - 1

    def find(self, text: mmap.mmap, taken: Container[int]) -> int | None:
        """One that begins a line is preferred, since "5" may also be the end of "15"."""
        inside = None
        for at in chain(self._places(text, 0, self.start), self._places(text, self.start + 1, len(text))):
            if at not in taken and (
                not at or text[at - 1] == ord("\n") or self.end - self.start > _HEAD_BYTES
            ):
                return at
            if at not in taken and inside is None:
                inside = at
        return inside


def is_whole_end(path: str, pieces: Sequence[Piece], start: int) -> bool:
    """Whether they are all that the file has from `start` on."""
    return [start, *(piece.end for piece in pieces)] == [*(p.start for p in pieces), os.path.getsize(path)]


def take_out(path: str, pieces: Sequence[Piece]) -> int:
    """Returns the size that is left. Raises `OSError`, as where files cannot be locked."""
    with open(path, "r+b", buffering=0) as file:
        descriptor = file.fileno()
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if not (size := os.fstat(descriptor).st_size):
            return 0
        gaps: dict[int, int] = {}
        with mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) as text:
            for piece in reversed(pieces):
                if (at := piece.find(text, gaps)) is not None:
                    gaps[at] = at + piece.end - piece.start
        if gaps:
            file.truncate(size := _close_up(descriptor, gaps))
        return size


def _close_up(descriptor: int, gaps: dict[int, int]) -> int:
    """The last stretch is read to the end of the file, where a thread may still be adding to it."""
    starts = sorted(gaps)
    target = source = starts[0]
    for start, following in zip(starts, [*starts[1:], 1 << 62], strict=True):
        source = max(source, gaps[start])
        while source < following and (
            block := os.pread(descriptor, min(_BLOCK_BYTES, following - source), source)
        ):
            written = os.pwrite(descriptor, block, target)
            source += written
            target += written
    return target
