"""The communicator for an accelerator: NCCL or XCCL, with Gloo beside it for CPU tensors."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from closeranks._compat.nccl import DeviceLibrary
from closeranks._util.threads import in_background
from closeranks.backend.communicators.base import Communicator, CommunicatorSpec
from closeranks.backend.communicators.gloo import GlooCommunicator
from closeranks.backend.communicators.lazy_gloo import LazyGloo
from closeranks.backend.communicators.streams import StreamQueue
from closeranks.backend.operations import Kind, Operation
from closeranks.backend.work import Work

_CALL_SECONDS = 0.2
"""NCCL allows no abort beside another call. One that lasts longer is blocked, and only the abort ends it."""


class DeviceCommunicator(Communicator):
    def __init__(self, spec: CommunicatorSpec) -> None:
        self._device = spec.device
        torch.accelerator.set_device_index(self._device.index)
        self._recoverable = spec.recoverable
        self._abort_once = threading.Lock()
        self._calls: list[None] = []
        """An item for each that is under way."""
        self._is_gloo_lazy = spec.recoverable and not spec.options.for_cpu
        gloo = LazyGloo if self._is_gloo_lazy else GlooCommunicator
        self._side = gloo(replace(spec, store=dist.PrefixStore("cpu", spec.store)))
        try:
            library = DeviceLibrary(
                dist.PrefixStore("device", spec.store),
                ranks=spec.ranks,
                rank=spec.rank,
                name=spec.name,
                device=self._device,
                timeout=spec.timeout,
                options=spec.options.library,
                recoverable=spec.recoverable,
                when_fenced=spec.when_fenced,
            )
        except BaseException:
            self._side.abandon()
            raise
        self.library, self.version = library.name, library.version
        self._library: DeviceLibrary | None = library
        # Without recovery, torch's own watchdog keeps the timeout, and ends the process as it always does.
        timeout = spec.timeout if spec.recoverable else None
        self._queue = StreamQueue(self._device, timeout, priority=library.stream_priority)

    def issue(self, operation: Operation, work: Work) -> None:
        self._calls.append(None)
        try:
            if (library := self._library) is not None:
                self._issue(library, operation, work)
        finally:
            self._calls.pop()

    def _issue(self, library: DeviceLibrary, operation: Operation, work: Work) -> None:
        if operation.kind is Kind.BARRIER:
            operation = self._barrier(operation)
        if operation.on_cpu:
            self._side.issue(operation, work)
            return
        self._check_devices(operation)
        try:
            if library.is_capturing():
                self._capture(library, operation, work)
            else:
                self._queue.run(operation, work, partial(self._launch, library, operation))
        except dist.DistError as error:
            work.report(error)

    def _barrier(self, barrier: Operation) -> Operation:
        """Like NCCL's, it waits for what is queued on the device. It is no reason to connect Gloo."""
        if not self._is_gloo_lazy:
            torch.accelerator.current_stream(self._device).synchronize()
            return barrier
        token = [torch.zeros(1, device=self._device)]
        return Operation(
            Kind.ALL_REDUCE, token, token, None, dist.ReduceOp.SUM, barrier.asynchronous, barrier.timeout
        )

    def _launch(self, library: DeviceLibrary, operation: Operation) -> None:
        """Queue the operation on the current stream."""
        library.launch(operation)

    def _check_devices(self, operation: Operation) -> None:
        inputs, outputs = operation.inputs, operation.outputs
        for tensor in inputs if inputs is outputs else (*inputs, *outputs):
            if tensor.device != self._device:
                raise ValueError(
                    f"{operation.kind} got a tensor on {tensor.device}, but this rank's groups are on "
                    f"{self._device}. Put it on job.device."
                )

    def _capture(self, library: DeviceLibrary, operation: Operation, work: Work) -> None:
        if self._recoverable:
            raise RuntimeError(
                "a collective cannot be captured in a CUDA graph in a job that recovers, because the graph "
                "would outlive its communicator. Capture only the computation."
            )
        library.launch(operation)
        work.complete()

    def unblock(self) -> None:
        self._begin_abort()

    def abandon(self) -> None:
        self._begin_abort()
        self._side.abandon()

    def _begin_abort(self) -> None:
        # One thread each: an abort can wait for the kernels of another communicator, until that one's.
        if self._abort_once.acquire(blocking=False):
            in_background(self._abort)

    def _abort(self) -> None:
        library, self._library = self._library, None
        if library is not None:
            deadline = time.monotonic() + _CALL_SECONDS
            while self._calls and time.monotonic() < deadline:
                time.sleep(0.001)
            torch.accelerator.set_device_index(self._device.index)
            with suppress(RuntimeError):  # It has failed already, and nobody is left to tell.
                library.abort()

    def close(self) -> None:
        self._side.close()
        library, self._library = self._library, None
        if library is not None:
            library.shutdown()
