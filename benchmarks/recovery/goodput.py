"""The share of useful time with one kill every 15 s, side by side.

    python benchmarks/recovery/goodput.py --torchft-python VENV/bin/python

Useful work is the samples of steps that stay done. It is set against the same job's rate before any kill.
A step is padded to 100 ms by sleeping, as if a device did the work.
"""

import argparse
import sys
import tempfile
import time

from jobs import Job, enter_private_network, wait_until

INTERVAL, CALM = 15, 4


def rate(job, start, end):
    """Batches a second. A step that was done again counts once."""
    done_before = max(line["step"] for line in job.steps() if line["time"] <= start)
    sizes = {line["step"]: line["ranks"] for line in job.steps() if start < line["time"] <= end}
    return sum(ranks for step, ranks in sizes.items() if step > done_before) / (end - start)


def measure(job, kills):
    wait_until(lambda: sum(line["ranks"] == job.ranks for line in job.steps()) > 30)
    if job.contender == "closeranks":
        wait_until(lambda: job.events("spare_ready"))
    calm_from = time.monotonic()
    time.sleep(CALM)
    start = time.monotonic()
    for number in range(kills):
        rank, since = number % job.ranks, start + (number - 1) * INTERVAL
        wait_until(lambda r=rank, t=since: any(s["rank"] == r and s["time"] > t + 1 for s in job.steps()))
        job.kill(rank)
        time.sleep(max(0, start + (number + 1) * INTERVAL - time.monotonic()))
    return rate(job, start, time.monotonic()) / rate(job, calm_from, start)


parser = argparse.ArgumentParser()
parser.add_argument("--torchft-python", default=sys.executable)
parser.add_argument("--contenders", default="closeranks,torchrun,torchft")
parser.add_argument("--kills", type=int, default=4)
args = parser.parse_args()
enter_private_network()
with tempfile.TemporaryDirectory() as scratch:
    for contender in args.contenders.split(","):
        with Job(contender, scratch, "--padded", peer_python=args.torchft_python) as job:
            print(f"{contender}: {measure(job, args.kills):.1%} useful", flush=True)
