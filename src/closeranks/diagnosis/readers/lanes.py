"""Collects one rank's history in one group."""

from array import array
from dataclasses import dataclass, field
from itertools import repeat

from closeranks.diagnosis.model import Lane

_LONGEST_HISTORY = 1 << 20


@dataclass(slots=True)
class LaneBuilder:
    index: int
    lane: Lane
    prints: dict[int, int] = field(default_factory=dict)
    """Fingerprints by sequence number."""

    def finish(self) -> Lane:
        if self.prints:
            issued = self.lane.issued = max(self.prints)
            first = max(min(self.prints), issued + 1 - min(2 * len(self.prints), _LONGEST_HISTORY))
            self.lane.prints = array("I", map(self.prints.get, range(first, issued + 1), repeat(0))).tobytes()
        return self.lane
