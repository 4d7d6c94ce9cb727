"""Many faults in one job: does it end with the same bits, and do descriptors, threads and memory stay flat?

    python benchmarks/soak.py --layout ddp|fsdp|grid --steps 1000 [--symmetric] [--gpu] [--rate 0.2]

The last rank is spared every fault, so that there is one worker that lives through all the recoveries.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

parser = argparse.ArgumentParser()
parser.add_argument("--layout", choices=["ddp", "fsdp", "grid"], default="ddp")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--rate", type=float, default=0.25)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--spares", type=int, default=2)
parser.add_argument("--symmetric", action="store_true")
parser.add_argument("--gpu", action="store_true")
parser.add_argument("--folder")
args = parser.parse_args()
RANKS = 4 if args.layout == "grid" else 3


def usage(process):
    return [process.num_fds(), process.num_threads(), process.memory_info().rss >> 20]


def worker():
    import torch
    from torch import nn
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    import closeranks as cr

    device = "cuda" if args.gpu else "cpu"
    job = cr.init(tp=2 if args.layout == "grid" else 1, device=device, symmetric_memory=args.symmetric)
    is_witness = job.rank == RANKS - 1
    if is_witness:
        os.environ.pop("CLOSERANKS_CHAOS", None)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16)).to(job.device)
    if args.layout == "grid":
        parallelize_module(net, job.groups.mesh("tp"), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model = (cr.replicate if args.layout == "ddp" else cr.shard)(net, groups=job.groups)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(job.groups.dp.rank())
    samples = []
    for step in job.steps(args.steps, state={"model": model, "optimizer": optimizer}):
        with step:
            inputs = torch.randn(8, 16).to(job.device)
            optimizer.zero_grad()
            loss = (model(inputs) - inputs.flip(1)).square().mean()
            loss.backward()
            optimizer.step()
            torch.distributed.all_reduce(loss.detach(), group=job.groups.world)
        if is_witness and step.committed and step.index in (args.steps // 5, args.steps - 1):
            time.sleep(2)  # Abandoned communicators are freed in the background.
            samples.append({"worker": usage(psutil.Process()), "agent": usage(psutil.Process().parent())})
    local = [getattr(p, "to_local", p.detach)().detach().cpu().numpy().tobytes() for p in model.parameters()]
    report = {"rank": job.rank, "weights": hashlib.sha256(b"".join(local)).hexdigest(), "samples": samples}
    print(json.dumps(report) + "\n", end="")


def run(folder, *flags):
    command = [sys.executable, "-m", "closeranks", "run", f"--nproc-per-node={RANKS}", f"--run-dir={folder}"]
    command += ["--start-method=forkserver", "--heartbeat-timeout=0.3", "--max-restarts=100000", *flags]
    command += [*["--share-gpu"] * args.gpu, __file__, *sys.argv[1:]]
    variables = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-5000:])
    reports = sorted(map(json.loads, done.stdout.splitlines()), key=lambda report: report["rank"])
    events = [json.loads(line) for line in Path(folder, "events.jsonl").read_text().splitlines()]
    return reports, [event for event in events if event["event"] == "fault"]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.folder or scratch)
        calm, _ = run(folder / "calm")
        chaos = f"--chaos={args.seed}", f"--chaos-rate={args.rate}", f"--spares={args.spares}"
        rough, faults = run(folder / "rough", *chaos)
    is_same = [report["weights"] for report in calm] == [report["weights"] for report in rough]
    print(
        f"{' '.join(sys.argv[1:])}: {len(faults)} faults, weights {'identical' if is_same else 'DIFFERENT'}"
    )
    early, late = rough[-1]["samples"][0], rough[-1]["samples"][-1]
    for name in early:
        changes = (
            f"{a} -> {b} {what}"
            for a, b, what in zip(early[name], late[name], ("fds", "threads", "MB"), strict=True)
        )
        print(f"  {name}, from a fifth of the way to the end: {', '.join(changes)}")
    sys.exit(not is_same)


if __name__ == "__main__":
    worker() if "WORLD_SIZE" in os.environ else main()
