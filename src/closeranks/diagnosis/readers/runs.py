"""Keeps one dump for each rank, all from one run."""

from collections import defaultdict
from statistics import median_low

from closeranks.diagnosis.errors import InputError
from closeranks.diagnosis.model import Trace
from closeranks.diagnosis.ranges import name_ranks


def _last_ns(trace: Trace) -> int:
    return trace.ops[-1].issued_ns if trace.ops else 0


def _essence(trace: Trace) -> object:
    """What the pickle and the JSON of one dump have in common."""
    return [(trace.lanes[op.lane].name, op.seq, op.call, op.state, op.issued_ns) for op in trace.ops]


def one_per_rank(dumps: list[Trace], warnings: list[str]) -> dict[int, Trace]:
    """Copies of a dump count once. Two different dumps for one rank are an error."""
    by_rank: defaultdict[int, list[Trace]] = defaultdict(list)
    for trace in sorted(dumps, key=lambda trace: trace.source):
        if trace.rank is None:
            warnings.append(
                f"{trace.source} was not used: its name holds no rank that fits its groups. "
                "Name each dump like rank_3."
            )
        else:
            by_rank[trace.rank].append(trace)
    repeated = {rank: traces for rank, traces in sorted(by_rank.items()) if len(traces) > 1}
    clashes = {
        rank: (traces[0], other)
        for rank, traces in repeated.items()
        for other in traces[1:]
        if _essence(other) != _essence(traces[0])
    }
    if clashes:
        rank, (one, other) = next(iter(clashes.items()))
        more = f" The same goes for {name_ranks(list(clashes)[1:])}." if len(clashes) > 1 else ""
        raise InputError(
            f"There are two different files for rank {rank}: {one.source} and {other.source}.{more} "
            "They may come from two runs, or from two moments or backends of one. "
            "Pass the files of one run, with one file for each global rank."
        )
    if repeated:
        rank, (one, other, *_) = next(iter(repeated.items()))
        warnings.append(
            f"There are two files for {name_ranks(repeated)}, such as {one.source} and {other.source}. "
            "They are duplicates, so one of each was used."
        )
    return {
        rank: max(traces, key=lambda trace: any(op.site for op in trace.ops))
        for rank, traces in sorted(by_rank.items())
    }


def _progress(trace: Trace) -> dict[object, int]:
    return {(lane.name, lane.spans): lane.issued for lane in trace.lanes if lane.issued is not None}


def _world(trace: Trace) -> int:
    """The size of the default group, if the dump gives it."""
    for lane in trace.lanes:
        if lane.description == "default_pg" and lane.spans:
            return sum(count for _, count, _ in lane.spans)
    return 0 if any(lane.spans for lane in trace.lanes) else trace.world_size


def _is_leftover(
    trace: Trace, began_ns: int, furthest: dict[object, int], finished: dict[object, int]
) -> bool:
    """Whether a dump ends before the others begin, in a way that a wrong clock does not explain.

    Either it finished a collective that they never issued, or they finished one that it never issued.
    """
    if not trace.ops or not 0 < _last_ns(trace) < began_ns:
        return False
    for op in trace.ops:
        lane = trace.lanes[op.lane]
        beyond = op.seq > furthest.get((lane.name, lane.spans), op.seq)
        if beyond and op.call.synchronizes and not op.is_open:
            return True
    return any(finished.get(group, 0) > issued + 1 for group, issued in _progress(trace).items())


def newest_run(traces: dict[int, Trace], warnings: list[str]) -> dict[int, Trace]:
    """torch never clears its dump folder, so a rank that left no dump may still have an old one there."""
    timed = sorted((trace for trace in traces.values() if trace.ops), key=_last_ns)
    if not timed:
        return traces
    newest = timed[-1]
    current = [trace for trace in timed if trace is newest or _last_ns(trace) >= newest.first_ns]
    furthest: dict[object, int] = {}
    finished: dict[object, int] = {}
    for trace in current:
        for group, issued in _progress(trace).items():
            furthest[group] = max(furthest.get(group, 0), issued)
        for op in trace.ops:
            if op.call.synchronizes and not op.is_open:
                group = (trace.lanes[op.lane].name, trace.lanes[op.lane].spans)
                finished[group] = max(finished.get(group, 0), op.seq)
    began_ns = median_low(trace.first_ns for trace in current)
    size = _world(newest)
    old = [
        rank
        for rank, trace in traces.items()
        if (size and _world(trace) not in (0, size))
        or _is_leftover(trace, began_ns, furthest, finished if newest.whole else {})
    ]
    if old:
        warnings.append(
            f"The files come from two runs. Those of {name_ranks(old)}, such as {traces[old[0]].source}, "
            "are from an earlier run than the rest, and were not used."
        )
    return {rank: traces[rank] for rank in sorted(traces.keys() - set(old))}
