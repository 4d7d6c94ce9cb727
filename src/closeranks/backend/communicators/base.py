"""What every kind of communicator does."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch
from torch.distributed import Store

from closeranks.backend.operations import Operation
from closeranks.backend.options import BackendOptions
from closeranks.backend.work import Work


@dataclass(frozen=True, kw_only=True)
class CommunicatorSpec:
    """All that is needed to build one group's communicator for one term."""

    store: Store
    """Private to this communicator. It may be frozen or gone once the term is over."""
    ranks: tuple[int, ...]
    """The members' global ranks, in the group's order."""
    rank: int
    """This process's index in `ranks`."""
    name: str
    device: torch.device
    timeout: timedelta
    options: BackendOptions
    recoverable: bool
    """Whether a fault is survived. If so, nothing may end the process or block it for good."""
    when_fenced: Callable[[Callable[[], None]], Callable[[], None]] = lambda _: lambda: None
    """As `Terms.when_fenced`. A constructor that would otherwise wait for ever for a lost member uses it."""

    @cached_property
    def size(self) -> int:
        return len(self.ranks)

    @cached_property
    def is_on_cpu(self) -> bool:
        """torch spells out a device's type anew each time, which every collective would pay for."""
        return self.device.type == "cpu"


class Communicator(ABC):
    """Moves one group's tensors for one term. Its constructor connects to the other members.

    The constructor may run on a helper thread, and is left behind if the term ends meanwhile.
    """

    library: str
    version: str = ""

    @abstractmethod
    def issue(self, operation: Operation, work: Work) -> None:
        """Start the operation without waiting for a peer, and later call `work.complete` or `work.report`.

        Raise only for bad arguments. The caller's CPU tensors may be written only inside
        `work.complete(deliver)`, which does nothing once the work has failed: the step may by then be
        running again in the same memory.
        """

    def unblock(self) -> None:  # noqa: B027
        """End the device's waits for the other members, and return at once. `abandon` follows.

        All of a process's communicators get this first, because to free one can wait for the whole device.
        """

    @abstractmethod
    def abandon(self) -> None:
        """Stop all operations and free everything, from any thread and without blocking.

        It is called when every surviving worker knows that the term is over, so what a half-finished
        operation still sends misleads nobody. The pending work has already been failed.
        """

    @abstractmethod
    def close(self) -> None:
        """Free everything. Nothing is pending."""
