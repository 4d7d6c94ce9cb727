"""Arithmetic on sets of time intervals."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Times: TypeAlias = NDArray[np.float64]
Ids: TypeAlias = NDArray[np.integer[Any]]


def paired(major: Ids, minor: Times) -> NDArray[np.complex128]:
    """Keys that order by `major` and then by `minor`, which is how NumPy orders complex numbers."""
    keys = np.empty(len(major), np.complex128)
    keys.real, keys.imag = major, minor
    return keys


class Intervals(NamedTuple):
    """Sorted by group and start. Those of one group do not overlap."""

    group: Ids
    start: Times
    end: Times

    def before(self, times: Times) -> Times:
        """How much of the time before each of `times` is covered. For intervals of a single group."""
        if not len(self.start):
            return np.zeros(len(times))
        totals = np.concatenate([[0], np.cumsum(self.end - self.start)])
        last = np.maximum(np.searchsorted(self.start, times, "right") - 1, 0)
        covered: Times = totals[last] + np.clip(times, self.start[last], self.end[last]) - self.start[last]
        return covered

    def uncovered(self, others: "Intervals") -> Times:
        """How much of each of `others` lies outside these."""
        return np.maximum(others.end - others.start - self.before(others.end) + self.before(others.start), 0)


def merged(start: Times, end: Times, group: Ids | None = None) -> Intervals:
    """The union of the intervals of each group."""
    group = np.zeros(len(start), np.int8) if group is None else group
    order = np.lexsort((start, group))
    group, start = group[order], start[order]
    reach = np.maximum.accumulate(paired(group, end[order])).imag
    opens = np.ones(len(start), bool)
    opens[1:] = (group[1:] != group[:-1]) | (start[1:] > reach[:-1])
    return Intervals(group[opens], start[opens], reach[np.roll(opens, -1)])
