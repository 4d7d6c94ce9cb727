"""A capture holds every byte as it was at one moment, or says that it does not."""

import os
from itertools import product
from math import prod

import pytest
import torch

from closeranks._compat import dtensors
from closeranks.snapshot import buffer as buffers
from closeranks.snapshot.buffer import SnapshotBuffer
from closeranks.snapshot.capture import Capture, arrange, read
from closeranks.snapshot.cuda import DeviceCopier
from closeranks.tensors.checksums import checksums
from closeranks.tensors.layouts import memory_of

GPU = torch.device("cuda", 0)
DEVICES = [torch.device("cpu"), pytest.param(GPU, marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(buffers, "PIECE_BYTES", 2 << 20)


class Rank:
    def __init__(self, tensors, device, *, may_stage=True):
        self.tensors, self.device = tensors, device
        self.buffer = SnapshotBuffer(os.memfd_create("snapshot"))
        self.copier = DeviceCopier.of(device)
        if self.copier:
            self.copier.may_stage = may_stage

    def capture(self, still={}, held=None, gradients=()):  # noqa: B006
        self.offsets, end = arrange(self.tensors, held or [True] * len(self.tensors), still)
        self.buffer.reserve(end, self.device)
        return Capture(self.tensors, self.copier, self.buffer, self.offsets, still, gradients)

    def read(self):
        copies = [torch.zeros_like(tensor) for tensor in self.tensors]
        read(self.buffer, self.offsets, copies)
        return copies


def are_equal(ones, others):
    return all(torch.equal(memory_of(a), memory_of(b)) for a, b in zip(ones, others, strict=True))


@pytest.mark.parametrize("may_stage", [True, False])
@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_tensors_of_every_type_and_size_keep_their_bits(device, may_stage):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.int64]
    sizes = [(), (0, 3), (5, 7), (300, 500), (700, 1001), (128, 256)]
    noise = torch.randint(256, (1 << 23,), dtype=torch.uint8, device=device)  # With NaNs of every kind.
    tensors = [
        noise[8 * n :].view(dtype)[: prod(size)].view(size).t()
        for n, (size, dtype) in enumerate(product(sizes, dtypes))
    ]
    rank = Rank([*tensors, torch.tensor(3.0)], device, may_stage=may_stage)
    capture = rank.capture()
    assert capture.finish()
    assert capture.checksums() == checksums(rank.tensors).tolist()
    assert are_equal(rank.read(), rank.tensors)


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_what_another_replica_holds_is_checksummed_and_not_copied(device):
    rank = Rank([torch.rand(1 << 20, device=device) for _ in range(2)], device)
    capture = rank.capture(held=[False, True])
    assert capture.finish() and capture.checksums() == checksums(rank.tensors).tolist()
    assert len(rank.buffer.memory) < 7 << 20 and are_equal(rank.read()[1:], rank.tensors[1:])


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_frozen_weights_are_not_copied_again_while_their_checksum_stands(device):
    trained, frozen = torch.rand(1 << 19, device=device), torch.rand(1 << 21, device=device)
    rank = Rank([trained, frozen], device)
    still = {1: int(checksums([frozen]))}
    assert rank.capture(still).finish()
    last = rank.offsets[1] + frozen.nbytes - 1
    rank.buffer.memory[last] ^= 1  # Only a second copy would put this right.
    trained += 1
    assert rank.capture(still).finish()
    copies = rank.read()
    assert torch.equal(copies[0], trained) and not torch.equal(copies[1], frozen)
    frozen += 1
    assert rank.capture(still).finish() or rank.capture({1: 0}).finish()
    assert are_equal(rank.read(), rank.tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("may_stage", [True, False])
def test_a_write_just_after_the_boundary_never_gets_into_a_snapshot(may_stage):
    rank = Rank([torch.rand(1 << 24, device=GPU) for _ in range(4)], GPU, may_stage=may_stage)
    outcomes = []
    rank.capture().finish()  # These two load their kernels, which would make the host wait for the device.
    rank.tensors[0].neg_().add_(1)
    for _ in range(2):
        with torch.cuda.stream(rank.copier.stream):  # So that the write is sure to come before the copy.
            torch.cuda._sleep(4_000_000_000)
        torch.cuda._sleep(50_000_000)
        rank.tensors[0] += 1  # The update before the boundary is still queued.
        before = [tensor.clone() for tensor in rank.tensors]
        capture = rank.capture()
        for tensor in rank.tensors:
            tensor.neg_()
        outcomes.append(capture.finish())
        assert not outcomes[-1] or are_equal(rank.read(), before)
    assert outcomes == [may_stage, True], "after a torn direct copy, the step waits for the next"
    assert all(piece.memory.is_pinned() for piece in rank.buffer.pieces)


@pytest.mark.gpu
def test_gradients_that_go_direct_may_be_freed_and_their_memory_used_at_once():
    rank = Rank([torch.rand(1 << 24, device=GPU) for _ in range(4)], GPU, may_stage=False)
    before = [tensor.clone() for tensor in rank.tensors]
    address = rank.tensors[-1].data_ptr()
    capture = rank.capture(gradients={address})
    rank.tensors[-1].zero_()
    assert capture.finish() and not rank.copier.must_block
    assert are_equal(rank.read(), before)


@pytest.mark.gpu
def test_a_step_that_needs_the_staging_memory_gets_it(monkeypatch):
    monkeypatch.setattr(buffers, "PIECE_BYTES", 128 << 20)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (2400 << 20)) / total)
    try:
        rank = Rank([torch.rand(1 << 28, device=GPU)], GPU)
        capture = rank.capture()
        assert not capture.device.is_direct
        activations = torch.ones(1 << 28, device=GPU)
        assert capture.finish()
        del activations
        assert are_equal(rank.read()[0].split(1 << 24), rank.tensors[0].split(1 << 24))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()


def test_offloaded_state_comes_back_on_the_cpu():
    on_device = dtensors.sharded_alone(torch.empty(3, device="meta"), torch.device("cuda"))
    restored = dtensors.rebuild(torch.ones(3), dtensors.describe(on_device))
    assert restored.device_mesh == on_device.device_mesh and dtensors.local_of(restored).is_cpu
