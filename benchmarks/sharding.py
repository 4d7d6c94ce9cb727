"""What snapshots cost and what they buy, beside stock FSDP2 with and without `dcp.async_save`.

    python benchmarks/sharding.py cpu|cuda|small [--ranks N]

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
WARM_UP = 4


def run(contender, size, ranks, folder):
    """Returns the logged events, by name."""
    folder.mkdir(parents=True)
    if contender == "stock":
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
    else:
        launcher = ["closeranks", "run", "--spares=1", f"--run-dir={folder / 'run'}"]
    command = [
        sys.executable,
        "-m",
        *launcher,
        f"--nproc-per-node={ranks}",
        WORKLOAD,
        contender,
        folder,
        size,
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)
    if result.returncode:
        sys.exit(f"{contender} failed:\n{result.stdout}{result.stderr}")
    events = {}
    for line in (folder / "log.jsonl").read_text().splitlines():
        event = json.loads(line)
        events.setdefault(event["event"], []).append(event)
    return events


def durations(events):
    return [after["time"] - before["time"] for before, after in pairwise(events)]


def report(stock, ours):
    sizes = ours["sizes"][0]
    shard, memory = sizes["shard"], ours["memory"][0]
    print(f"{sizes['parameters'] / 1e6:.1f}M parameters, a shard of {shard / 1e6:.0f} MB")
    plain = median(durations(stock["step"][WARM_UP - 1 :]))
    timed = ours["step"][WARM_UP:]
    for name, seconds in [
        ("stock FSDP2", plain),
        ("stock FSDP2, dcp.async_save on every step", mean(durations(stock["saving step"]))),
        ("closeranks, snapshots off", median(durations(ours["bare step"]))),
        ("closeranks, a snapshot on every step", median(durations(timed))),
    ]:
        print(f"  {name:45} {seconds * 1e3:8.1f} ms a step  {seconds / plain - 1:+8.1%}")
    spent = {
        name: median(after["spent"][name] - before["spent"][name] for before, after in pairwise(timed))
        for name in timed[0]["spent"]
    }
    print("  CPU time of a snapshot: " + ", ".join(f"{name} {s * 1e3:.1f} ms" for name, s in spent.items()))
    for how, memcpy in memory["memcpys"].items():
        print(f"  {sum(spent.values()) / memcpy:.2f} times a memcpy {how} ({memcpy * 1e3:.1f} ms)")
    print(f"  host memory: {memory['held'] / shard:.2f} times the shard")
    if peak := sizes["device_peak"]:
        print(f"  device memory: {peak / 1e6:.0f} MB, stock {stock['sizes'][0]['device_peak'] / 1e6:.0f} MB")
    for event, what in [("restored", "a step begins"), ("stepped", "that step ends")]:
        slow, fast = (events[event][0]["time"] - events["killed"][0]["time"] for events in (stock, ours))
        print(
            f"  SIGKILL until {what}: torchrun {slow:.2f} s, closeranks {fast:.2f} s, {slow / fast:.1f} times"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["cpu", "cuda", "small"])
    parser.add_argument("--ranks", type=int, help="2 on the CPU and 1 on a GPU, unless given")
    parser.add_argument("--folder", type=Path, help="keep the logs and the checkpoint in this new folder")
    options = parser.parse_args()
    ranks = options.ranks or (1 if options.size == "cuda" else 2)
    with tempfile.TemporaryDirectory() as name:
        folder = options.folder or Path(name)
        ours, stock = (run(who, options.size, ranks, folder / who) for who in ("closeranks", "stock"))
        report(stock, ours)
        for line in (folder / "closeranks" / "run" / "events.jsonl").read_text().splitlines():
            if phases := json.loads(line).get("phases"):
                print("  the newcomer spent: " + ", ".join(f"{k} {s:.2f} s" for k, s in phases.items()))


if __name__ == "__main__":
    main()
