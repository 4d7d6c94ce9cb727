"""One vote over all ranks."""

import struct
from enum import IntEnum, IntFlag, auto
from typing import Any, NamedTuple, Protocol

_BALLOT = struct.Struct("!BqqQQ")
_LANE = "vote"


class VoteKind(IntEnum):
    OPEN = auto()
    """May the loop run in this term?"""
    COMMIT = auto()
    YIELD = auto()
    """Has everyone reached the boundary at which a rank gives up its seat?"""
    CLOSE = auto()
    CHECKPOINT = auto()
    SNAPSHOT = auto()
    """The bits of these two are those of `CheckpointManager` and of `Snapshots`."""
    ENTER = auto()
    """It is no vote; see `announce`."""


class VoteFlags(IntFlag):
    """What a vote tells all ranks, if any rank says it. The bits below these are `SnapshotFlags`."""

    NONE = 0
    YIELD = 1 << 8
    """A rank gives up its seat before the next step."""
    STOP = auto()
    """Save a checkpoint and exit before the next step."""
    DATA_DIFFERS = auto()
    """Nobody says this: it is added if the ballots' `data` differ."""


class Ballot(NamedTuple):
    kind: VoteKind
    step: int
    attempt: int = 0
    data: int | None = None
    """The pass over the data. In a commit it must be the same on all ranks that give any."""

    def __str__(self) -> str:
        if self.kind is VoteKind.CLOSE:
            return f"has left the loop after {self.step} steps"
        verb = {VoteKind.COMMIT: "commits", VoteKind.ENTER: "runs"}.get(self.kind, "is about to begin")
        return f"{verb} step {self.step}"


class Sockets(Protocol):
    def send(self, rank: int, lane: str, data: Any) -> None: ...
    def receive_into(self, rank: int, lane: str, data: Any) -> None: ...


class DisagreementError(RuntimeError):
    """The ranks are not in the same step, which is a bug in the script."""


def announce(sockets: Sockets, rank: int, size: int, ballot: Ballot) -> None:
    """Tell the next rank that this one has entered a step's block, and wait for nothing.

    If that one leaves the loop instead, it learns in its vote that this one never will: a collective of the
    step would hold it up for good.
    """
    if size > 1:
        sockets.send((rank + 1) % size, _LANE, _BALLOT.pack(*ballot[:3], 0, _spread(ballot.data)))


def _spread(data: int | None) -> int:
    """Or-ed over all ranks, a bit and its complement are both set only if two values differ there."""
    return 0 if data is None else (data & 0xFFFFFFFF) << 32 | ~data & 0xFFFFFFFF


def vote(sockets: Sockets, rank: int, size: int, ballot: Ballot, flags: int) -> int:
    """Returns, with everyone's flags, only if every rank has cast the same ballot.

    In each round a rank passes on all that it has heard, twice as far as in the round before. The term is
    part of the sockets' handshake.
    """
    heard = bytearray(_BALLOT.size)
    data = _spread(ballot.data) if ballot.kind is VoteKind.COMMIT else 0
    distance = 1
    while distance < size:
        source = (rank - distance) % size
        sockets.send((rank + distance) % size, _LANE, _BALLOT.pack(*ballot[:3], flags, data))
        while True:
            sockets.receive_into(source, _LANE, heard)
            kind, step, attempt, their_flags, their_data = _BALLOT.unpack(heard)
            if kind == VoteKind.ENTER and their_data and their_data >> 32 < (ballot.data or 0):
                return int(VoteFlags.DATA_DIFFERS)
            if kind != VoteKind.ENTER or ballot.kind is VoteKind.CLOSE:
                break
        if (kind, step, attempt) != ballot[:3]:
            raise DisagreementError(
                f"it {ballot}, while rank {source} {Ballot(VoteKind(kind), step, attempt)}. "
                "Every rank must run the same steps, and break at the same one."
            )
        flags |= their_flags
        data |= their_data
        distance *= 2
    return int(flags | VoteFlags.DATA_DIFFERS if data >> 32 & data else flags)
