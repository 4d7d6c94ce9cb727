"""A rehearsed spare beside torchrun with a checkpoint and warm caches, on a compiled Llama; see `llama.py`.

    python benchmarks/recovery/rehearsal.py [--kills 3] [--minutes 5]

Four jobs of two ranks compile at once, and then wait at a gate. One at a time is let go and loses rank 1.
The clock runs here, from the SIGKILL until both ranks have ended a step that none had ended before.

For the useful time, the two DDP jobs run side by side with their steps padded to 250 ms, so that neither
gains from the other's stop. Each loses a rank at the start of every minute.

Without a GPU the model is tiny, which only checks the script.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from jobs import enter_private_network, read_lines, wait_until

PADDED_SECONDS = 0.25
ROUND = 60
KILLED_AFTER = (9, 29, 49)
"""Steps into a round. Each is ten after torchrun's checkpoint, which is its mean. They are spread, since a
paced snapshot is due at the start of each round."""
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


class Job(ExitStack):
    def __init__(self, contender, layout, scratch):
        super().__init__()
        self.name = f"{contender}, {layout}"
        self.is_ours = contender == "closeranks"
        self.folder = Path(scratch, f"{contender}-{layout}")
        self.folder.mkdir(parents=True)
        self.kills = 0
        self.allow(5)
        if self.is_ours:
            launcher = ["closeranks", "run", "--spares=1", "--rehearse", "--share-gpu"]
            launcher += [f"--run-dir={self.folder / 'run'}", "--stragglers=off"]
        else:
            with socket.create_server(("127.0.0.1", 0)) as free:
                place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
            launcher = ["torch.distributed.run", "--max-restarts=100", *place]
        script = [Path(__file__).with_name("llama.py"), contender, layout, self.folder]
        console = self.enter_context((self.folder / "console.txt").open("w"))
        self._process = subprocess.Popen(
            [sys.executable, "-m", *launcher, "--nproc-per-node=2", *map(str, script)],
            stdout=console,
            stderr=console,
            env=os.environ | ENVIRONMENT,
        )
        self.callback(self._process.wait)
        self.callback(self._process.send_signal, signal.SIGTERM)

    def allow(self, steps, seconds=0.0):
        (self.folder / "gate.new").write_text(f"{steps} {seconds}")
        (self.folder / "gate.new").replace(self.folder / "gate")

    def steps(self):
        assert self._process.poll() is None, (self.folder / "console.txt").read_text()
        return read_lines(self.folder / "steps.jsonl")

    def events(self, name):
        return [event for event in read_lines(self.folder / "run" / "events.jsonl") if event["event"] == name]

    def reached(self, before=float("inf")):
        return max((line["step"] for line in self.steps() if line["time"] <= before), default=-1)

    def is_ready(self):
        return self.reached() >= 4 and (not self.is_ours or len(self.events("spare_rehearsed")) > self.kills)

    def kill(self):
        pid = next(line["pid"] for line in reversed(self.steps()) if line["rank"] == 1)
        self.kills += 1
        self.killed_at = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        self._victim = pid

    def back_after(self):
        """Seconds from the last kill, once it is back."""
        new_step = max(line["step"] for line in self.steps() if line["pid"] == self._victim) + 1
        lines = [line for line in self.steps() if line["step"] == new_step]
        ended = {line["rank"]: line["time"] for line in lines}
        return len(ended) == 2 and max(ended.values()) - self.killed_at


def time_a_kill(job):
    wait_until(job.is_ready)
    start = job.kills * ROUND
    job.allow(start + ROUND)
    while job.reached() < start + KILLED_AFTER[job.kills % len(KILLED_AFTER)]:
        time.sleep(0.005)
    job.kill()
    seconds = wait_until(job.back_after)
    wait_until(lambda: job.reached() == start + ROUND - 1)
    print(f"{job.name}: back after {seconds:.2f} s", flush=True)
    for event in job.events("recovered")[-1:]:
        phases = ", ".join(f"{name} {seconds:.3f}" for name, seconds in event["phases"].items())
        print(f"    {phases}; {event['repeated_steps']} steps repeated", flush=True)
    return seconds


def useful_time(jobs, minutes):
    for job in jobs:
        wait_until(job.is_ready)
    for job in jobs:
        job.allow(10**9, PADDED_SECONDS)
    time.sleep(10 * PADDED_SECONDS)
    start = time.monotonic()
    for minute in range(minutes):
        for job in jobs:
            job.kill()
        time.sleep(start + 60 * (minute + 1) - time.monotonic())
    for job in jobs:
        share = (job.reached(start + 60 * minutes) - job.reached(start)) * PADDED_SECONDS / (60 * minutes)
        print(f"{job.name}: {share:.1%} useful; last back after {job.back_after():.2f} s", flush=True)


def compare_losses(ours, theirs):
    losses = [{(line["rank"], line["step"]): line["loss"] for line in job.steps()} for job in (ours, theirs)]
    common = losses[0].keys() & losses[1].keys()
    same = sum(losses[0][key] == losses[1][key] for key in common)
    print(f"{ours.name}: {same} of {len(common)} losses have the same bits as under torchrun", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--minutes", type=int, default=5)
    parser.add_argument("--layouts", default="ddp,fsdp")
    parser.add_argument("--folder")
    parser.add_argument("--no-namespace", action="store_true", help="For a machine that has no network.")
    args = parser.parse_args()
    if not args.no_namespace:
        enter_private_network()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        pairs = [
            [
                running.enter_context(Job(name, layout, args.folder or scratch))
                for name in ("closeranks", "torchrun")
            ]
            for layout in args.layouts.split(",")
        ]
        jobs = [job for both in zip(*pairs, strict=True) for job in both]
        for job in jobs:
            wait_until(job.is_ready)
        times = {job: [time_a_kill(job) for _ in range(args.kills)] for job in jobs}
        for ours, theirs in pairs:
            print(f"{ours.name}: {median(times[theirs]) / median(times[ours]):.1f} times sooner", flush=True)
            compare_losses(ours, theirs)
        if args.minutes:
            useful_time(pairs[0], args.minutes)


main()
