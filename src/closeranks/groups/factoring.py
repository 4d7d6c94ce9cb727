"""Rank arithmetic: a list of ranks laid out along named axes. No torch, no I/O."""

import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

MAX_RANKS = 1 << 20


class Factoring:
    """``ranks`` laid out along ``sizes``, the first axis fastest. One size may be -1."""

    def __init__(self, sizes: Mapping[str, int], ranks: Sequence[int]) -> None:
        known = math.prod(size for size in sizes.values() if size != -1)
        missing = next((axis for axis, size in sizes.items() if size == -1), None)
        product = " * ".join(f"{axis}={size}" for axis, size in sizes.items() if size != -1)
        if missing is None and known != len(ranks):
            raise ValueError(f"{product} is {known} ranks, but there are {len(ranks)}")
        if len(ranks) % known:
            raise ValueError(
                f"cannot infer {missing}: {product} is {known}, which does not divide {len(ranks)} ranks"
            )
        self.sizes = {axis: len(ranks) // known if size == -1 else size for axis, size in sizes.items()}
        self.ranks = tuple(ranks)
        self._slowest_first = list(reversed(self.sizes))
        self._array = np.array(ranks, dtype=np.int64).reshape([self.sizes[a] for a in self._slowest_first])

    def arrange(self, dimensions: Sequence[Collection[str]]) -> NDArray[np.int64]:
        """The ranks as an array: one dimension for all axes not named, then one for each set of axes."""
        order = [[axis for axis in self._slowest_first if axis in axes] for axes in dimensions]
        named = [axis for axes in order for axis in axes]
        rest = [axis for axis in self._slowest_first if axis not in named]
        shape = [math.prod(self.sizes[axis] for axis in axes) for axes in order]
        moved = self._array.transpose([self._slowest_first.index(axis) for axis in rest + named])
        return moved.reshape([-1, *shape])

    def rank_lists(self, axes: Collection[str]) -> list[list[int]]:
        """The sets of ranks that differ only along ``axes``, sorted by first rank."""
        return sorted(self.arrange([axes]).tolist())

    def coordinates(self, rank: int) -> dict[str, int]:
        position = self.ranks.index(rank)
        coordinates = {}
        for axis, size in self.sizes.items():
            position, coordinates[axis] = divmod(position, size)
        return coordinates


def checked_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    if not sizes:
        raise ValueError("a grid needs at least one axis, as in Grid(tp=2, dp=-1)")
    checked = {axis: _whole(size, f"the size of {axis}") for axis, size in sizes.items()}
    for axis, size in checked.items():
        if size < 1 and size != -1:
            raise ValueError(f"{axis}={size}: a size is at least 1, or -1 for what remains")
    inferred = [axis for axis, size in checked.items() if size == -1]
    if len(inferred) > 1:
        raise ValueError(f"only one size can be inferred, but {' and '.join(inferred)} are -1")
    if (total := abs(math.prod(checked.values()))) > MAX_RANKS:
        raise ValueError(f"the sizes multiply to {total} ranks, and a grid holds at most {MAX_RANKS}")
    return checked


def checked_ranks(ranks: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(ranks, Iterable):
        raise TypeError(f"ranks={ranks!r}: give the ranks themselves, as in ranks=range(8)")
    checked = tuple(_whole(rank, "a rank") for rank in islice(ranks, MAX_RANKS + 1))
    if len(checked) > MAX_RANKS:
        raise ValueError(f"ranks is too long: a grid holds at most {MAX_RANKS}")
    if not checked:
        raise ValueError("ranks is empty: a grid needs at least one rank")
    if min(checked) < 0:
        raise ValueError(f"ranks holds {min(checked)}, and a rank is never negative")
    rank, times = Counter(checked).most_common(1)[0]
    if times > 1:
        raise ValueError(f"rank {rank} is listed {times} times in ranks={brief(checked)}")
    return checked


def brief(ranks: Sequence[int]) -> str:
    """Ranks for a message, with ascending runs shortened: ``[0-3, 8, 9]``."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return f"[{', '.join(parts[:16])}{', ...' if len(parts) > 16 else ''}]"


def _whole(value: int, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    return operator.index(value)
