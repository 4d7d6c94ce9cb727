"""What a ring says, as plain data that msgspec can send between hosts."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct

FORMAT = 1
MAX_RANKS = 1 << 20
COMMIT = "commit"
"""The name of the operation that records a commit vote."""

Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Span = tuple[Rank, Annotated[int, Meta(ge=1, le=MAX_RANKS)], int]
"""Ranks at even distances: the first, how many, and the distance."""
Tensor = tuple[tuple[int, ...], str]
"""A shape and a type, such as `((8, 1024), "bfloat16")`."""


class Outcome(IntEnum):
    PENDING = 0
    FINISHED = 1
    FAILED = 2


class Identity(Struct, frozen=True, tag="identity"):
    """Who wrote a ring. A spare has no rank yet."""

    rank: Rank | None = None
    world_size: Annotated[int, Meta(ge=0, le=MAX_RANKS)] = 0
    host: str = ""
    pid: int = 0


class Group(Struct, frozen=True, tag="group"):
    """A group as it was declared. `name` is the same on every member, and unique among a rank's groups."""

    name: str
    description: str
    spans: tuple[Span, ...]
    comm_lib: str = ""
    comm_lib_version: str = ""

    def __post_init__(self) -> None:
        if sum(count for _, count, _ in self.spans) > MAX_RANKS:
            raise ValueError(f"group {self.name!r} has more than {MAX_RANKS} members")
        if not all(0 <= first + (count - 1) * step < MAX_RANKS for first, count, step in self.spans):
            raise ValueError(f"group {self.name!r} has a member outside 0 to {MAX_RANKS - 1}")

    @property
    def members(self) -> tuple[int, ...]:
        """Global ranks, in the group's order."""
        return tuple(first + i * step for first, count, step in self.spans for i in range(count))


def spans_of(ranks: Iterable[int]) -> tuple[Span, ...]:
    """Shorten a list of ranks. The groups of a grid take one span each, whatever their size."""
    spans: list[Span] = []
    for rank in ranks:
        if spans:
            first, count, step = spans[-1]
            if count == 1 or rank == first + count * step:
                spans[-1] = (first, count + 1, rank - first if count == 1 else step)
                continue
        spans.append((rank, 1, 1))
    return tuple(spans)


class Site(Struct, frozen=True, tag="site"):
    """A line of the user's code."""

    file: str
    line: int
    function: str


class Record(Struct, array_like=True, gc=False):
    """One operation. Times are nanoseconds on the wall clock of the writer's host."""

    index: int
    """Counts this process's operations from 0."""
    term: int
    step: int
    """-1 before the first step."""
    attempt: int
    group: int
    """An index into `Recording.groups`."""
    seq: int
    """From 1 in each term. Collectives are counted by group; sends and receives by group and peer."""
    op: str
    inputs: tuple[Tensor, ...]
    """The first few only, when `input_count` is larger."""
    outputs: tuple[Tensor, ...]
    input_count: int
    output_count: int
    root: int | None
    peer: int | None
    """None for a collective, and for a receive from any rank."""
    reduction: str | None
    site: int
    """An index into `Recording.sites`, or -1."""
    issued_ns: int
    asynchronous: bool = False
    """The caller did not wait for it at once."""
    outcome: Outcome = Outcome.PENDING
    finished_ns: int | None = None
    device_ns: int | None = None
    """From when the device came to the operation until it had finished it, where that was measured."""

    @property
    def is_p2p(self) -> bool:
        return self.op in ("send", "recv")


class Ending(Struct, frozen=True):
    """How a worker ended, as its agent saw it."""

    returncode: int | None = None
    """As in `subprocess`: negative for a signal. None if the process was not seen to exit."""
    cause: str = ""
    """A fault's cause, such as "exception", "frozen", "hang" or "host_lost", where the agent knows one."""
    detail: str = ""


class Recording(Struct, kw_only=True):
    """A ring, or its tail, at one moment."""

    format: int = FORMAT
    identity: Identity
    term: int = 0
    step: int = -1
    attempt: int = 0
    groups: list[Group] = []
    sites: list[Site] = []
    records: list[Record] = []
    """Oldest first."""
    end: int = 0
    """How many operations the process had begun: the cursor that reads only newer ones."""
    settled: int = 0
    """The cursor that also reads again, from the first one, the operations still pending in this term."""
    torn: int = 0
    """Records left out because they were half written or damaged."""
    taken_ns: int = 0
    ending: Ending | None = None
    stacks: str = ""
    """The worker's Python stacks, as `faulthandler` or `traceback` prints them."""
