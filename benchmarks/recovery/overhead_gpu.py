"""What closeranks adds to a healthy step on a GPU, where the commit stops the host from running ahead.

One rank trains distilgpt2's architecture, uncompiled. Whole jobs take turns. Single steps cannot, as they do
in overhead.py, because to time one would make the stock job wait for its device too.

    python benchmarks/recovery/overhead_gpu.py
"""

import argparse
import os
import tempfile
from statistics import median

from jobs import Job, wait_until

WARM_UP = 10
JOBS = {
    "stock": (["--backend=stock"], []),
    "replicated": ([], ["--as-replica"]),
    "a snapshot on every step": ([], []),
}


def step_seconds(flags, arguments):
    arguments = f"--batch={args.batch}", "--realistic", *arguments
    with (
        tempfile.TemporaryDirectory() as folder,
        Job("closeranks", folder, *arguments, ranks=1, spares=0, flags=flags) as job,
    ):
        wait_until(lambda: len(job.steps()) > WARM_UP + args.steps)
        return (job.steps()[WARM_UP + args.steps]["time"] - job.steps()[WARM_UP]["time"]) / args.steps


parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=112, help="Choose it so that a step takes 100 ms.")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
os.environ["TORCHDYNAMO_DISABLE"] = "1"
times = {name: [] for name in JOBS}
for _ in range(args.rounds):
    for name, job in JOBS.items():
        times[name].append(step_seconds(*job))
        print(f"{name}: {times[name][-1] * 1e3:.2f} ms", flush=True)
base = median(times.pop("stock"))
for name, each in times.items():
    added = median(each) - base
    print(f"{name}: adds {added * 1e3:.2f} ms to a step of {base * 1e3:.1f} ms ({added / base:.1%})")
