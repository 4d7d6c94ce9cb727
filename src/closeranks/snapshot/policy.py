"""How often snapshots are taken, and what the ranks tell each other of them. No I/O and no clock."""

from collections import deque
from enum import IntFlag, auto
from statistics import fmean

SHARE = 0.009
"""Of the job's time."""
MOST_SHARE = 0.012
"""Where `SHARE` would leave over `FEW_SECONDS` between two. Votes and comparisons take the rest of 2%."""
FEW_SECONDS = 3.5
COMPARE_EVERY = 20
_COSTS_KEPT = 3
_DISTURBED = 1.5


class SnapshotFlags(IntFlag):
    """Each vote tells all ranks of these, if any rank says them."""

    NONE = 0
    TOO_SOON = auto()
    """For a snapshot at the next boundary."""
    COPYING = auto()
    FAILED = auto()
    """The snapshot under way is not whole yet, or never will be."""
    COMPARING = auto()
    """This rank has replicas to compare."""
    UNREPLICATED = auto()
    """Under `snapshot_every=0`: no peer could stand in for this rank, so checksums would prove nothing."""
    MIRRORING = auto()
    UNMIRRORED = auto()
    """This round's snapshot is still on its way to a mirror, or there is none; see `Mirror`."""
    POISONED = auto()
    """In a comparison: this rank's weights or optimizer state are not finite."""


class SnapshotPolicy:
    """`Snapshots` asks this. With `every` it obeys that, and otherwise it spends `SHARE` of the time."""

    def __init__(self, every: int | None) -> None:
        self.every = every
        self._costs: deque[float] = deque(maxlen=_COSTS_KEPT)
        self._due_at = 0.0

    def paid(self, seconds: float, began: float) -> None:
        """A snapshot that was begun at `began` has held the job up for so long.

        The mean of the last few sets the pace, without a first or a disturbed one.
        """
        self._costs.append(seconds)
        usual = [each for each in self._costs if each <= _DISTURBED * min(self._costs)]
        cost = fmean(usual) if len(self._costs) > 1 else 0.0
        self._due_at = began + max(cost / MOST_SHARE, min(cost / SHARE, FEW_SECONDS))

    def is_too_soon(self, now: float) -> bool:
        return now < self._due_at

    def is_due(self, step: int, agreed: SnapshotFlags) -> bool:
        """`agreed` is from the last vote, so the answer is the same on every rank."""
        if self.every is None:
            return not agreed & (SnapshotFlags.TOO_SOON | SnapshotFlags.COPYING)
        return step % self.every == 0 if self.every else not agreed & SnapshotFlags.UNREPLICATED
