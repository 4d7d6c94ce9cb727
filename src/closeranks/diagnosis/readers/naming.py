"""Works out each dump's rank. A dump does not hold it, so it comes from the file's name."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from closeranks.diagnosis.model import Trace
from closeranks.recorder.records import MAX_RANKS, Span

_SUFFIXES = re.compile(r"(\.(pkl|pickle|json|gz|bz2|xz|zst|zip|tar|tgz|txt|dump|bin))+(?=/|$)", re.IGNORECASE)
_NUMBER = re.compile(r"\d+", re.ASCII)
_AFTER_RANK = re.compile(r"(?<!local)(?<!local_)(?<!node)(?<!node_)rank[\W_]?(\d+)", re.IGNORECASE | re.ASCII)
_PLACES_TRIED = 8


def pattern_of(name: str) -> str:
    """A file's name without its numbers. The dumps of one job share it."""
    return _NUMBER.sub("#", PurePosixPath(_SUFFIXES.sub("", name)).name)


def _readings(name: str) -> list[int | None]:
    """The ways to read a rank from a name, likeliest first: after "rank", the last number, the one before."""
    name = _SUFFIXES.sub("", name)
    numbers = [*_AFTER_RANK.findall(name)[-1:]] or [None]
    numbers += reversed(_NUMBER.findall(name)[-_PLACES_TRIED:])
    numbers += [None] * (_PLACES_TRIED + 1 - len(numbers))
    return [int(n) if n and len(n) < 10 and int(n) < MAX_RANKS else None for n in numbers]


def _holds(spans: tuple[Span, ...], rank: int) -> bool:
    return any(
        rank == first or (step and (rank - first) % step == 0 and 0 <= (rank - first) // step < count)
        for first, count, step in spans
    )


def _fits(trace: Trace, rank: int | None, bound: int) -> bool:
    """A rank uses only groups that it is in."""
    if rank is None or rank >= (max(trace.world_size, rank + 1) if trace.world_size else bound):
        return False
    return all(_holds(lane.spans, rank) for lane in trace.lanes if lane.spans and lane.local_id is not None)


def _from_groups(trace: Trace) -> int | None:
    """In a grid, only one rank is in all of a dump's groups."""
    declared = [lane.spans for lane in trace.lanes if lane.spans]
    smallest = min(declared, key=lambda spans: sum(count for _, count, _ in spans), default=())
    candidates = (first + i * step for first, count, step in smallest for i in range(min(count, 64)))
    ranks = [rank for rank in candidates if all(_holds(spans, rank) for spans in declared)]
    return ranks[0] if len(ranks) == 1 and sum(count for _, count, _ in smallest) <= 64 else None


def assign_ranks(dumps: Sequence[Trace], broken: Sequence[str]) -> list[int]:
    """Set each dump's rank, or leave it None. Return the ranks of the `broken` files, read the same way.

    One reading serves all files: the one under which most of them have a rank of their own that fits.
    """
    readings = [_readings(trace.source) for trace in dumps]

    def score(ranks: Sequence[int | None], bound: int) -> int:
        return len({rank for trace, rank in zip(dumps, ranks, strict=True) if _fits(trace, rank, bound)})

    # Where a dump gives no size, a number far above the count of files is more likely a pid or a date.
    for bound in (max(64, 4 * len(dumps)), MAX_RANKS):
        best, best_score = 0, 0
        for way in range(_PLACES_TRIED + 1):
            if (points := score([row[way] for row in readings], bound)) > best_score:
                best, best_score = way, points
            if best_score == len(dumps):
                break
        if best_score:
            break
    ranks = [row[best] for row in readings]
    if best_score < len(dumps):
        pinned = [_from_groups(trace) for trace in dumps]
        if score(pinned, MAX_RANKS) > best_score:
            ranks, broken = pinned, ()
    for trace, rank in zip(dumps, ranks, strict=True):
        trace.rank = rank if _fits(trace, rank, MAX_RANKS) else None
    patterns = {pattern_of(trace.source) for trace in dumps}
    lost = (_readings(name)[best] for name in broken if pattern_of(name) in patterns)
    return [rank for rank in lost if rank is not None and rank < max(64, 4 * len(dumps))]
