"""Collectives and a whole FSDP2 step through host shared memory, beside Gloo in the same processes.

    python benchmarks/symmetric.py [--ranks 2 4] [--only collectives|fsdp]

A size is that of each rank's input. A time is the median of several rounds, each a loop of calls timed by
its slowest rank. "gloo" is torch's own backend, and "default" is closeranks without symmetric memory.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from closeranks.backend.options import BackendOptions
from closeranks.backend.symmetric.fsdp import use_symmetric_memory

KB, MB = 1 << 10, 1 << 20
TARGETS = {
    ("all_reduce", 4 * KB): 10,
    ("all_reduce", MB): None,
    ("all_reduce", 64 * MB): 3,
    ("all_gather", MB): 6,
    ("all_gather", 64 * MB): 6,
    ("reduce_scatter", MB): 6,
    ("reduce_scatter", 64 * MB): 6,
}
ROUND_SECONDS = 0.05


def slowest(call, repeats):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def race(calls, rounds):
    """The contenders take turns, so that a drift in the machine's speed reaches them all."""
    repeats = {}
    for name, call in calls.items():
        seconds = slowest(call, 1)
        if seconds < ROUND_SECONDS:
            seconds = slowest(call, 10)
        repeats[name] = max(1, int(ROUND_SECONDS / seconds))
    times = [{name: slowest(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in calls}


def collective(kind, nbytes):
    source, size = torch.zeros(nbytes // 4), dist.get_world_size()
    source.add_(0)  # Touches the pages.
    if kind == "all_gather":
        return partial(dist.all_gather_into_tensor, source.repeat(size), source)
    if kind == "reduce_scatter":
        return partial(dist.reduce_scatter_tensor, source[: len(source) // size].clone(), source)
    return partial(dist.all_reduce, source)


def fsdp_step(group, symmetric):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(4)]
    model, mesh = nn.Sequential(*blocks), DeviceMesh.from_group(group, "cpu")
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    if symmetric:
        use_symmetric_memory(model.modules(), group)
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(32, 512)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def report(label, times, target):
    if dist.get_rank() == 0:
        gain = times["gloo"] / times["symmetric"]
        verdict = "" if target is None else f"{target}" + ("" if gain >= target else ", missed")
        cells = [dist.get_world_size(), label, *(f"{seconds * 1e3:.3f}" for seconds in times.values())]
        print("|", " | ".join(map(str, [*cells, f"{gain:.1f}", verdict])), "|", flush=True)


def rank_main(rank, size, folder, only):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("closeranks", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    groups = {
        "gloo": dist.new_group(backend="gloo"),
        "default": dist.new_group(),
        "symmetric": dist.new_group(pg_options=BackendOptions(symmetric_memory=True)),
    }
    if only != "fsdp":
        for (kind, nbytes), target in TARGETS.items():
            call = collective(kind, nbytes)
            calls = {name: partial(call, group=group) for name, group in groups.items()}
            label = f"{kind}, " + (f"{nbytes // MB} MB" if nbytes >= MB else f"{nbytes // KB} KB")
            report(label, race(calls, 3 if nbytes > MB else 7), target)
    if only != "collectives":
        steps = {name: fsdp_step(group, name == "symmetric") for name, group in groups.items()}
        report("FSDP2 step", race(steps, 5), None)
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--only", choices=["collectives", "fsdp"])
    arguments = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    print("| Ranks | Operation | gloo, ms | default, ms | symmetric, ms | gloo / symmetric | Target |")
    print("|---" * 7 + "|", flush=True)
    for size in arguments.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(
                rank_main, (size, folder, arguments.only), size, start_method="fork"
            )


if __name__ == "__main__":
    main()
