"""What snapshots cost and what they buy, beside stock FSDP2 with and without `dcp.async_save`.

    python benchmarks/sharding.py cpu|cuda|small [--ranks N] [--steps N] [--kills N]

Stock FSDP2 gets its best case for the restart: a checkpoint of the very last step, still in the page cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

WORKLOAD = Path(__file__).with_name("sharding_workload.py")


def run(contender, options, folder, steps, *flags):
    """Returns the logged events. Each has the seconds since the one before it."""
    folder.mkdir(parents=True)
    if contender == "stock":
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher.append(f"--max-restarts={options.kills}")
    else:
        launcher = ["closeranks", "run", "--spares=1", f"--run-dir={folder / 'run'}", *flags]
    script = [WORKLOAD, contender, folder, options.size, str(steps), str(options.kills)]
    command = [sys.executable, "-m", *launcher, f"--nproc-per-node={options.ranks}", *script]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900, check=False)
    if result.returncode:
        sys.exit(f"{contender} failed:\n{result.stdout}{result.stderr}")
    events = read(folder / "log.jsonl")
    for before, event in pairwise(events):
        event["seconds"], event["before"] = event["time"] - before["time"], before
    return events


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def named(events, name):
    return [event for event in events if event["event"] == name]


def seconds(events, name):
    return [event["seconds"] for event in named(events, name)]


def report_steps(stock, ours):
    (sizes,), (memory,) = named(ours, "sizes"), named(ours, "memory")
    print(f"{sizes['parameters'] / 1e6:.1f}M parameters, a shard of {sizes['shard'] / 1e6:.0f} MB")
    plain, bare, full = seconds(stock, "step"), seconds(ours, "bare step"), seconds(ours, "step")
    for name, step in [
        ("stock FSDP2", median(plain)),
        ("stock FSDP2, dcp.async_save on every step", mean(seconds(stock, "saving step")[1:])),
        ("closeranks, no snapshot", median(bare)),
        ("closeranks, a snapshot", median(full)),
    ]:
        print(f"  {name:45} {step * 1e3:8.1f} ms a step  {step / median(plain) - 1:+8.1%}")
    added = median(after - before for before, after in zip(bare, full, strict=True))
    print(f"  a snapshot adds {added * 1e3:.1f} ms to the step before it, {added / median(plain):+.1%}")
    timed = named(ours, "step")
    spent = {
        name: median(event["spent"][name] - event["before"]["spent"][name] for event in timed)
        for name in timed[0]["spent"]
    }
    print("  CPU time of a snapshot: " + ", ".join(f"{name} {s * 1e3:.1f} ms" for name, s in spent.items()))
    for how, memcpy in memory["memcpys"].items():
        print(f"  {sum(spent.values()) / memcpy:.2f} times a memcpy {how} ({memcpy * 1e3:.1f} ms)")
    print(f"  host memory: {memory['held'] / sizes['shard']:.2f} times the shard")
    if peak := sizes["device_peak"]:
        (theirs,) = named(stock, "sizes")
        print(f"  device memory: {peak / 1e6:.0f} MB, stock {theirs['device_peak'] / 1e6:.0f} MB")


def recoveries(events):
    """For each kill, the seconds until each of these moments."""
    moments = {"a step begins": [], "that step ends": [], "two more have ended": []}
    for killed in named(events, "killed"):
        later = [event for event in events if event["time"] > killed["time"]]
        first, _, third, *_ = named(later, "stepped")
        for times, event in zip(moments.values(), (named(later, "restored")[0], first, third), strict=True):
            times.append(event["time"] - killed["time"])
    return moments


def spread(times):
    return f"{median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


def report_recoveries(title, stock, ours, folder):
    print(f"{title}, from SIGKILL until")
    for (what, slow), fast in zip(recoveries(stock).items(), recoveries(ours).values(), strict=True):
        ratio = median(slow) / median(fast)
        print(f"  {what}: torchrun {spread(slow)}, closeranks {spread(fast)}, {ratio:.1f} times")
    phases = [event["phases"] for event in named(read(folder / "run" / "events.jsonl"), "recovered")]
    print(
        "  the newcomer spent: " + ", ".join(f"{k} {median(p[k] for p in phases):.2f} s" for k in phases[0])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["cpu", "cuda", "small"])
    parser.add_argument("--ranks", type=int, help="2 on the CPU and 1 on a GPU, unless given")
    parser.add_argument("--steps", type=int, default=20, help="how many of each kind are timed")
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the logs and the checkpoint in this new folder")
    options = parser.parse_args()
    options.ranks = options.ranks or (1 if options.size == "cuda" else 2)
    with tempfile.TemporaryDirectory() as name:
        folder = options.folder or Path(name)
        ours, stock = (run(who, options, folder / who, options.steps) for who in ("closeranks", "stock"))
        report_steps(stock, ours)
        report_recoveries("With a spare", stock, ours, folder / "closeranks")
        if options.size == "cuda":
            ready = run("closeranks", options, folder / "ready", 0, "--share-gpu")
            report_recoveries("With a spare that has a device already", stock, ready, folder / "ready")


if __name__ == "__main__":
    main()
