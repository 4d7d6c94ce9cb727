"""What the commit adds to a healthy step on a GPU, where it stops the host from running ahead.

One rank trains distilgpt2's architecture, compiled. Jobs with and without recovery take turns. Unlike those
of overhead.py, single steps cannot: timing one would make the stock job wait for its device too.

    python benchmarks/recovery/overhead_gpu.py
"""

import argparse
import tempfile
from statistics import median

from jobs import Job, wait_until

WARM_UP = 15
FLAGS = {"stock": ["--backend=stock"], "closeranks": []}


def step_seconds(flags, batch, steps):
    arguments = f"--batch={batch}", "--realistic"
    with (
        tempfile.TemporaryDirectory() as folder,
        Job("closeranks", folder, *arguments, ranks=1, spares=0, flags=flags) as job,
    ):
        wait_until(lambda: len(job.steps()) > WARM_UP + steps)
        return (job.steps()[WARM_UP + steps]["time"] - job.steps()[WARM_UP]["time"]) / steps


parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=128, help="Choose it so that a step takes 100 ms.")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
times = {name: [] for name in FLAGS}
for _ in range(args.rounds):
    for name, flags in FLAGS.items():
        times[name].append(step_seconds(flags, args.batch, args.steps))
        print(f"{name}: {times[name][-1] * 1e3:.2f} ms", flush=True)
base, ours = map(median, times.values())
added = ours - base
print(f"closeranks: adds {added * 1e3:.2f} ms to a step of {base * 1e3:.1f} ms ({added / base:.1%})")
