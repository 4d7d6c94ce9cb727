"""Where things lie in a ring: a header, a table that only grows, and slots. See docs/formats/ring.md."""

import struct

from closeranks.recorder.records import FORMAT

MAGIC = b"CRRING\r\n"

# The header is 64-bit words. Each is written by one aligned store, so a reader never sees half of one.
VERSION, CAPACITY, TABLE_SIZE, TABLE_USED, END, TERM, STEP, ATTEMPT = range(1, 9)
HEADER_SIZE = 128

ENTRY_LENGTH = struct.Struct("<I")

# A slot is four words and then the call. The two halves are written at different times, and each has a seal
# that a torn or stale half fails: see docs/formats/ring.md.
SLOT_SIZE = 256
SLOT_HEAD = struct.Struct("<4q")
FINISHED_NS, DEVICE_NS, RESULT_SEAL, CALL_SEAL = range(4)
CALL_ROOM = SLOT_SIZE - SLOT_HEAD.size

DEFAULT_CAPACITY = 4096
DEFAULT_TABLE_SIZE = 512 << 10
MAX_SIZE = 64 << 20


class RingError(ValueError):
    """The bytes are not a ring that this version can read."""


def size_of(capacity: int, table_size: int) -> int:
    return HEADER_SIZE + table_size + capacity * SLOT_SIZE


def header_of(image: memoryview) -> memoryview:
    """Check an image, and return a live view of its header's words."""
    if len(image) < HEADER_SIZE or image[: len(MAGIC)] != MAGIC:
        raise RingError("it is not a closeranks ring")
    words = image[:HEADER_SIZE].cast("q")
    if words[VERSION] != FORMAT:
        raise RingError(f"it has ring format {words[VERSION]}, and this closeranks reads format {FORMAT}")
    capacity, table_size = words[CAPACITY], words[TABLE_SIZE]
    if capacity < 1 or table_size < 0 or size_of(capacity, table_size) != len(image):
        raise RingError("its header does not match its size")
    return words
