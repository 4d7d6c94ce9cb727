"""Threads for calls that can block for long, or for ever."""

import os
import queue
import threading
from collections.abc import Callable

_IDLE_KEPT = 4


class _Helpers:
    """Unlike an executor's, these threads never hold up a task, and the process need not wait for them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Condition(threading.Lock())
        self._idle = 0
        self._running = 0

    def run(self, task: Callable[[], object]) -> None:
        with self._lock:
            reuse = self._idle > 0
            self._idle -= reuse
            self._running += 1
        self._tasks.put(task)
        if not reuse:
            threading.Thread(target=self._serve, name="closeranks-helper", daemon=True).start()

    def wait(self, seconds: float) -> None:
        """Until every task has ended, or for so long."""
        with self._lock:
            self._lock.wait_for(lambda: not self._running, seconds)

    def _serve(self) -> None:
        while True:
            try:
                self._tasks.get()()
            finally:
                with self._lock:
                    self._running -= 1
                    self._lock.notify_all()
            with self._lock:
                if self._idle >= _IDLE_KEPT:
                    return
                self._idle += 1


_helpers = _Helpers()
os.register_at_fork(after_in_child=_helpers.reset)
in_background = _helpers.run
wait_for_background = _helpers.wait
