"""Reads a recording of our own recorder."""

from functools import lru_cache

from closeranks.diagnosis.calls import Call, fingerprint
from closeranks.diagnosis.model import OPEN_OPS, RECENT_OPS, Lane, Op, State, Trace
from closeranks.diagnosis.readers.lanes import LaneBuilder
from closeranks.recorder import Group, Outcome, Record, Recording
from closeranks.recorder.records import Tensor

_STATES = {Outcome.PENDING: State.PENDING, Outcome.FINISHED: State.DONE, Outcome.FAILED: State.FAILED}


@lru_cache(maxsize=8192)
def _call(
    op: str,
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
    tensors: int,
    root: int | None,
    reduction: str | None,
) -> tuple[Call, int]:
    call = Call(
        op,
        tuple(shape for shape, _ in inputs),
        tuple(shape for shape, _ in outputs),
        tuple(sorted({dtype for _, dtype in (*inputs, *outputs)})),
        root,
        reduction,
        tensors - len(inputs) - len(outputs),
    )
    return call, fingerprint(call)


def _call_of(record: Record) -> tuple[Call, int]:
    tensors = record.input_count + record.output_count
    return _call(record.op, record.inputs, record.outputs, tensors, record.root, record.reduction)


@lru_cache(maxsize=64)
def _places(group: Group) -> dict[int, int]:
    return {rank: place for place, rank in enumerate(group.members)}


def read_recording(recording: Recording, term: int) -> Trace:
    """What a worker did in `term`."""
    records = [record for record in recording.records if record.term == term]
    oldest = recording.records[0] if recording.records else None
    whole = not recording.torn and (
        (oldest.index == 0 or oldest.term < term) if oldest else recording.end == 0
    )
    # A group that was declared again counts as it was last used, or else as it was last declared.
    groups = {group.name: group for group in recording.groups}
    groups.update({recording.groups[r.group].name: recording.groups[r.group] for r in records})
    lanes = {
        name: LaneBuilder(index, Lane(name, group.description, group.spans, sent={}, received={}))
        for index, (name, group) in enumerate(groups.items())
    }
    calls: dict[int, Call] = {}
    last: dict[tuple[str, bool], int] = {}
    for index, record in enumerate(records):
        name = recording.groups[record.group].name
        last[name, record.is_p2p] = index
        if record.is_p2p:
            _count_transfer(lanes[name].lane, record, _peer(record, groups[name]))
        else:
            call, print_ = _call_of(record)
            lanes[name].prints[record.seq] = print_
            calls[print_] = call
    unfinished = [index for index, record in enumerate(records) if record.outcome is not Outcome.FINISHED]
    kept = {*unfinished[:OPEN_OPS], *last.values(), *range(len(records))[-RECENT_OPS:]}
    libraries = {f"{group.comm_lib} {group.comm_lib_version}".strip() for group in groups.values()}
    identity = recording.identity
    return Trace(
        rank=identity.rank,
        host=identity.host,
        pid=identity.pid,
        world_size=identity.world_size,
        lanes=[builder.finish() for builder in lanes.values()],
        ops=[_op(recording, records[index], lanes) for index in sorted(kept)],
        calls=calls,
        whole=whole,
        first_ns=records[0].issued_ns if records else 0,
        taken_ns=recording.taken_ns,
        library=", ".join(sorted(libraries - {""})),
        ending=recording.ending,
        stacks=recording.stacks,
    )


def _peer(record: Record, group: Group) -> int | None:
    return None if record.peer is None else _places(group).get(record.peer)


def _count_transfer(lane: Lane, record: Record, peer: int | None) -> None:
    lane.has_p2p = True
    counts = lane.sent if record.op == "send" else lane.received
    if peer is None:
        lane.sent = lane.received = None
    elif counts is not None:
        counts[peer] = record.seq


def _op(recording: Recording, record: Record, lanes: dict[str, LaneBuilder]) -> Op:
    group = recording.groups[record.group]
    builder = lanes[group.name]
    return Op(
        lane=builder.index,
        seq=0 if record.is_p2p and builder.lane.sent is None else record.seq,
        call=_call_of(record)[0],
        state=_STATES[record.outcome],
        issued_ns=record.issued_ns,
        finished_ns=record.finished_ns,
        site=recording.sites[record.site] if record.site >= 0 else None,
        peer=_peer(record, group),
        step=record.step if record.step >= 0 else None,
    )
