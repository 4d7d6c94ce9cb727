"""Reads what the launcher writes in a run folder: `run.json`, `events.jsonl` and `pace.json`."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from closeranks.diagnosis.errors import UnusableError
from closeranks.diagnosis.pace.report import Pace
from closeranks.diagnosis.report import Fault, Recovery
from closeranks.recorder.records import MAX_RANKS, Rank

FORMAT = 1
_EVENTS = ("job_started", "fault", "recovered", "job_ended")


class _Run(Struct):
    format: int
    world_size: Annotated[int, Meta(ge=0, le=MAX_RANKS)] = 0


class Event(Struct, omit_defaults=True):
    """The fields that a diagnosis uses, of any event."""

    event: str
    format: int = FORMAT
    time: float = 0.0
    term: int | None = None
    rank: Rank | None = None
    ranks: list[Rank] = []
    host: str | None = None
    pid: int | None = None
    step: int | None = None
    cause: str | None = None
    detail: str | None = None
    repeated_steps: int | None = None
    seconds: float | None = None
    phases: dict[str, float] = {}
    exit_code: int | None = None
    reason: str | None = None


def _check_format(found: int) -> None:
    if found != FORMAT:
        raise UnusableError(f"it has format {found}, and this closeranks reads format {FORMAT}")


def read_world_size(data: bytes) -> int:
    run = msgspec.json.decode(data, type=_Run)
    _check_format(run.format)
    return run.world_size


def read_pace(data: bytes) -> Pace:
    _check_format(msgspec.json.decode(data, type=_Run).format)
    return msgspec.json.decode(data, type=Pace)


def read_events(data: bytes) -> list[Event]:
    """Unknown events, unknown fields and lines that are cut off are passed over."""
    events = []
    for line in data.splitlines():
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            event = msgspec.json.decode(line, type=Event)
            _check_format(event.format)
            if event.event in _EVENTS:
                events.append(event)
    return events


@dataclass
class History:
    """What happened in the last job that used a run folder."""

    jobs: int = 0
    started: float = 0.0
    recoveries: list[Recovery] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    """Those of the last term with a fault, if the job did not recover from it."""
    end: Event | None = None

    @property
    def succeeded(self) -> bool:
        return self.end is not None and self.end.exit_code == 0


def history_of(events: list[Event]) -> History:
    history = History()
    for event in events:
        if event.event == "job_started":
            history = History(history.jobs + 1, event.time)
        elif event.event == "fault":
            history.faults.append(
                Fault(
                    event.rank,
                    event.cause or "",
                    event.detail or "",
                    event.host or "",
                    event.pid or 0,
                    event.term or 0,
                    event.step,
                )
            )
        elif event.event == "recovered":
            history.recoveries.append(
                Recovery(
                    term=event.term or 0,
                    ranks=event.ranks,
                    step=event.step,
                    repeated_steps=event.repeated_steps or 0,
                    seconds=event.seconds or 0.0,
                    phases=event.phases,
                    faults=history.faults,
                )
            )
            history.faults = []
        else:
            history.end = event
    history.faults = [fault for fault in history.faults if fault.term == history.faults[-1].term]
    return history
