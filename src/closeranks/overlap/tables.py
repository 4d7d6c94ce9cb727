"""Sorts a trace's events into compact tables.

Device activity and collective calls stay in memory. CPU operations and runtime calls, which are most of
a trace, go to a temporary file and are read back in blocks.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from closeranks.overlap.events import Arguments, Event
from closeranks.overlap.operations import COMMS_RECORD, collective_of, kind_of

Table: TypeAlias = NDArray[Any]
NO_ID = -1
BLOCK_ROWS = 1 << 16


class Activity(IntEnum):
    KERNEL = 0
    COPY = 1
    MEMSET = 2


class Role(IntEnum):
    OPERATION = 0
    BACKWARD = 1
    LABEL = 2


_TIMES = [("start", "f8"), ("end", "f8")]
_THREAD = ("thread", "i4")
ACTIVITY = np.dtype(
    [*_TIMES, ("device", "i4"), ("kind", "i1"), ("correlation", "i8"), ("external", "i8"), ("hint", "i4")]
)
SPAN = np.dtype([*_TIMES, _THREAD, ("name", "i4"), ("role", "i1"), ("external", "i8"), ("sequence", "i8")])
CALL = np.dtype([*_TIMES, _THREAD, ("name", "i4")])
LAUNCH = np.dtype([("time", "f8"), _THREAD, ("correlation", "i8"), ("graph", "?")])

_ACTIVITIES = {
    **dict.fromkeys(("kernel", "Kernel"), Activity.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), Activity.COPY),
    **dict.fromkeys(("gpu_memset", "Memset"), Activity.MEMSET),
}
_ROLES = {
    **dict.fromkeys(("cpu_op", "Operator"), Role.OPERATION),
    **dict.fromkeys(("user_annotation", "python_function"), Role.LABEL),
}
_RUNTIMES = ("_runtime", "_driver", "Runtime")
_NO_ARGUMENTS = Arguments()


class Spill:
    """An append-only table that moves to disk once it is large."""

    def __init__(self, dtype: np.dtype[Any]):
        self._dtype = dtype
        self._file = tempfile.SpooledTemporaryFile(BLOCK_ROWS * dtype.itemsize)  # noqa: SIM115
        self.rows = 0

    def extend(self, rows: list[tuple[Any, ...]]) -> None:
        self._file.write(np.array(rows, self._dtype).tobytes())
        self.rows += len(rows)

    def blocks(self) -> Iterator[Table]:
        """At least one block, so that the result can always be concatenated."""
        self._file.seek(0)
        for _ in range(0, self.rows or 1, BLOCK_ROWS):
            yield np.frombuffer(self._file.read(self._dtype.itemsize * BLOCK_ROWS), self._dtype)

    def close(self) -> None:
        self._file.close()


class Tables:
    """Names, threads and devices are numbered in the order in which they first appear."""

    def __init__(self) -> None:
        self.activity = np.empty(0, ACTIVITY)
        self.calls = np.empty(0, CALL)
        self.spans, self.launches = Spill(SPAN), Spill(LAUNCH)
        self.names: dict[str, int] = {}
        self.threads: dict[tuple[object, object], int] = {}
        self.devices: dict[object, int] = {}
        self.untimed = 0
        self._collectives: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.spans.close()
        self.launches.close()

    def name_id(self, name: str) -> int:
        return self.names.setdefault(name, len(self.names))

    def fill(self, blocks: Iterable[list[Event]]) -> None:
        added = [self._add(events) for events in blocks]
        self.activity = np.concatenate([self.activity, *(activity for activity, _ in added)])
        self.calls = np.concatenate([self.calls, *(calls for _, calls in added)])

    def _add(self, events: list[Event]) -> tuple[Table, Table]:
        activity: list[tuple[Any, ...]] = []
        calls: list[tuple[Any, ...]] = []
        spans: list[tuple[Any, ...]] = []
        launches: list[tuple[Any, ...]] = []
        threads = self.threads
        for event in events:
            category, name, start = event.cat, event.name or "", event.ts
            if event.ph != "X" or category is None:
                continue
            if start is None or event.dur is None or not start <= (end := start + event.dur) < math.inf:
                self.untimed += category in _ACTIVITIES
                continue
            args = event.args or _NO_ARGUMENTS
            if category.endswith(_RUNTIMES):
                if args.correlation is not None:
                    thread = threads.setdefault((event.pid, event.tid), len(threads))
                    # The middle, since a clock of whole microseconds can put the start on a sibling's end.
                    launches.append(((start + end) / 2, thread, args.correlation, "GraphLaunch" in name))
            elif (role := _ROLES.get(category)) is not None:
                if category == "python_function" and not name.startswith("nn.Module: "):
                    continue
                thread = threads.setdefault((event.pid, event.tid), len(threads))
                if args.forward_thread:
                    role = Role.BACKWARD
                sequence = NO_ID if args.sequence is None else args.sequence
                spans.append((start, end, thread, self.name_id(name), role, args.external or NO_ID, sequence))
                if (collective := self._collective(name, args)) != NO_ID:
                    calls.append((start, end, thread, collective))
            elif (kind := _ACTIVITIES.get(category)) is not None:
                if start == 0 == end:  # what CUPTI writes for a record that it lost
                    self.untimed += 1
                    continue
                device = self.devices.setdefault(
                    event.pid if args.device is None else args.device, len(self.devices)
                )
                correlation = NO_ID if args.correlation is None else args.correlation
                hint = self._collective(COMMS_RECORD, args)
                activity.append((start, end, device, kind, correlation, args.external or NO_ID, hint))
        self.spans.extend(spans)
        self.launches.extend(launches)
        return np.array(activity, ACTIVITY), np.array(calls, CALL)

    def _collective(self, name: str, args: Arguments) -> int:
        if name == COMMS_RECORD:
            kind = kind_of(args.collective) if args.collective else None
            return self.name_id(kind) if kind else NO_ID
        if name not in self._collectives:
            kind = collective_of(name)
            self._collectives[name] = self.name_id(kind) if kind else NO_ID
        return self._collectives[name]
