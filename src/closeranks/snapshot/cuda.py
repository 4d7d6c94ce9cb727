"""Copies a GPU's state to the host behind the next steps, with no thread and no wait of the host.

At the boundary one kernel on the script's stream checksums every tensor. Where the device has room, that
kernel also copies them to staging memory, and they are then free to change. A side stream drains the rest:

    staged    from the staging memory, at leisure
    direct    from the live tensors, through one small buffer; the next update waits for it
    skipped   not at all, since the host has these frozen weights from an earlier generation

Gradients that go direct are read first, and the step waits for them: it is about to free their memory and
use it again, and on a full device it has no other.

A direct or skipped piece counts only if its checksum proves it to be what it was at the boundary.

Staging memory is freed to torch's cache as soon as its copies are queued. If a step needs it, torch waits for
those copies and takes it, so a snapshot never causes an out-of-memory error.
"""

import time
from bisect import bisect_right
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from closeranks.snapshot.buffer import Piece
from closeranks.snapshot.schema import ELSEWHERE
from closeranks.tensors.cuda_copy import TILE_BYTES, CopyKernel, Segments, copy_kernel

SMALL_BYTES = 1 << 20
"""A tensor up to this size may be a buffer that the forward pass changes, so it is always staged."""
_MARGIN = 0.1
"""Of the device's memory is left to NCCL and other libraries, which cannot take from torch's cache."""


class _Part(NamedTuple):
    """Of one tensor, in one piece."""

    tensor: int
    start: int
    size: int
    place: int


def _split(sizes: Sequence[int], offsets: Sequence[int], pieces: Sequence[Piece]) -> dict[int, list[_Part]]:
    """By the number of the piece, or `ELSEWHERE`."""
    starts = [piece.start for piece in pieces]
    parts: dict[int, list[_Part]] = {ELSEWHERE: []}
    for tensor, (size, offset) in enumerate(zip(sizes, offsets, strict=True)):
        if offset == ELSEWHERE or not size:
            parts[ELSEWHERE].append(_Part(tensor, 0, size, 0))
            continue
        start = 0
        while start < size:
            number = bisect_right(starts, offset + start) - 1
            length = min(size - start, pieces[number].end - offset - start)
            parts.setdefault(number, []).append(_Part(tensor, start, length, offset + start - starts[number]))
            start += length
    return parts


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class DeviceCopier:
    """What one capture teaches the next. `Snapshots` keeps one for each CUDA device that has the kernel."""

    def __init__(self, device: torch.device, kernel: CopyKernel) -> None:
        self.device = device
        self.kernel = kernel
        self.stream = torch.cuda.Stream(device, priority=-1)
        self.must_block = False
        """The script changes large tensors before its update, so a step cannot run beside a direct copy."""
        self.may_stage = False
        """A step has run, so the device's free memory is what the steps leave."""
        self._most_staged = float("inf")
        self._staged = 0
        self._retries = 0

    @classmethod
    def of(cls, device: torch.device) -> "DeviceCopier | None":
        kernel = copy_kernel(device)
        return None if kernel is None else cls(device, kernel)

    def capture(
        self,
        tensors: Sequence[Tensor],
        offsets: Sequence[int],
        there: Sequence[int | None],
        pieces: Sequence[Piece],
        gradients: Container[int] = (),
    ) -> "DeviceCapture | None":
        """None if the device has no memory at all.

        `there` has the checksums of what the host has already, and `gradients` the addresses of those.
        """
        parts = _split([tensor.nbytes for tensor in tensors], offsets, pieces)
        wanted = {
            number: max(part.place + part.size for part in in_piece)
            for number, in_piece in sorted(parts.items())
            if number != ELSEWHERE and any(there[part.tensor] is None for part in in_piece)
        }
        with suppress(torch.OutOfMemoryError), torch.cuda.device(self.device):
            with torch.cuda.stream(self.stream):
                staging = self._stage(wanted)
                direct = [number for number in wanted if number not in staging]
                bounce = self._allocate(max((wanted[number] for number in direct), default=1))
            return DeviceCapture(self, tensors, there, pieces, parts, wanted, staging, bounce, gradients)
        return None

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _stage(self, wanted: dict[int, int]) -> dict[int, Tensor]:
        """As many pieces as there is room for. The first has the small tensors."""
        if not wanted:
            return {}
        retries = torch.cuda.memory_stats_as_nested_dict(self.device)["num_alloc_retries"]
        if retries > self._retries and self._staged:  # A step has had to take the memory back.
            self._most_staged = self._staged // 2
        self._retries = retries
        free, total = torch.cuda.mem_get_info(self.device)
        is_ample = free - sum(wanted.values()) > total * _MARGIN
        staging: dict[int, Tensor] = {}
        self._staged = 0
        for number, size in wanted.items():
            if staging and not (self.may_stage and self._staged + size <= self._most_staged):
                break
            if staging and not is_ample and torch.cuda.mem_get_info(self.device)[0] < total * _MARGIN:
                break
            staging[number] = self._allocate(size)
            self._staged += size
        return staging


class DeviceCapture:
    """The device's part of one `Capture`. Making it queues all of its work."""

    def __init__(
        self,
        copier: DeviceCopier,
        tensors: Sequence[Tensor],
        there: Sequence[int | None],
        pieces: Sequence[Piece],
        parts: dict[int, list[_Part]],
        wanted: dict[int, int],
        staging: dict[int, Tensor],
        bounce: Tensor,
        gradients: Container[int],
    ) -> None:
        self._copier = copier
        self._count = len(tensors)
        skipped = [number for number in parts if number != ELSEWHERE and number not in wanted]
        self._expected = {part.tensor: there[part.tensor] for number in skipped for part in parts[number]}
        direct = [number for number in wanted if number not in staging]
        self.is_direct = bool(direct)
        addresses = [tensor.data_ptr() for tensor in tensors]
        urgent = [n for n in direct if any(addresses[part.tensor] in gradients for part in parts[n])]
        direct = [*urgent, *(number for number in direct if number not in urgent)]

        # First every part once, for the boundary; then those of direct pieces again, on their way out.
        passes = [(number, staging[number].data_ptr() if number in staging else 0) for number in parts]
        passes += [(number, bounce.data_ptr()) for number in direct]
        rows = np.array([(*part, base) for number, base in passes for part in parts[number]], np.int64)
        owners, starts, sizes, places, bases = rows.T
        ends = np.cumsum([len(parts[number]) for number, _ in passes]).tolist()
        self._owners = owners[: ends[len(parts) - 1]]
        first_rows = dict(zip(parts, [0, *ends], strict=False))
        self._originals = [first_rows[number] + row for number in direct for row in range(len(parts[number]))]
        sources = np.array(addresses, np.int64)[owners] + starts
        targets = np.where(bases != 0, bases + places, 0)
        table = Segments(sources, targets, sizes, starts // TILE_BYTES, np.arange(len(rows))).to(
            copier.device
        )
        sums = torch.zeros(len(rows), dtype=torch.int64, device=copier.device)
        self._sums = torch.empty(len(rows), dtype=torch.int64, device="cpu", pin_memory=True)
        self._kept = table, sums

        self._began = _event()
        copier.kernel.launch(table, sums, 0, len(self._owners))
        self._launched_at = time.monotonic()
        self._boundary = _event()
        self._sums.copy_(sums, non_blocking=True)
        self._summed = _event()
        self._stall: tuple[torch.cuda.Event, torch.cuda.Event] | None = None
        gradients_read = None
        with torch.cuda.stream(copier.stream):
            self._summed.wait()
            for position, number in enumerate(direct, len(parts)):
                copier.kernel.launch(table, sums, ends[position - 1], ends[position])
                if urgent and number == urgent[-1]:
                    gradients_read = _event()
                pieces[number].memory[: wanted[number]].copy_(bounce[: wanted[number]], non_blocking=True)
            self._read = _event()
            spacer = bounce[:1]
            for number, staged in staging.items():
                pieces[number].memory[: len(staged)].copy_(staged, non_blocking=True)
                spacer.add_(1)  # A kernel between two copies gives the script's own their turn.
            self._sums[len(self._owners) :].copy_(sums[len(self._owners) :], non_blocking=True)
            self._done = _event()
        if gradients_read is not None:
            gradients_read.wait()
            self._boundary = _event()
        for tensor in {part.tensor for number in direct[len(urgent) :] for part in parts[number]}:
            tensors[tensor].record_stream(copier.stream)
        if copier.must_block:
            self.before_update()

    def before_update(self) -> None:
        """Make the current stream wait until the live tensors have been read."""
        if self.is_direct and self._stall is None:
            began = _event()
            self._read.wait()
            self._stall = began, _event()

    def checksums(self) -> list[int]:
        self._summed.synchronize()
        totals = np.zeros(self._count, np.int64)
        np.add.at(totals, self._owners, self._sums.numpy()[: len(self._owners)])
        return list(totals.tolist())

    @property
    def is_done(self) -> bool:
        return bool(self._done.query())

    def finish(self) -> bool:
        self._done.synchronize()
        self._boundary.synchronize()
        sums = self._sums.numpy()
        if not np.array_equal(sums[self._originals], sums[len(self._owners) :]):
            self._copier.must_block = True
            return False
        checksums = self.checksums()
        return all(checksums[tensor] == expected for tensor, expected in self._expected.items())

    def seconds(self, host_left_at: float) -> float:
        """For how long it held the script's stream up once the host had gone on. Call it after `finish`."""
        seconds: float = self._began.elapsed_time(self._boundary) / 1000
        seconds = max(0.0, seconds - (host_left_at - self._launched_at))
        if self._stall is not None:
            began, ended = self._stall
            ended.synchronize()
            seconds += began.elapsed_time(ended) / 1000
        return seconds
