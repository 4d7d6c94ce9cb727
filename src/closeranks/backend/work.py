"""The handle of one operation."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from closeranks._compat.callers import in_object_collective
from closeranks._compat.compiler import never_compiled
from closeranks._compat.dispatcher import keeping_versions
from closeranks.backend.errors import FaultError
from closeranks.backend.operations import Kind, Operation

_MOVING = frozenset(
    {Kind.ALL_GATHER, Kind.ALL_GATHER_SINGLE, Kind.BROADCAST, Kind.GATHER, Kind.SCATTER, Kind.RECV}
)


class Launch(Protocol):
    """An operation that is queued on a device."""

    def precede_current_stream(self) -> None: ...
    def poll(self) -> None:
        """Complete the work if the device has finished it."""

    def block(self) -> None:
        """Wait on the host until the device has finished, then `poll`."""

    def future(self, result: list[Tensor]) -> Future[Any]: ...


class Owner(Protocol):
    def settled(self, work: "Work", device_ns: int | None) -> None: ...
    def trouble(self, work: "Work", error: Exception) -> None: ...


@never_compiled
class Work(dist.Work):
    """Ends once, by `complete` or by `fail`, whichever comes first, from any thread.

    A `lenient` operation that fails returns as if it had succeeded, so that DDP and FSDP2 finish their
    bookkeeping; the step is then never committed. A `verified` one makes the host wait for the device,
    so that its failure is known before its result is used.
    """

    # Every operation makes one, and an attribute of a C++ class is slow to set unless it has a slot.
    __slots__ = (
        "_ended",
        "_future",
        "_gate",
        "_is_synchronous",
        "_owner",
        "_verified",
        "error",
        "is_aside",
        "is_lenient",
        "kind",
        "launch",
        "lock",
        "outputs",
        "source",
        "term",
        "tokens",
        "witness",
    )

    def __init__(self, operation: Operation, owner: Owner, *, lenient: bool, verified: bool) -> None:
        super().__init__()
        self.kind = operation.kind
        self.outputs: Sequence[Tensor] = operation.outputs
        self.source = operation.root
        self.term = 0
        self.tokens: Sequence[int] = ()
        self.error: Exception | None = None
        self.launch: Launch | None = None
        self.witness: Callable[[], None] | None = None
        """Called once, in the waiting thread, before the caller sees the result."""
        self._owner = owner
        self.is_lenient = lenient and not operation.is_p2p
        self.is_aside = False
        """A thread beside the step issued it."""
        self._verified = verified or operation.kind is Kind.BARRIER
        self._is_synchronous = not operation.asynchronous
        self.lock = threading.Lock()
        """The work cannot end while this is held, so a communicator may then touch the caller's tensors."""
        self._ended = False
        self._gate = threading.Lock()  # Held until the work ends. It is several times cheaper than an Event.
        self._gate.acquire()
        self._future: Future[Any] | None = None

    def complete(self, deliver: Callable[[], object] | None = None, *, device_ns: int | None = None) -> None:
        with self.lock:
            if self._ended:
                return
            if deliver is not None:
                # The outputs may be leaves, or inference tensors.
                with torch.inference_mode(), keeping_versions():
                    deliver()
            self._ended = True
        self._wake(device_ns)

    def report(self, error: Exception) -> None:
        """The communicator could not do it. That fails this work, and ends the term if there is one."""
        if not self._ended:
            self._owner.trouble(self, error)

    def fail(self, error: Exception) -> None:
        with self.lock:
            if self._ended:
                return
            self.error = error
            if self.is_lenient and self.launch is None:
                self._blank_outputs()
            self._ended = True
        self._wake(None)

    def _blank_outputs(self) -> None:
        """Unwritten memory, used as a size or an index, could crash the rest of a tainted step."""
        if self.kind not in (Kind.ALL_REDUCE, Kind.BROADCAST, Kind.REDUCE, Kind.ALL_GATHER_SINGLE):
            with torch.inference_mode(), keeping_versions():
                for output in self.outputs:
                    if not output.is_floating_point():
                        output.zero_()

    def _wake(self, device_ns: int | None) -> None:
        self._owner.settled(self, device_ns)
        self._gate.release()
        if self._future is not None:
            self._resolve(self._future)

    def _resolve(self, future: Future[Any]) -> None:
        if self.error is None or self.is_lenient:
            future.set_result(list(self.outputs))
        else:
            future.set_exception(self._exception())

    def _exception(self) -> Exception:
        return FaultError(f"{self.kind} did not complete: {self.error}")

    def join(self, seconds: float = -1) -> bool:
        """Wait on the host until the work has ended, one way or the other."""
        if self.launch is not None and seconds < 0 and not self._ended:
            self.launch.block()
        if not self._gate.acquire(timeout=seconds):
            return False
        self._gate.release()
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else -1
        blocking = self.launch is None or self._verified or seconds > 0
        # Looking at the stack takes a microsecond, and no object travels by a reduction.
        if (blocking or (self.kind in _MOVING and in_object_collective())) and not self.join(seconds):
            raise dist.DistBackendError(f"{self.kind} had not completed after {seconds:g} s")
        if self.launch is not None:
            self.launch.precede_current_stream()
        if self.error is not None and (not self.is_lenient or in_object_collective()):
            raise self._exception()
        if self.witness is not None:
            witness, self.witness = self.witness, None
            witness()
        if self._is_synchronous:  # Else a host that runs ahead would keep one buffer for each queued call.
            self.outputs = ()
        return True

    def get_future(self) -> Future[Any]:
        if self.witness is not None:
            self.wait()
        if self.launch is not None and self.error is None:
            return self.launch.future(list(self.outputs))
        with self.lock:
            future = self._future or Future()
            resolve_now = self._ended and self._future is None
            if not self._ended:
                self._future = future
        if resolve_now:
            self._resolve(future)
        # C++ sees an exception that was set from Python as a value. One raised in a callback is an error.
        return future if self.is_lenient else future.then(Future.wait)

    def is_completed(self) -> bool:
        if self.launch is not None and not self._ended:
            self.launch.poll()
        return self._ended

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> Exception | None:
        return None if self.error is None else self._exception()

    def result(self) -> list[Tensor]:
        return list(self.outputs)

    def synchronize(self) -> None:
        if self.launch is not None:
            self.launch.precede_current_stream()

    def block_current_stream(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        if self.kind is not Kind.RECV or self.source is None:
            raise RuntimeError("only a receive that has completed has a source rank")
        return self.source

    _source_rank = source_rank
