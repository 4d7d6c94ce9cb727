"""Large buffers that DDP broadcasts on every step, such as a causal mask. Small ones are small state."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from closeranks._compat.ddp import broadcast_buffers, broadcasting_unseen, overwritten_buffers
from closeranks.state.entries import SMALL_BUFFER_BYTES


def _large(buffers: Sequence[Tensor]) -> list[Tensor]:
    return [buffer for buffer in buffers if buffer.nbytes > SMALL_BUFFER_BYTES]


class BroadcastBuffers:
    """A broadcast that is aborted on a device leaves garbage in them, so each step begins with a copy."""

    def __init__(self, wrappers: Sequence[DistributedDataParallel], device: torch.device) -> None:
        self._wrappers = [ddp for ddp in wrappers if _large(broadcast_buffers(ddp))]
        self._is_at_risk = device.type != "cpu"
        self._copies: list[tuple[Tensor, Tensor]] = []

    def open(self, hooks: ExitStack) -> None:
        for ddp in self._wrappers:
            hooks.enter_context(broadcasting_unseen(ddp))

    def step_begins(self) -> None:
        if self._is_at_risk:
            self._copies = [
                (b, b.clone()) for ddp in self._wrappers for b in _large(overwritten_buffers(ddp))
            ]

    def committed(self) -> None:
        self._copies = []

    def undo(self) -> None:
        for buffer, copy in self._copies:
            buffer.data.copy_(copy)
