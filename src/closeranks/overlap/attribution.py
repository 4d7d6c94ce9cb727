"""Finds the CPU operation that launched each kernel and copy.

A correlation id leads from device activity to the runtime call that launched it. The operations that
enclose that call, on its thread, are its parents. The outermost collective among them owns the activity;
without one, the innermost operation does.
"""

from dataclasses import dataclass

import numpy as np

from closeranks.overlap.events import TraceError
from closeranks.overlap.intervals import Ids, Times, paired
from closeranks.overlap.operations import VAGUE, is_product, module_of
from closeranks.overlap.tables import NO_ID, Role, Table, Tables

UNKNOWN = "(no operation)"


@dataclass
class Attribution:
    """One entry for each row of `Tables.activity`."""

    owner: Ids  # the name of a collective or a compute operation
    call: Ids  # which call of a collective, or NO_ID for compute
    thread: Ids  # where it was launched, or NO_ID if the trace does not say
    time: Times
    from_graphs: int


def attribute(tables: Tables) -> Attribution:
    thread, time, from_graphs = _launch_points(tables)
    points = paired(thread, time)
    owner, in_product = _innermost(tables, points)
    calls = _outermost_calls(tables)
    call = np.full(len(points), NO_ID)
    if len(calls):
        last = np.searchsorted(paired(calls["thread"], calls["start"]), points, "right") - 1
        inside = (last >= 0) & (calls["thread"][last] == thread) & (time <= calls["end"][last]) & ~in_product
        call[inside], owner[inside] = last[inside], calls["name"][last[inside]]
    # The profiler copies a collective's record onto its kernel, which tells even if the launch is missing.
    hints = tables.activity["hint"]
    hinted = np.flatnonzero((call == NO_ID) & (hints != NO_ID))
    call[hinted], owner[hinted] = len(calls) + np.arange(len(hinted)), hints[hinted]
    return Attribution(owner, call, thread, time, from_graphs)


def _among(values: Ids, known: Ids) -> Table:
    """`np.isin` for sorted `known`, without sorting it again for each block."""
    if not len(known):
        return np.zeros(len(values), bool)
    found: Table = known[np.searchsorted(known, values).clip(max=len(known) - 1)] == values
    return found


def _nearest(ids: Ids, times: Times, wanted: Ids, when: Times) -> Ids:
    """For each wanted id, the last row with it before `when`, or else the first after; NO_ID if none."""
    if not len(ids):
        return np.full(len(wanted), NO_ID)
    order = np.lexsort((times, ids))
    after = np.searchsorted(paired(ids[order], times[order]), paired(wanted, when), "right")
    earlier, later = order[np.maximum(after - 1, 0)], order[np.minimum(after, len(ids) - 1)]
    return np.where(ids[earlier] == wanted, earlier, np.where(ids[later] == wanted, later, NO_ID))


def _launch_points(tables: Tables) -> tuple[Ids, Times, int]:
    activity = tables.activity
    wanted = np.unique(activity["correlation"])
    launches = np.concatenate(
        [rows[_among(rows["correlation"], wanted)] for rows in tables.launches.blocks()]
    )
    _refuse_merged(tables, launches)
    row = _nearest(launches["correlation"], launches["time"], activity["correlation"], activity["start"])
    thread, time = np.full(len(row), NO_ID, np.int32), np.zeros(len(row))
    found = launches[row[row != NO_ID]]
    thread[row != NO_ID], time[row != NO_ID] = found["thread"], found["time"]

    # Some profilers leave runtime calls out, or number their threads differently. The id of the
    # innermost operation is then the way to the parents.
    with_spans = np.unique(np.concatenate([np.unique(rows["thread"]) for rows in tables.spans.blocks()]))
    lost = np.flatnonzero(~_among(thread, with_spans) & (activity["external"] != NO_ID))
    if len(lost):
        wanted = np.unique(activity["external"][lost])
        spans = np.concatenate([rows[_among(rows["external"], wanted)] for rows in tables.spans.blocks()])
        row = _nearest(spans["external"], spans["start"], activity["external"][lost], activity["start"][lost])
        lost, spans = lost[row != NO_ID], spans[row[row != NO_ID]]
        thread[lost], time[lost] = spans["thread"], spans["start"]
    return thread, time, int(found["graph"].sum())


def _refuse_merged(tables: Tables, launches: Table) -> None:
    processes: dict[object, int] = {}
    process_of = np.array([processes.setdefault(pid, len(processes)) for pid, _ in tables.threads], int)
    order = np.argsort(launches["correlation"])
    ids, process = launches["correlation"][order], process_of[launches["thread"][order]]
    if np.any((ids[1:] == ids[:-1]) & (process[1:] != process[:-1])):
        raise TraceError("this trace merges processes whose correlation ids collide. Give one rank's trace.")


def _innermost(tables: Tables, points: Table) -> tuple[Ids, Table]:
    """The innermost operation around each point, and whether a matrix product is among its parents."""
    order = np.argsort(points)
    points = points[order]
    owner = np.full(len(points), tables.name_id(UNKNOWN), np.int32)
    shortest = np.full(len(points), np.inf)
    in_product = np.zeros(len(points), bool)
    products = np.array([is_product(name) for name in tables.names])
    for spans in tables.spans.blocks():
        first = np.searchsorted(points, paired(spans["thread"], spans["start"]), "left")
        counts = np.searchsorted(points, paired(spans["thread"], spans["end"]), "right") - first
        # A label counts only where there is no operation at all.
        lengths = spans["end"] - spans["start"] + 1e12 * (spans["role"] == Role.LABEL)
        pieces = np.flatnonzero(np.diff(np.cumsum(counts) >> 18)) + 1  # bounds the pairs held at once
        for rows in np.split(np.arange(len(spans)), pieces):
            span = np.repeat(rows, counts[rows])
            within = np.arange(len(span)) - np.repeat(np.cumsum(counts[rows]) - counts[rows], counts[rows])
            point = order[first[span] + within]
            np.minimum.at(shortest, point, lengths[span])
            best = lengths[span] == shortest[point]
            owner[point[best]] = spans["name"][span[best]]
            in_product[point[products[spans["name"][span]]]] = True
    return owner, in_product


def _outermost_calls(tables: Tables) -> Table:
    """Collective calls that do not overlap, by thread and start.

    One that starts inside another belongs to it, even if it lasts until its work is done, as a backend's
    record may: what the thread launches meanwhile is not the collective's.
    """
    calls = tables.calls[np.lexsort((-tables.calls["end"], tables.calls["start"], tables.calls["thread"]))]
    vague = {tables.names.get(name) for name in VAGUE}
    keep = np.zeros(len(calls), bool)
    names = calls["name"]
    outer, reach = 0, (NO_ID, 0.0)
    for row, (thread, start, end) in enumerate(
        zip(calls["thread"], calls["start"], calls["end"], strict=True)
    ):
        if (thread, start) >= reach:
            outer, reach, keep[row] = row, (thread, end), True
        elif names[outer] in vague:
            names[outer] = names[row]
    outermost: Table = calls[keep]
    return outermost


def describe(tables: Tables, thread: Ids, time: Times) -> list[tuple[list[str], str | None]]:
    """The chain of parents, outermost first, and the module of each of a few launch points.

    The backward pass runs outside any module. Its sequence number leads to the forward operation.
    """
    names = list(tables.names)
    chains = _parents(tables, thread, time)
    sequences = np.array([[NO_ID, *c["sequence"][c["role"] == Role.BACKWARD]][-1] for c in chains], int)
    wanted = np.unique(sequences[sequences != NO_ID])
    forward = np.concatenate(
        [s[_among(s["sequence"], wanted) & (s["role"] == Role.OPERATION)] for s in tables.spans.blocks()]
    )
    row = _nearest(forward["sequence"], forward["start"], sequences, time)
    found = forward[row[row != NO_ID]]
    origins = dict(
        zip(
            np.flatnonzero(row != NO_ID).tolist(),
            _parents(tables, found["thread"], found["start"]),
            strict=True,
        )
    )
    described = []
    for index, chain in enumerate(chains):
        parents, origin = ([names[n] for n in spans["name"]] for spans in (chain, origins.get(index, chain)))
        described.append((parents, module_of(parents) or module_of(origin)))
    return described


def _parents(tables: Tables, thread: Ids, time: Times) -> list[Table]:
    points = np.sort(paired(thread, time))
    spans = np.concatenate(
        [
            rows[
                np.searchsorted(points, paired(rows["thread"], rows["start"]), "left")
                < np.searchsorted(points, paired(rows["thread"], rows["end"]), "right")
            ]
            for rows in tables.spans.blocks()
        ]
    )
    spans = spans[np.lexsort((-spans["end"], spans["start"]))]
    return [
        spans[(spans["thread"] == where) & (spans["start"] <= when) & (when <= spans["end"])]
        for where, when in zip(thread, time, strict=True)
    ]
