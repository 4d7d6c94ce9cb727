"""Looks at a host's workers for those that have died, or that a signal has frozen."""

import time
from collections.abc import Callable

from closeranks.launcher.process import Process
from closeranks.launcher.workers import Workers
from closeranks.membership.messages import Cause, Fault

_LONGEST_GAP = 0.1
"""No more counts between two probes: a scheduler that suspends a job stops the agent too."""


class Prober:
    """The agent calls `probe` many times a second. It learns of a death sooner by that than by the exit."""

    def __init__(
        self,
        workers: Workers,
        patience: float,
        on_death: Callable[[Process, int], None],
        on_freeze: Callable[[Process, Fault], None],
    ) -> None:
        self._workers = workers
        self._patience = patience
        self._on_death = on_death
        self._on_freeze = on_freeze
        self._probed_at = time.monotonic()

    def probe(self, now: float) -> None:
        gap = min(now - self._probed_at, _LONGEST_GAP)
        self._probed_at = now
        for process in [process for process in self._workers.alive.values() if process.ending is None]:
            is_stopped, status = process.probe()
            so_far = 0.0 if process.stopped_for is None else process.stopped_for + gap
            process.stopped_for = so_far if is_stopped else None
            if status is not None:
                self._workers.drain(process)
                self._on_death(process, status)
            elif is_stopped and so_far >= self._patience:
                self._on_freeze(process, process.fault(Cause.FROZEN, f"was frozen for {self._patience:g} s"))
