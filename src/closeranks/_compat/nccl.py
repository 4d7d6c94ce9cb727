"""A bare NCCL or XCCL backend, the repair of what a failed call leaves in NCCL, and its zero-CTA policy."""

import copy
import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

from closeranks._compat.c10d import clone_of, options_for
from closeranks._compat.versions import is_before
from closeranks._util.threads import in_background

# torch reads these when a backend is made. They keep its watchdog from ending, or stalling, a survivor.
_SURVIVAL = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}


def prepare_environment(*, recoverable: bool) -> None:
    """Call this on the main thread before any backend is made: `setenv` is not safe beside `getenv`."""
    os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
    if recoverable:
        os.environ.update(_SURVIVAL)


def library_of(device: torch.device) -> str:
    return dist.Backend.default_device_backend_map[device.type]


def backend_class(name: str) -> Any:
    # torch makes its rewritten NCCL backend from 2.15 on. In 2.14 that is opt-in, and takes other arguments.
    candidates = {"nccl": ("ProcessGroupNCCL2", "ProcessGroupNCCL"), "xccl": ("ProcessGroupXCCL",)}
    legacy = name == "nccl" and (is_before(2, 15) or os.environ.get("TORCH_DIST_USE_NCCL2") == "0")
    for candidate in candidates.get(name, ())[legacy:]:
        if hasattr(native, candidate):
            return getattr(native, candidate)
    raise RuntimeError(f"this build of torch has no {name} backend that closeranks can use")


def new_backend(store: dist.Store, rank: int, size: int, options: Any, device: torch.device) -> Any:
    make = backend_class(library_of(device))
    if make.__name__ == "ProcessGroupNCCL2":
        return make(store, rank, size, options, device)
    return make(store, rank, size, options)


def _is_non_blocking(options: Any) -> bool:
    """As torch decides it: by the options, or else by the environment."""
    blocking = getattr(getattr(options, "config", None), "blocking", 1)
    return blocking == 0 or (blocking != 1 and os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING") == "1")


class DeviceLibrary:
    """One communicator, connected when this is made. `launch` queues on the current stream."""

    def __init__(
        self,
        store: dist.Store,
        *,
        ranks: Sequence[int],
        rank: int,
        name: str,
        device: torch.device,
        timeout: timedelta,
        options: Any,
        recoverable: bool,
        when_fenced: Callable[[Callable[[], None]], Callable[[], None]] = lambda _: lambda: None,
    ) -> None:
        self.name = library_of(device)
        self.version = ".".join(map(str, torch.cuda.nccl.version())) if self.name == "nccl" else ""
        self._device = device
        options = options or backend_class(self.name).Options()
        # Where a fault is survived, closeranks keeps the timeout, and torch's must not come first.
        options._timeout = timeout * 2 if recoverable else timeout
        options.global_ranks_in_group = list(ranks)
        options.group_name = name
        self.stream_priority = -1 if getattr(options, "is_high_priority_stream", False) else 0
        self._backend = new_backend(store, rank, len(ranks), options, device)
        # Some calls are bound only on a ProcessGroup, so the backend gets one of its own.
        self._group: Any = dist.ProcessGroup(store, rank, len(ranks))
        kind = dist.Backend.backend_type_map[self.name]
        self._group._set_default_backend(kind)
        self._group._register_backend(device, kind, self._backend)
        self.is_capturing: Callable[[], bool] = (
            torch._C._cuda_isCurrentStreamCapturing if device.type == "cuda" else bool
        )
        """Whether the current stream is being captured in a graph."""
        self._options: dict[tuple[str, int | None, str | None], Any] = {}
        self._backend.eager_connect_single_device(device)
        if hasattr(self._backend, "_comm_ptr") and _is_non_blocking(options):
            self._await_connection(store, rank, timeout, when_fenced)

    def _await_connection(
        self,
        store: dist.Store,
        rank: int,
        timeout: timedelta,
        when_fenced: Callable[[Callable[[], None]], Callable[[], None]],
    ) -> None:
        """A non-blocking communicator is still connecting. Abort it if a member is lost meanwhile.

        torch's only way to wait for it holds the lock that an abort needs. So the first member alone takes
        that risk, which torch's timeout bounds, and the others wait at the store for its word.
        """

        def give_up() -> None:
            with suppress(RuntimeError):  # If the store is gone, so is the wait.
                clone_of(store).compare_set("connected", "", "no")

        withdraw = when_fenced(lambda: in_background(give_up)) if rank else lambda: None
        try:
            if rank == 0:
                self._backend._comm_ptr()
                store.compare_set("connected", "", "yes")
            store.wait(["connected"], timeout)
            if store.get("connected") != b"yes":
                raise dist.DistBackendError("a member was lost while NCCL connected")
            self._backend._comm_ptr()
        except BaseException:
            self._backend.abort()
            raise
        finally:
            withdraw()

    def launch(self, op: Any) -> None:
        try:
            if op.kind == "all_reduce" and len(op.inputs) == 1:  # The call that is most often small.
                work = self._backend.allreduce(op.inputs, self._options_for("all_reduce", op))
            else:
                work = self._start(op)
        except RuntimeError:
            end_open_groups()
            raise
        if work is not None:
            work.wait()  # This orders the current stream after the library's. The host goes on.

    def _start(self, op: Any) -> Any:
        backend, kind = self._backend, str(op.kind)
        inputs, outputs = list(op.inputs), list(op.outputs)
        if kind == "send":
            return backend.send(inputs, op.root, op.tag)
        if kind == "recv":
            if op.root is None:
                raise ValueError(f"{self.name} cannot receive from any rank: name the source")
            return backend.recv(outputs, op.root, op.tag)
        if kind == "batch":
            self._group._start_coalescing(self._device)
            try:
                for part in op.parts:
                    self._start(part)
            except BaseException:
                with suppress(RuntimeError):
                    self._group._end_coalescing(self._device)
                raise
            return self._group._end_coalescing(self._device)
        options = self._options_for("all_reduce_coalesced" if kind == "all_reduce" else kind, op)
        match kind:
            case "all_reduce":
                return backend.allreduce_coalesced(inputs, options)
            case "broadcast" | "reduce":
                return getattr(backend, kind)(inputs, options)
            case "all_gather":
                return backend.allgather([outputs], inputs, options)
            case "all_gather_single" if len(inputs) == 1:
                return backend._allgather_base(outputs[0], inputs[0], options)
            case "all_gather_single":
                return self._coalesced("all_gather_single", "allgather_into_tensor")(outputs, inputs, options)
            case "reduce_scatter":
                return backend.reduce_scatter(outputs, [inputs], options)
            case "reduce_scatter_single" if len(inputs) == 1:
                return backend._reduce_scatter_base(outputs[0], inputs[0], options)
            case "reduce_scatter_single":
                return self._coalesced(kind, "reduce_scatter_tensor")(outputs, inputs, options)
            case "all_to_all":
                return backend.alltoall(outputs, inputs, options)
            case "all_to_all_single":
                splits = list(op.output_splits), list(op.input_splits)
                return backend.alltoall_base(outputs[0], inputs[0], *splits, options)
            case "gather":
                return backend.gather([outputs] if outputs else [], inputs, options)
            case "scatter":
                return backend.scatter(outputs, [inputs] if inputs else [], options)
        raise AssertionError(kind)

    def _options_for(self, call: str, op: Any) -> Any:
        """Making them costs a tenth of a small collective, so they are kept. Only a factor can differ."""
        key = call, op.root, op.reduction_name
        options = self._options.get(key)
        if options is None or op.reduction_name == "premul_sum":
            options = options_for(call, None, root=op.root, reduction=op.reduction, asynchronous=False)
            self._options[key] = options
        return options

    def _coalesced(self, name: str, older_name: str) -> Any:
        return getattr(self._group, f"{name}_coalesced", None) or getattr(
            self._group, f"{older_name}_coalesced"
        )

    def abort(self) -> None:
        self._backend.abort()

    def shutdown(self) -> None:
        self._backend.shutdown()


_NOT_IN_A_GROUP = 5  # ncclInvalidUsage
_DEEPEST = 16

_is_in_doubt = False


def end_open_groups() -> None:
    """Call this on the thread whose call has just failed.

    torch brackets a send, an all-to-all and their like with `ncclGroupStart` and `ncclGroupEnd`, and skips
    the second when the call fails. The group belongs to the thread, not to the communicator, so it outlives
    an abort. Every later call of that thread is then queued for good, and seems to have succeeded.
    """
    global _is_in_doubt
    # This finds the very library that torch is linked to.
    end = getattr(ctypes.CDLL(torch._C.__file__), "ncclGroupEnd", None)
    if end is None or not any(end() == _NOT_IN_A_GROUP for _ in range(_DEEPEST)):
        _is_in_doubt |= threading.current_thread() is not threading.main_thread()


def is_a_thread_in_doubt() -> bool:
    """Whether a thread that no recovery can test, such as autograd's, may have been left in a group."""
    return _is_in_doubt


def has_zero_cta(device: torch.device) -> bool:
    return device.type == "cuda" and hasattr(backend_class("nccl"), "NCCL_CTA_POLICY_ZERO")


def zero_cta_options(options: Any) -> Any:
    """A copy of `options`, which other groups may share, with the policy set."""
    nccl = backend_class("nccl")
    options = nccl.Options() if options is None else copy.deepcopy(options)
    options.config.cta_policy = nccl.NCCL_CTA_POLICY_ZERO
    return options


def can_make_window(library: DeviceLibrary, device: torch.device) -> bool:
    """torch gives out NCCL's allocator only on a GPU that has multicast, which takes an NVSwitch."""
    return bool(library._backend.supports_tensor_alloc(device))


class Window:
    """Memory from NCCL's allocator, registered as symmetric. Making it is a collective.

    The registration ends with the communicator, so drop this only after that is shut down or aborted.
    """

    def __init__(self, library: DeviceLibrary, nbytes: int, device: torch.device) -> None:
        backend = library._backend
        pool = torch.cuda.MemPool(backend.mem_allocator)
        with torch.cuda.use_mem_pool(pool, device):
            self.data = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._pool = pool
        backend.register_mem_pool(pool, symm=True)

    def __del__(self) -> None:
        self.data = torch.empty(0)  # The pool frees only memory that no tensor holds.
