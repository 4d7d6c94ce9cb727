"""One model of a rank's operations, whichever recorder wrote them."""

from enum import IntEnum

from msgspec import Struct

from closeranks.diagnosis.calls import Call
from closeranks.recorder import Ending, Site
from closeranks.recorder.records import Span

RECENT_OPS = 24
"""How many of a rank's last operations are kept whole. Older finished ones leave only a fingerprint."""
OPEN_OPS = 512
"""How many unfinished operations are kept whole, oldest first."""


class State(IntEnum):
    PENDING = 0
    DONE = 1
    FAILED = 2
    RETURNED = 3
    """Over, but the recorder does not say how: Gloo before torch 2.16 records a timeout like a success."""


class Op(Struct, array_like=True, gc=False):
    lane: int
    """An index into `Trace.lanes`."""
    seq: int
    """A collective's number in its group; a transfer's among those with its peer, or 0 if unknown."""
    call: Call
    state: State
    issued_ns: int = 0
    finished_ns: int | None = None
    site: Site | None = None
    peer: int | None = None
    """A place in the group, not a global rank. None for a collective or a receive from any rank."""
    batch: int | None = None
    """Shared by the transfers that were launched together."""
    started: bool = False
    """Whether the device was seen to begin it."""
    step: int | None = None

    @property
    def is_open(self) -> bool:
        return self.state in (State.PENDING, State.FAILED)


class Lane(Struct, array_like=True):
    """One rank's view of one group."""

    name: str
    description: str = ""
    spans: tuple[Span, ...] = ()
    """The members. Empty where the recorder left them out."""
    local_id: int | None = None
    """The key into `Trace.counters`, known only if the rank has entries of this group."""
    issued: int | None = None
    """The number of the last collective, or None if none is in sight."""
    prints: bytes = b""
    """A 32-bit fingerprint for each collective up to `issued`."""
    has_p2p: bool = False
    sent: dict[int, int] | None = None
    """The number of the last send to each peer in sight, or None if transfers cannot be counted."""
    received: dict[int, int] | None = None


class Trace(Struct, kw_only=True):
    """All that is known of one rank."""

    source: str = ""
    rank: int | None = None
    """None for a dump until its file name has been read."""
    host: str = ""
    pid: int = 0
    world_size: int = 0
    """A lower bound, from the dump alone."""
    lanes: list[Lane] = []
    ops: list[Op] = []
    """In order of issue: the unfinished ones, the recent ones, and each group's last few."""
    calls: dict[int, Call] = {}
    """An example for each fingerprint."""
    counters: dict[int, tuple[int, int]] = {}
    """torch's last enqueued and last completed, by its rank-local group id."""
    whole: bool = True
    """Whether the record reaches back to the first operation, with none left out."""
    hides_p2p: bool = False
    """Whether the rank made transfers that its recorder does not record."""
    first_ns: int = 0
    taken_ns: int | None = None
    """When a ring was read. A dump does not say."""
    library: str = ""
    ending: Ending | None = None
    stacks: str = ""
