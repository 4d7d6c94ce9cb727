"""What a worker and its agent tell each other, besides the messages of `membership`."""

import time
from enum import StrEnum, auto

from msgspec import Struct, field

from closeranks.membership import messages as membership
from closeranks.membership.messages import Message


class Hello(Message, frozen=True):
    key: str


class Welcome(Message, frozen=True):
    """Comes with two descriptors: the worker's ring, and a file for its stacks."""

    dump_folder: str
    """Where torch's own recorder is to be dumped."""


class Site(Message, frozen=True):
    """Where the job is. It comes before a seat, and before a term in which any of it has changed."""

    environment: dict[str, str]
    """torchrun's variables for the seat, with the store's address."""
    address: str
    """The one that this host's workers listen on."""
    token: str


class Borrow(Message, frozen=True):
    """Ask for the seat's memory of this name, which outlives the worker. It is empty at first."""

    name: str
    exclusive: bool = False
    """Wait until the seat's last holder is quite gone, since its device may still be writing."""


class Lent(Message, frozen=True):
    """Comes with the memory's descriptor."""

    name: str


class Raised(Message, frozen=True):
    """The script ended with an exception."""

    summary: str
    place: str
    """Empty if the same again would prove nothing."""
    traceback: str


class Exiting(Message, frozen=True):
    """The script has asked to exit with a failure. Its sockets will close well before the process ends."""


class Leaving(Message, frozen=True):
    """The worker gives up its seat between two steps, and waits to be ended."""

    reason: str


class Condemn(Message, frozen=True):
    """The worker's device must not be used again, or on CPUs, its host is suspect. It waits to be ended."""

    reason: str
    """Such as "it got a matrix product wrong"."""


class UsesDevice(Message, frozen=True):
    """NVML's name for the device that the worker was given."""

    uuid: str


class Vacate(Message, frozen=True):
    """Give up the seat at the next chance between two steps."""

    reason: str
    code: str = ""
    """For a reload, in which every rank gives its seat up."""


class Paused(Message, frozen=True):
    """The worker does long work on purpose, or with None, has finished it."""

    reason: str | None
    at_ns: int = field(default_factory=time.time_ns)
    """On the recorder's clock, which places the pause in a step."""


class StepTime(Struct, array_like=True, gc=False):
    """One step of one rank, on its host's monotonic clock. Step -1 is what follows a loop's last."""

    term: int
    step: int
    attempt: int
    began: float
    ended: float
    spent: list[float]
    """Seconds, by `timing.Activity`."""


class StepTimes(Message, frozen=True):
    steps: list[StepTime]
    snapshot_step: int | None = None
    """The step that a fault would go back to."""


class Traits(Message, frozen=True):
    """What an orchestrator may ask of this worker without losing state. Sent before the loop opens."""

    saves_checkpoints: bool = False
    irreplaceable: str = ""
    """Why no other process could take the seat, if none could."""
    unreloadable: str = ""
    """Why the ranks could not all start again from memory, if they could not."""
    group_timeout: float | None = None
    """Seconds after which a collective of the default group fails. It comes alone, with the seat."""


class SavesTo(Message, frozen=True):
    """The job holds this checkpoint folder. The agent saves the snapshots there if the job ends early."""

    folder: bytes
    keep: int
    earlier_loops: tuple[int, ...] = ()


class LastSave(Message, frozen=True):
    """The loop has ended after so many steps, and has tried to save them."""

    step: int
    is_saved: bool


class Notice(Message, frozen=True):
    """Something that the user is to be told, once for all ranks."""

    text: str


class FindingKind(StrEnum):
    REPLICAS_DIFFERED = auto()
    WRONG_ARITHMETIC = auto()
    NOT_REPEATABLE = auto()
    NONFINITE_PASSED = auto()
    NONFINITE_SKIPPED = auto()
    NONFINITE_STOPPED = auto()
    FLIP_PLANTED = auto()


class Finding(Message, frozen=True):
    """What a check of the job's numbers has found. One rank sends it, for the run folder and the user."""

    finding: FindingKind
    step: int
    ranks: tuple[int, ...]
    """Those that it names."""
    text: str


class Rehearsed(Message, frozen=True):
    """A spare has played `rank` for one step, or says why it could not."""

    rank: int | None = None
    seconds: float = 0.0
    problem: str = ""


class WriteStacks(Message, frozen=True):
    """Write every thread's Python stack to the file that came with the welcome."""


class Dump(Message, frozen=True):
    """Write torch's own recorder to the dump folder."""


class Dumped(Message, frozen=True):
    pass


class Refused(Message, frozen=True):
    reason: str


Upward = (
    membership.FromWorker
    | Hello
    | Borrow
    | Raised
    | Exiting
    | Leaving
    | Condemn
    | UsesDevice
    | Paused
    | Rehearsed
    | StepTimes
    | Traits
    | SavesTo
    | LastSave
    | Notice
    | Finding
    | Dumped
)
Downward = membership.ToWorker | Welcome | Site | Lent | Vacate | WriteStacks | Dump | Refused
