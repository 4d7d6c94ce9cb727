"""torch's one-sided transport interface, which is private. torch 2.15 has an earlier one of the same name."""

from importlib import import_module
from typing import Any

import torch

from closeranks._compat.versions import is_before


def interface() -> Any:
    """The module with ``Transport``, ``Notification``, ``new_transport`` and ``wait_all``."""
    if is_before(2, 16):
        raise ImportError(
            f"torch's one-sided transports, RDMA included, need torch 2.16; this is {torch.__version__}"
        )
    return import_module("torch.distributed._transport")


def future_work(future: Any, timeout: float | None) -> Any:
    """A ``torch.distributed.Work`` that follows a ``concurrent.futures.Future``."""
    return import_module("torch.distributed._transport._work")._FutureWork(future, timeout)


def transport_base() -> Any:
    """``Transport``, with public names for the hooks that it keeps private."""

    class Base(interface().Transport):  # type: ignore[misc]
        def __init__(self, device: torch.device | str | None, timeout: float) -> None:
            super().__init__(device)
            self._default_timeout = timeout

        def check_device(self, device: torch.device) -> None:
            self._check_device(device)

        def views_on_streams(self) -> Any:
            return self._cuda_stream_views()

        def close_streams(self) -> None:
            self._close_cuda_streams()

        def _check_transfer(self, local_buffer: Any, remote_buffer: Any, *, mutable: bool) -> None:
            self.check_transfer(local_buffer, remote_buffer, mutable=mutable)

    return Base
