"""Converts a recording to the dump format of PyTorch's flight recorder."""

from collections import Counter
from functools import cache
from typing import Any

from closeranks.recorder.records import Outcome, Record, Recording

TORCH_TYPE_NAMES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}


# torchfrtrace stops at a library or an operation that it does not know.
_OPERATIONS = (
    "all_reduce", "all_gather", "all_to_all", "reduce_scatter", "reduce", "broadcast", "gather", "scatter",
)  # fmt: skip


@cache
def _vocabulary() -> tuple[tuple[str, ...], str]:
    """The installed torchfrtrace's libraries, of which the first stands for any other, and its barrier."""
    from importlib.metadata import PackageNotFoundError, version  # Seldom needed, and start-up counts.

    from packaging.version import Version

    try:
        is_old = Version(version("torch")).release < (2, 13)
    except PackageNotFoundError:
        is_old = False
    if is_old:
        return ("nccl", "xccl"), "all_reduce_barrier"
    return ("gloo", "nccl", "xccl", "rccl"), "barrier"


def to_torch_dump(recording: Recording) -> dict[str, Any]:
    """The recording's last term as a dump of format 2.10, ready to pickle.

    The format has no place for steps, roots or reductions. The commit vote becomes a barrier, a list of
    tensors to gather or scatter becomes one stacked tensor, and a receive from any rank is left out.
    """
    groups, (libraries, barrier) = recording.groups, _vocabulary()
    places = [{rank: place for place, rank in enumerate(sorted(group.members))} for group in groups]
    collectives: Counter[str] = Counter()
    transfers: Counter[str] = Counter()
    entries: list[dict[str, Any]] = []
    status: dict[str, dict[str, int]] = {}
    for record in recording.records:
        group, place = groups[record.group], places[record.group]
        if record.term != recording.term or (record.is_p2p and record.peer not in place):
            continue
        if record.is_p2p:
            transfers[group.name] += 1
            arrow = "->" if record.op == "send" else "<-"
            name = f"{record.op} {place.get(recording.identity.rank or 0)}{arrow}{place[record.peer or 0]}"
        else:
            collectives[group.name] = record.seq
            name = next((op for op in _OPERATIONS if record.op.lstrip("_").startswith(op)), barrier)
        op_id = collectives[group.name] + transfers[group.name]
        library = group.comm_lib if group.comm_lib in libraries else libraries[0]
        entries.append(
            {
                "record_id": record.index,
                "pg_id": record.group,
                "process_group": (group.name, group.description),
                "collective_seq_id": collectives[group.name],
                "p2p_seq_id": transfers[group.name],
                "op_id": op_id,
                "profiling_name": f"{library}:{name}",
                "is_p2p": record.is_p2p,
                **_tensors(record, name),
                **_progress(record),
                "frames": _frames(recording, record),
            }
        )
        counters = status.setdefault(
            str(record.group), {"last_started_collective": -1, "last_completed_collective": -1}
        )
        counters["last_enqueued_collective"] = op_id
        if record.outcome is Outcome.FINISHED:
            counters["last_completed_collective"] = op_id
    return {
        "version": "2.10",
        "comm_lib_version": next((group.comm_lib_version for group in groups if group.comm_lib_version), ""),
        "pg_config": {
            group.name: {"name": group.name, "desc": group.description, "ranks": str(sorted(group.members))}
            for group in groups
        },
        "pg_status": status,
        "entries": entries,
    }


def _tensors(record: Record, name: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    inputs, outputs = (record.inputs, record.input_count), (record.outputs, record.output_count)
    if record.is_p2p or name in ("all_reduce", "reduce", "broadcast"):  # These work in place.
        inputs = outputs = max(inputs, outputs, key=lambda side: side[1])
    for side, (tensors, count) in (("input", inputs), ("output", outputs)):
        if count > 1 and tensors and name in ("all_gather", "reduce_scatter"):
            tensors = (((count, *tensors[0][0]), tensors[0][1]),)
        if name.endswith("barrier"):
            tensors = ()
        fields[f"{side}_sizes"] = [list(shape) for shape, _ in tensors]
        fields[f"{side}_dtypes"] = [TORCH_TYPE_NAMES.get(dtype, dtype.capitalize()) for _, dtype in tensors]
    return fields


def _progress(record: Record) -> dict[str, Any]:
    finished = record.outcome is Outcome.FINISHED
    duration = {} if record.device_ns is None else {"duration_ms": record.device_ns / 1e6}
    return {
        "state": "completed" if finished else "scheduled",
        "retired": finished,
        "time_created_ns": record.issued_ns,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": record.finished_ns if finished else None,
        "timeout_ms": 0,
        "thread_id": "0",
        "thread_name": "",
        **duration,
    }


def _frames(recording: Recording, record: Record) -> list[dict[str, Any]]:
    if record.site < 0:
        return []
    site = recording.sites[record.site]
    return [{"name": site.function, "filename": site.file, "line": site.line}]
