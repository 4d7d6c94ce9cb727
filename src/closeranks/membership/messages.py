"""What workers, hosts and the coordinator tell each other."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Cause(StrEnum):
    SIGNAL = "signal"
    EXIT = "exit"
    EXCEPTION = "exception"
    FROZEN = "frozen"
    HANG = "hang"
    EVICTED = "evicted"
    HOST_LOST = "host_lost"
    STALLED = "stalled"
    """No rank is at fault: an operation failed or never finished."""


class Holding(StrEnum):
    """How good a rank's large state is, for the start of the step that it has reached."""

    WHOLE = "whole"
    LIKELY = "likely"
    """Whole, unless a pause that was cut short, and had never run to its end, would have changed it."""
    NOTHING = "nothing"


class Source(StrEnum):
    PEER = "peer"
    SNAPSHOT = "snapshot"
    CHECKPOINT = "checkpoint"


Repeats = tuple[tuple[int, int], ...]
"""Ranges of steps, first and last, that were begun and then given up. They give a step's attempt."""


class Standing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one rank has after a fault."""

    reached: int = -1
    """Every step before this one is known here to have committed. A newcomer knows of none."""
    voting: bool = False
    """It voted for step `reached`, and waits to learn the result."""
    holding: Holding = Holding.NOTHING
    records: dict[int, bool] = {}
    """The steps for which the seat has a record, and whether each is final: made when that step began,
    rather than at the vote before it."""
    snapshots: tuple[int, ...] = ()
    checkpoint: int | None = None
    replicated: bool = True
    """Every rank has the same large state, as far as this one knows."""
    changes_late: bool = False
    """It has seen a seat's own state change after a commit, so only a final record can be trusted."""
    untried: bool = False
    """No step had run to its end before this one, so nothing is known yet about `changes_late`."""
    begun: tuple[int, int] | None = None
    """The last step and attempt that the seat began."""
    repeats: Repeats = ()
    repeats_term: int = -1
    closing: bool = False
    """It left the loop at `reached`."""


# From a worker to its host. The ones with a term, and Closed and Fatal, go on to the coordinator.


class Enlist(Message, frozen=True):
    """The script has reached `cr.init`."""

    devices: int


class Ready(Message, frozen=True):
    """A spare is warm."""


class Fenced(Message, frozen=True):
    term: int


class Report(Message, frozen=True):
    term: int
    standing: Standing


class Running(Message, frozen=True):
    """The loop runs in this term. `phases` says in seconds where a recovery's time went."""

    term: int
    phases: dict[str, float] = {}


def slowest_phases(all_phases: Iterable[dict[str, float]]) -> dict[str, float]:
    """A newcomer's, since the survivors spend most of a recovery waiting for it. Else the longest."""
    return max(all_phases, key=lambda phases: ("set-up" in phases, sum(phases.values())))


class Trouble(Message, frozen=True):
    """An operation failed. Usually a peer has died, and its host is about to say so."""

    term: int
    reason: str


class Closed(Message, frozen=True):
    """The loop is over, and with it the time in which a loss is survived."""


class Fatal(Message, frozen=True):
    """The job cannot go on, and a replacement would not help."""

    reason: str


# From a host to the coordinator.


class Join(Message, frozen=True):
    node: int


class Fault(Message, frozen=True, kw_only=True):
    cause: Cause
    rank: int | None = None
    host: str = ""
    pid: int = 0
    step: int = -1
    attempt: int = 0
    detail: str = ""
    """What happened, as the rest of a sentence about the rank."""
    signature: str = ""
    """Equal for two failures that are the same failure. Empty if repeating it proves nothing."""
    traceback: str = ""
    enlisted: bool = False
    """The script is one that calls `cr.init`."""


class Reports(Message, frozen=True):
    term: int
    standings: dict[int, Standing]


class Done(Message, frozen=True):
    """All of the host's workers have exited with status 0."""


# From the coordinator to hosts. Fence, Release, Verdict and Plan go on to the workers.


class Begin(Message, frozen=True):
    """Start a worker for every seat of `node`, in place of any earlier ones."""

    term: int
    node: int
    restarts: int = 0
    fault: Fault | None = None


class Fence(Message, frozen=True):
    term: int
    fault: Fault


class Release(Message, frozen=True):
    term: int


class Verdict(Message, frozen=True):
    """A rank that waits in the commit of a step before `reached` commits it. Any other repeats its step."""

    term: int
    reached: int


class Plan(Message, frozen=True, kw_only=True):
    term: int
    step: int
    source: Source
    donors: dict[int, int] = {}
    """For each rank that needs the large state from a peer, that peer."""
    repeats: Repeats = ()
    repeated: int = 0
    """How many steps had been begun, and will be again."""
    closing: bool = False
    caveat: str = ""


class Recovered(Message, frozen=True):
    plan: Plan
    faults: tuple[Fault, ...]
    phases: dict[str, float] = {}


class End(Message, frozen=True):
    exit_code: int
    reason: str = ""
    fault: Fault | None = None
    patient: bool = False
    """The workers may be saving their results, and get some time to exit by themselves."""


# From a host to a worker.


class Standby(Message, frozen=True):
    """Wait as a spare, and warm `device` if it is already known."""

    device: int | None


class Seat(Message, frozen=True, kw_only=True):
    term: int
    rank: int
    device: int | None
    replacement: bool


FromWorker = Enlist | Ready | Fenced | Report | Running | Trouble | Closed | Fatal
ToWorker = Standby | Seat | Fence | Release | Verdict | Plan
FromHost = Join | Fault | Fenced | Reports | Running | Closed | Fatal | Done
ToHost = Begin | Fence | Release | Verdict | Plan | Recovered | End
