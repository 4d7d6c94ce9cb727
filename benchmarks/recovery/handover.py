"""Handing 1 GB of state to a newcomer, beside plain sends of 1 GB between the same two processes.

python benchmarks/recovery/handover.py
"""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

KILLS, TENSORS, ELEMENTS = 10, 100, 2_500_000


def worker(folder):
    import torch
    import torch.distributed as dist

    import closeranks as cr

    job = cr.init(device="cpu")
    memory = torch.zeros(TENSORS, ELEMENTS)
    large = torch.nn.ParameterList(torch.nn.Parameter(row, requires_grad=False) for row in memory)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for step in job.steps(KILLS + 1, state={"large": cr.Replicated(large)}):
        with step:
            if step.index and step.attempt == 0 and job.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if step.attempt:
                grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
                gloo = dist.ProcessGroupGloo(dist.FileStore(f"{folder}/store{step.index}", 2), job.rank, 2)
                gloo.barrier().wait()
                started = time.monotonic()
                (gloo.recv if job.rank else gloo.send)([memory], 1 - job.rank, 0).wait()
                gloo.barrier().wait()
                print(json.dumps({"send": time.monotonic() - started, "grown": grown}) + "\n", end="")


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "closeranks",
            "run",
            "--nproc-per-node=2",
            "--start-method=forkserver",
        ]
        done = subprocess.run(
            [*command, f"--run-dir={folder}", __file__, folder], capture_output=True, text=True, check=False
        )
        if done.returncode:
            sys.exit(done.stderr)
        events = [json.loads(line) for line in Path(folder, "events.jsonl").read_text().splitlines()]
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    ours = median(event["phases"]["state"] for event in events if event["event"] == "recovered")
    plain = median(line["send"] for line in lines)
    print(f"handover {ours:.3f} s, one Gloo send {plain:.3f} s, ratio {ours / plain:.2f}")
    print(f"peak memory of donor or newcomer grew by at most {max(line['grown'] for line in lines):.0f} MB")


if __name__ == "__main__":
    worker(sys.argv[1]) if "RANK" in os.environ else main()
