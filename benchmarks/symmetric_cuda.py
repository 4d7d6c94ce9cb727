"""An all-gather through CUDA symmetric memory, beside plain device copies and torch's symmetric memory.

    python benchmarks/symmetric_cuda.py [--ranks 2 4] [--megabytes 128]

Each rank takes a GPU of its own if there are enough, and otherwise all share the first. In "plain copies"
each rank fills the same output from its own input, at the same time as the others and without signals.
A time is the median of several rounds, each timed by its slowest rank. "In a loop", a call takes the longer
of its host's time and its device's. "Queued ahead", as in a training step, only the device's counts.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing

from closeranks.backend.options import BackendOptions
from closeranks.backend.symmetric.pool import Pool
from closeranks.transport import cuda

PLAIN = "plain copies"
ROUNDS, ROUND_SECONDS, QUEUED = 5, 0.06, 20
STOCK = 3
"""Buffers in a pool: the one in use, the one that peers may still read, and one to spare."""


def slowest_since(start, repeats):
    torch.cuda.synchronize()
    seconds = torch.tensor((time.perf_counter() - start) / repeats)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def in_a_loop(call, repeats):
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return slowest_since(start, repeats)


def queued_ahead(call):
    """The stream is held until every host has queued all its calls."""
    gate = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    cuda.wait_value(gate.data_ptr(), 1, torch.cuda.current_stream().cuda_stream)
    for _ in range(QUEUED):
        call()
    dist.barrier()
    start = time.perf_counter()
    gate.fill_(1)
    return slowest_since(start, QUEUED)


def torchs_gather(output, source):
    import torch.distributed._symmetric_memory as symm_mem

    shared = symm_mem.empty(len(source), dtype=source.dtype, device=source.device).copy_(source)
    handle = symm_mem.rendezvous(shared, dist.group.WORLD)

    def gather():
        handle.barrier()
        for peer, row in enumerate(output):
            row.copy_(handle.get_buffer(peer, source.shape, source.dtype))
        handle.barrier()

    return gather


def contenders(output, source):
    def new_group(**options):
        options = BackendOptions(symmetric_memory=True, **options)
        return dist.new_group(backend="closeranks", pg_options=options)

    def staged(**options):
        return partial(dist.all_gather_into_tensor, output.view(-1), source, group=new_group(**options))

    def from_pool(in_place):
        """Each call takes a buffer from the pool and drops it, as FSDP2 does, so it pays for the reuse."""
        pool, group, latest = Pool(source.device), new_group(), [output]
        shape, flat, ours = [output.numel()], output.view(-1), slice(rank * nbytes, (rank + 1) * nbytes)
        stock = [pool.empty(shape, torch.uint8).fill_(255) for _ in range(STOCK)]
        while stock:
            stock.pop()[ours] = source

        def call():
            buffer = pool.empty(shape, torch.uint8)
            latest[0] = buffer if in_place else flat
            dist.all_gather_into_tensor(latest[0], buffer[ours], group=group)

        return call, lambda: latest[0].view_as(output)

    rank, nbytes = dist.get_rank(), len(source)
    yield PLAIN, lambda: [row.copy_(source) for row in output], None
    yield "closeranks, in place as under FSDP2", *from_pool(in_place=True)
    yield "closeranks, input in symmetric memory", *from_pool(in_place=False)
    yield "closeranks, any tensors, in one chunk", staged(buffer_bytes=2 * nbytes), lambda: output
    yield "closeranks, any tensors", staged(), lambda: output
    yield "torch's symmetric memory", torchs_gather(output, source), lambda: output


def rank_main(rank, size, folder, megabytes):
    is_shared = torch.cuda.device_count() < size
    if is_shared:
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    os.environ["LOCAL_RANK"] = str(0 if is_shared else rank)
    torch.cuda.set_device(0 if is_shared else rank)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    source = torch.full((megabytes << 20,), rank, dtype=torch.uint8, device="cuda")
    output, times = source.repeat(size, 1), {}
    for name, call, result in contenders(output, source):
        output.zero_()
        in_a_loop(call, 3)
        repeats = max(int(ROUND_SECONDS / in_a_loop(call, 10)), 5)
        assert result is None or all(row.eq(peer).all() for peer, row in enumerate(result())), name
        ways = partial(in_a_loop, call, repeats), partial(queued_ahead, call)
        times[name] = [statistics.median(way() for _ in range(ROUNDS)) for way in ways]
        if rank == 0:
            pairs = zip(times[name], times[PLAIN], strict=True)
            shown = " | ".join(f"{ours * 1e3:.2f} | {ours / plain:.2f}" for ours, plain in pairs)
            print(f"| {size} | {name} | {shown} |", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--megabytes", type=int, default=128, help="for each rank")
    arguments = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    print("| Ranks | All-gather | In a loop, ms | Against plain | Queued ahead, ms | Against plain |")
    print("|---" * 6 + "|", flush=True)
    for size in arguments.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(
                rank_main, (size, folder, arguments.megabytes), size, start_method="fork"
            )


if __name__ == "__main__":
    main()
