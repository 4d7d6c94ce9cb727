"""When snapshots are taken.

A job whose state has no replica, or whose loop has one of the `Habits`, takes one on every step. Any other
needs none, and takes one now and then only while its state is so small that this costs next to nothing: it
covers the first time that a loop shows a habit, and the loss of every worker at once.
"""

import time

from closeranks.state.protected import ProtectedState, Small
from closeranks.state.snapshots import Snapshots
from closeranks.training.habits import LASTING
from closeranks.training.votes import Wish

PRECAUTION_BYTES = 32 << 20
_PRECAUTION_SHARE = 0.002
"""Of the job's time."""


class Keeper:
    def __init__(self, state: ProtectedState, snapshots: Snapshots) -> None:
        self.snapshots = snapshots
        self._state = state
        self._precaution_due = 0.0

    def wishes(self) -> Wish:
        """What to ask of all ranks in a vote."""
        return Wish.SNAPSHOT if time.monotonic() >= self._precaution_due else Wish.NONE

    def step_begins(self, step: int, small: Small, agreed: Wish) -> None:
        """`agreed` is what the vote before this step asked for, which is the same on every rank."""
        if not agreed or step in self.snapshots.steps():
            return
        started = time.monotonic()
        outline, tensors = self._state.bulk()
        is_needed = bool(agreed & LASTING)
        if not is_needed and sum(tensor.nbytes for tensor in tensors) > PRECAUTION_BYTES:
            self.snapshots.free()  # An old one would take the job further back than the risk is worth.
            self._precaution_due = float("inf")
            return
        self.snapshots.take(step, small, outline, tensors)
        now = time.monotonic()
        self._precaution_due = now + (now - started) / _PRECAUTION_SHARE
