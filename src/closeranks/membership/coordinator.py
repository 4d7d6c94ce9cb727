"""The one party that numbers terms and decides. It knows hosts, and of ranks only what a recovery needs."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from closeranks.membership import planning
from closeranks.membership.messages import (
    Begin,
    Closed,
    Done,
    End,
    Fatal,
    Fault,
    Fence,
    Fenced,
    FromHost,
    Join,
    Plan,
    Recovered,
    Release,
    Reports,
    Running,
    Standing,
    ToHost,
    slowest_phases,
)
from closeranks.membership.patience import Patience


class Phase(Enum):
    GATHERING = auto()
    SET_UP = auto()
    """The workers run, but no loop has opened. A script without `job.steps` stays here."""
    TRAINING = auto()
    RECOVERING = auto()
    CLOSED = auto()
    ENDED = auto()


@dataclass(frozen=True, kw_only=True)
class Rules:
    nodes: int = 1
    max_restarts: int
    restart_all: bool = False
    """Start a script that never calls `cr.init` again after a failure, as torchrun does."""


class Order(NamedTuple):
    host: str
    message: ToHost


class Coordinator:
    def __init__(self, rules: Rules) -> None:
        self.phase = Phase.GATHERING
        self.term = 0
        self._rules = rules
        self._patience = Patience(rules.max_restarts)
        self._nodes: dict[str, int] = {}
        self._done: set[str] = set()
        self._faults: list[Fault] = []
        self._start_term()

    def _start_term(self) -> None:
        self._fenced: set[str] = set()
        self._reports: dict[str, dict[int, Standing]] = {}
        self._running: dict[str, dict[str, float]] = {}
        self._plan: Plan | None = None

    def handle(self, host: str, message: FromHost, now: float) -> list[Order]:
        if self.phase is Phase.ENDED or getattr(message, "term", self.term) != self.term:
            return []
        match message:
            case Join(node):
                self._nodes[host] = node
                return self._begin() if len(self._nodes) == self._rules.nodes else []
            case Fault():
                return self._on_fault(message)
            case Fenced():
                self._fenced.add(host)
                return self._to_all(Release(self.term)) if len(self._fenced) == len(self._nodes) else []
            case Reports(standings=standings):
                self._reports[host] = standings
                return self._decide() if len(self._reports) == len(self._nodes) else []
            case Running(phases=phases):
                return self._on_running(host, phases)
            case Closed():
                return self._on_closed()
            case Done():
                self._done.add(host)
                return self._end(End(0)) if len(self._done) == len(self._nodes) else []
            case Fatal(reason):
                return self._end(End(1, reason))

    def _to_all(self, message: ToHost) -> list[Order]:
        return [Order(host, message) for host in self._nodes]

    def _begin(self, fault: Fault | None = None) -> list[Order]:
        self.phase = Phase.SET_UP
        self._done.clear()
        restarts = self._patience.restarts
        return [Order(host, Begin(self.term, node, restarts, fault)) for host, node in self._nodes.items()]

    def _end(self, end: End) -> list[Order]:
        self.phase = Phase.ENDED
        return self._to_all(end)

    def _on_fault(self, fault: Fault) -> list[Order]:
        if self.phase is Phase.CLOSED:
            reason = "The loop was already over, so there is nothing to recover."
            return self._end(End(1, reason, fault, patient=True))
        if self.phase is Phase.SET_UP and fault.enlisted:
            return self._end(End(1, "The job had not finished its set-up, so it cannot recover.", fault))
        if self.phase is Phase.SET_UP and not self._rules.restart_all:
            return self._end(End(1, "", fault))
        if refusal := self._patience.refusal(fault):
            return self._end(End(1, refusal, fault))
        self.term += 1
        self._start_term()
        if self.phase is Phase.SET_UP:
            return self._begin(fault)
        self.phase = Phase.RECOVERING
        self._faults.append(fault)
        return self._to_all(Fence(self.term, fault))

    def _decide(self) -> list[Order]:
        standings = {rank: standing for report in self._reports.values() for rank, standing in report.items()}
        if verdict := planning.verdict(self.term, standings):
            # A host with a rank that was waiting reports again, once that rank has left its block.
            waiting = [
                host for host, report in self._reports.items() if any(s.voting for s in report.values())
            ]
            for host in waiting:
                del self._reports[host]
            return [Order(host, verdict) for host in waiting]
        try:
            self._plan = planning.plan(self.term, standings)
        except planning.StateLostError as error:
            return self._end(End(1, str(error)))
        return self._to_all(self._plan)

    def _on_running(self, host: str, phases: dict[str, float]) -> list[Order]:
        if self.phase is Phase.SET_UP:
            self.phase = Phase.TRAINING
        self._running[host] = phases
        if self._plan is None or len(self._running) < len(self._nodes):
            return []
        slowest = slowest_phases(self._running.values())
        recovered = Recovered(self._plan, tuple(self._faults), slowest)
        self._plan, self._faults = None, []
        if self.phase is Phase.RECOVERING:
            self.phase = Phase.TRAINING
        return self._to_all(recovered)

    def _on_closed(self) -> list[Order]:
        # With a plan out, a quick rank may close before a slow host has said that it runs.
        if self.phase is Phase.RECOVERING and self._plan is None:
            reason = "Another rank had already left the loop, so the job cannot recover."
            return self._end(End(1, reason, patient=True))
        if self.phase is not Phase.SET_UP:
            self.phase = Phase.CLOSED
        return []
