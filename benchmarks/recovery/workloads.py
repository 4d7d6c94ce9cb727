"""The demo's model under each contender. The other scripts here start it.

    workloads.py closeranks|torchrun|torchft|torchft-tuned FOLDER [OPTIONS]

Each rank appends a line to FOLDER/steps.jsonl for each committed step. With --beside-stock, every step is
followed by one of stock DDP on a second model, and the line has both durations.
"""

import argparse
import json
import os
import time
from datetime import timedelta
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import closeranks as cr
from closeranks.demo import text
from closeranks.demo.model import CONTEXT, GPT

parser = argparse.ArgumentParser()
parser.add_argument("contender")
parser.add_argument("folder", type=Path)
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--beside-stock", action="store_true")
parser.add_argument("--padded", action="store_true", help="A tiny model, and a sleep of 100 ms in each step.")
args = parser.parse_args()
log = os.open(args.folder / "steps.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
if args.padded:

    class GPT(torch.nn.Embedding):
        def __init__(self):
            super().__init__(256, 128)

        def forward(self, windows):
            time.sleep(0.1)
            return super().forward(windows).square().mean()


def loader_of(rank, size):
    tokens = torch.frombuffer(bytearray(text.load(None)), dtype=torch.uint8).long()
    windows = TensorDataset(tokens.unfold(0, CONTEXT + 1, CONTEXT))
    return DataLoader(windows, args.batch, sampler=DistributedSampler(windows, size, rank), drop_last=True)


def batches_of(rank, size):
    loader = loader_of(rank, size)
    while True:
        yield from loader


def train(model, optimizer, batch, device="cpu"):
    optimizer.zero_grad()
    model(batch[0].to(device)).backward()
    optimizer.step()


def closeranks():
    job = cr.init()
    model = cr.replicate(GPT().to(job.device), groups=job.groups)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    for step in job.steps(state=state, data=loader_of(job.rank, job.world_size)):
        with step:
            train(model, optimizer, step.batch, job.device)
        if step.committed:
            yield step.index, job.world_size


def torchrun():
    """Restarts from a checkpoint that rank 0 writes every 20 steps."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = DistributedDataParallel(GPT())
    optimizer = torch.optim.AdamW(model.parameters())
    first, path = 0, args.folder / "checkpoint.pt"
    if path.exists():
        first, weights, moments = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for index, batch in zip(count(first), batches_of(rank, size)):
        train(model, optimizer, batch)
        if rank == 0 and index % 20 == 19:
            torch.save((index + 1, model.state_dict(), optimizer.state_dict()), path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)
        yield index, size


def torchft():
    import torchft
    from torchft_ddp import Tolerant

    rank, size = int(os.environ["REPLICA"]), int(os.environ["REPLICAS"])
    net = GPT()
    inner = torch.optim.AdamW(net.parameters())
    second = timedelta(seconds=1)
    is_tuned = args.contender == "torchft-tuned"
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state):
        net.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=second) if is_tuned else torchft.ProcessGroupGloo(),
        load_state_dict=load,
        state_dict=lambda: {"model": net.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=size - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
        **({"timeout": second} if is_tuned else {}),
    )

    model, optimizer = Tolerant(manager, net), torchft.Optimizer(manager, inner)
    for batch in batches_of(rank, size):
        before = manager.current_step()
        train(model, optimizer, batch)
        if manager.current_step() > before:
            yield before, manager.num_participants()


def stock(rank, size):
    store = dist.FileStore(str(args.folder / "stock-store"), size)
    group = dist.ProcessGroup(store, rank, size)
    kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, size))
    if not dist.is_initialized():  # DDP asks the default group for a rank.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with torch.random.fork_rng():
        model = DistributedDataParallel(GPT(), process_group=group)
        batches = batches_of(rank, size)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        with torch.random.fork_rng():
            started = time.monotonic()
            train(model, optimizer, next(batches))
            took = time.monotonic() - started
        yield took


baseline = None
last = time.monotonic()
for index, participants in globals()[args.contender.partition("-")[0]]():
    rank = int(os.environ.get("REPLICA") or os.environ["RANK"])
    line = {"rank": rank, "pid": os.getpid(), "step": index, "ranks": participants, "time": time.monotonic()}
    size = int(os.environ.get("REPLICAS") or os.environ["WORLD_SIZE"])
    if args.beside_stock and participants == size:
        baseline = baseline or cr.transient(stock(rank, size))
        line |= {"took": line["time"] - last, "stock": next(baseline)}
    os.write(log, f"{json.dumps(line)}\n".encode())
    last = time.monotonic()
