"""Follows operations that are queued on a device, without making the host wait for them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from closeranks._compat.streams import current_device_index, current_stream
from closeranks._util.threads import in_background
from closeranks.backend.operations import Operation
from closeranks.backend.work import Work

_POLL_SECONDS = 0.002
_SLOWEST_POLL_SECONDS = 0.01
_BURST = 16
"""So many operations between two polls mean that the host is what the job waits for."""
_LONGEST_DEFERRAL = 5
"""In polls."""
_RESTING_EVENTS = 64
"""Events are used again only behind so many others, since a thread may still be about to look at one."""

_Events = tuple[torch.Event, torch.Event]


@contextmanager
def on_stream(stream: torch.Stream) -> Iterator[None]:
    """Unlike `with stream:`, this may be used on one stream from several threads."""
    previous = torch.accelerator.current_stream(stream.device_index)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(previous)


class _Launch:
    __slots__ = ("_device", "_held", "check", "deadline", "end", "start", "stream", "work")

    def __init__(
        self,
        work: Work,
        operation: Operation,
        device: torch.device,
        stream: torch.Stream,
        events: _Events,
        seconds: float,
        check: Callable[[], None] | None,
    ) -> None:
        self.deadline = time.monotonic() + seconds
        self.work: Work | None = work
        self.check = check
        self.start, self.end = events
        self._device = device
        self.stream = stream
        # The allocator must not reuse these before the caller's stream has waited, or the device is done.
        self._held: object = operation.inputs, operation.outputs

    def precede_current_stream(self) -> None:
        if self.work is not None and (current := current_stream(self._device.index)) != self.stream:
            current.wait_event(self.end)
        self._held = ()

    def poll(self, is_known_done: bool = False) -> None:
        work = self.work
        if work is None:
            return
        is_done = is_known_done or self.end.query()
        if self.check is not None:  # After the query, so that it sees whatever ended the wait.
            self.check()
        if is_done:
            work.complete(device_ns=int(self.start.elapsed_time(self.end) * 1e6))
            self.work = None
            self._held = ()

    def block(self) -> None:
        if self.work is not None:
            self.end.synchronize()
            self.poll(is_known_done=True)

    def future(self, result: list[Tensor]) -> Future[Any]:
        future: Future[Any] = Future(devices=[self._device])
        with on_stream(self.stream):
            future.set_result(result)
        return future


class StreamQueue:
    """Runs one communicator's launches on its stream, and completes their work when the device has."""

    def __init__(self, device: torch.device, timeout: timedelta | None, *, priority: int = 0) -> None:
        self.stream = torch.Stream(device, priority=priority)
        self._device = device
        self._index = device.index
        self._spare: deque[_Events] = deque(maxlen=1024)
        self._timeout = float("inf") if timeout is None else timeout.total_seconds()
        self._lock = threading.Lock()
        self._pending: deque[_Launch] = deque()
        self._is_followed = False
        self._arrivals = 0
        self._latest: tuple[torch.Stream, torch.Event] | None = None

    def run(
        self,
        operation: Operation,
        work: Work,
        launch: Callable[[], object],
        check: Callable[[], None] | None = None,
    ) -> None:
        """Call `launch` with the stream current that the operation belongs on, after the one before it.

        `check` is called at each poll, and may fail the work.
        """
        seconds = operation.timeout.total_seconds() if operation.timeout else self._timeout
        current = current_stream(self._index)
        stream = self.stream if operation.asynchronous else current
        events = self._spare.popleft() if len(self._spare) > _RESTING_EVENTS else self._new_events()
        entry = _Launch(work, operation, self._device, stream, events, seconds, check)
        # Timed from when the caller's stream gets here, so that the times of two ranks differ by how much
        # later one arrived, however long the queue is.
        entry.start.record(current)
        if operation.asynchronous:
            stream.wait_event(entry.start)
        if self._latest is not None and self._latest[0] != stream:
            stream.wait_event(self._latest[1])
        # Making a stream current also makes its device current.
        if stream is current and current_device_index() == self._index:
            launch()
            entry.end.record(stream)
        else:
            with on_stream(stream):
                launch()
                entry.end.record(stream)
        self._latest = stream, entry.end
        work.launch = entry
        self._pending.append(entry)
        self._arrivals += 1
        with self._lock:
            if self._is_followed:
                return
            self._is_followed = True
        in_background(self._follow)

    def _new_events(self) -> _Events:
        """To make and destroy a pair takes the driver longer than to record it, so they are used again."""
        return torch.Event(self._device, enable_timing=True), torch.Event(self._device, enable_timing=True)

    def _follow(self) -> None:
        """Stays for one more poll when nothing is pending, since waking a thread costs the caller more."""
        torch.accelerator.set_device_index(self._device.index)
        while True:
            while count := len(self._pending):
                # Each launch follows the one before it, so one look at the last may answer for all.
                are_done = count > 1 and self._has_finished(self._pending[count - 1])
                for _ in range(count):
                    self._await(self._pending.popleft(), are_done)
                if self._arrivals > 1:
                    self._pause()
            self._pause()
            with self._lock:
                if not self._pending:
                    self._is_followed = False
                    return

    def _pause(self) -> None:
        """Longer while operations come faster than polls, since each poll takes the GIL from the caller.

        A burst is left to run. Its work is completed when the host next waits, and has time to spare.
        """
        for _ in range(_LONGEST_DEFERRAL):
            arrivals, self._arrivals = self._arrivals, 0
            time.sleep(min(_POLL_SECONDS * max(arrivals, 1), _SLOWEST_POLL_SECONDS))
            if self._arrivals < _BURST:
                return

    @staticmethod
    def _has_finished(entry: _Launch) -> bool:
        try:
            return entry.end.query()
        except RuntimeError:  # Its own poll reports that.
            return False

    def _await(self, entry: _Launch, is_known_done: bool) -> None:
        while (work := entry.work) is not None and work.error is None:
            try:
                entry.poll(is_known_done)
            except RuntimeError as error:
                work.report(error)
            if entry.work is not None:
                if time.monotonic() > entry.deadline:
                    work.report(TimeoutError("it ran past the group's timeout"))
                self._pause()
        if entry.work is None:  # Not one that failed, which the device may still be running.
            self._spare.append((entry.start, entry.end))
