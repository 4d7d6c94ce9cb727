"""Follows operations that are queued on a device, without making the host wait for them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from closeranks.backend.operations import Operation
from closeranks.backend.threads import in_background
from closeranks.backend.work import Work

_POLL_SECONDS = 0.002


@contextmanager
def on_stream(stream: torch.Stream) -> Iterator[None]:
    """Unlike `with stream:`, this may be used on one stream from several threads."""
    previous = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(previous)


class _Launch:
    def __init__(self, work: Work, operation: Operation, stream: torch.Stream, seconds: float) -> None:
        device = stream.device
        self.deadline = time.monotonic() + seconds
        self.work: Work | None = work
        self.check: Callable[[], None] | None = None
        self.start = torch.Event(device, enable_timing=True)
        self.end = torch.Event(device, enable_timing=True)
        self._device, self._stream = device, stream
        # The allocator must not reuse these before the caller's stream has waited, or the device is done.
        self._held: Sequence[Tensor] = (*operation.inputs, *operation.outputs)

    def precede_current_stream(self) -> None:
        torch.accelerator.current_stream(self._device).wait_event(self.end)
        self._held = ()

    def poll(self) -> None:
        work = self.work
        if work is None:
            return
        is_done = self.end.query()
        if self.check is not None:  # After the query, so that it sees whatever ended the wait.
            self.check()
        if is_done:
            work.complete(device_ns=int(self.start.elapsed_time(self.end) * 1e6))
            self.work, self._held = None, ()

    def block(self) -> None:
        self.end.synchronize()
        self.poll()

    def future(self, result: list[Tensor]) -> Future[Any]:
        future: Future[Any] = Future(devices=[self._device])
        with on_stream(self._stream):
            future.set_result(result)
        return future


class StreamQueue:
    """Runs one communicator's launches on its stream, and completes their work when the device has."""

    def __init__(self, device: torch.device, timeout: timedelta | None, *, priority: int = 0) -> None:
        self.stream = torch.Stream(device, priority=priority)
        self._device = device
        self._timeout = float("inf") if timeout is None else timeout.total_seconds()
        self._lock = threading.Lock()
        self._pending: deque[_Launch] = deque()
        self._latest: torch.Event | None = None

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
        stream = torch.accelerator.current_stream(self._device)
        entry = _Launch(work, operation, self.stream if operation.asynchronous else stream, seconds)
        # Timed from when the caller's stream gets here, so that the times of two ranks differ by how much
        # later one arrived, however long the queue is.
        entry.start.record(stream)
        if operation.asynchronous:
            self.stream.wait_event(entry.start)
            stream = self.stream
        if self._latest is not None:
            stream.wait_event(self._latest)
        entry.check = check
        with on_stream(stream):
            launch()
            entry.end.record(stream)
        self._latest = entry.end
        work.launch = entry
        with self._lock:
            self._pending.append(entry)
            if len(self._pending) > 1:
                return
        in_background(self._follow)

    def _follow(self) -> None:
        torch.accelerator.set_device_index(self._device.index)
        while True:
            self._await(self._pending[0])
            with self._lock:
                self._pending.popleft()
                if not self._pending:
                    return

    @staticmethod
    def _await(entry: _Launch) -> None:
        while (work := entry.work) is not None and work.error is None:
            try:
                entry.poll()
            except RuntimeError as error:
                work.report(error)
            if entry.work is not None:
                if time.monotonic() > entry.deadline:
                    work.report(TimeoutError("it ran past the group's timeout"))
                time.sleep(_POLL_SECONDS)
        entry.work = None
