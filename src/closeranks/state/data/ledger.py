"""The checksum of each batch that a rank has drawn, in memory that outlives its process.

A search proves only the last batch before a snapshot. A pass that was opened again may still hold something
else than it did, in a worker or a buffer. The ledger shows that in any step that is repeated.
"""

import os
import struct
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import msgspec
import xxhash

from closeranks.state.data.position import PassStart, ReplayError, Values

_ENTRY = struct.Struct("<QQQ8x")
"""Which batch it is, what the script had set just before it, and its checksum. None spans two pages."""
_ENTRIES = 1 << 16
"""A newer entry takes the place of an older one."""


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(value, order="sorted"))


class Ledger(NamedTuple):
    """`Recovery` gives each cursor one, all on the same file."""

    file: int
    name: str
    """Tells this cursor's batches from all others."""
    is_sound: Callable[[], bool]
    """False while a fault is pending, when the script may have steered its data by made-up values."""
    stop: Callable[[str], NoReturn]
    """Ends the job. An exception in a step would only have the rank replaced."""

    def clear(self) -> None:
        """For all cursors. The steps to come need not be as they were."""
        os.ftruncate(self.file, 0)

    def note(self, start: PassStart, index: int, checksum: int, settings: Values, *, compares: bool) -> None:
        """`settings` are those that the script has changed since the batch before."""
        if not self.is_sound():
            return
        key = _digest((self.name, start.number, start.offset)) // 2 + index
        offset = key % _ENTRIES * _ENTRY.size
        steering = _digest(settings) if settings else 0
        if compares:
            first = os.pread(self.file, _ENTRY.size, offset).ljust(_ENTRY.size, b"\0")
            first_key, first_steering, first_checksum = _ENTRY.unpack(first)
            if first_key == key and first_steering != steering:
                self.clear()  # The steps themselves do not repeat, as with some kernels.
            elif first_key == key and first_checksum != checksum:
                raise ReplayError(
                    f"data= cannot be replayed: batch {index} of pass {start.number} is not the one that its "
                    "step had before the fault. The data reads something that was not restored, such as a "
                    "file, a clock or what is marked cr.transient, or else the steps do not repeat bit for "
                    "bit. Change what the data reads only between two passes."
                )
        os.pwrite(self.file, _ENTRY.pack(key, steering, checksum), offset)
