"""How soon ranks that wait in a symmetric collective are free again, once the agent has named a lost peer.

    python benchmarks/symmetric_release.py [--gpu] [--faults 4]

It runs itself under `closeranks run`, with three ranks. Rank 1 is killed and frozen in turn, while the
others wait for it inside an all-gather. A rank is free when its call has returned and its stream is idle.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS_BETWEEN = 3
SIGNALS = (signal.SIGKILL, signal.SIGSTOP)


def worker(folder, faults):
    import torch
    import torch.distributed as dist

    import closeranks as cr

    job = cr.init(symmetric_memory=True)
    model = cr.replicate(torch.nn.Linear(1, 1).to(job.device), groups=job.groups)
    source = torch.ones(1 << 20, device=job.device)
    output = source.repeat(job.world_size)
    for step in job.steps(STEPS_BETWEEN * faults + 1, state={"model": model}):
        with step:
            number, phase = divmod(step.index, STEPS_BETWEEN)
            mark = folder / f"fault{number}"
            is_faulty = phase == STEPS_BETWEEN - 1 and step.attempt == 0
            if is_faulty and job.rank == 1 and not mark.exists():
                time.sleep(0.2)
                mark.touch()
                os.kill(os.getpid(), SIGNALS[number % 2])
            dist.all_gather_into_tensor(output, source, group=job.groups.dp)
            if job.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            if is_faulty and job.rank != 1:
                (folder / f"free{number}-{job.rank}").write_text(str(time.time()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="the ranks share one")
    parser.add_argument("--faults", type=int, default=4)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        worker(arguments.worker, arguments.faults)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-m", "closeranks", "run", "--nproc-per-node=3", f"--run-dir={folder}/run"]
        command += ["--spares=2", "--start-method=forkserver", "--heartbeat-timeout=1"]
        command += ["--share-gpu"] * arguments.gpu
        command += [__file__, f"--worker={folder}", f"--faults={arguments.faults}"]
        hidden = {} if arguments.gpu else {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(command, check=True, env=os.environ | hidden, stdout=sys.stderr)
        events = map(json.loads, (folder / "run" / "events.jsonl").read_text().splitlines())
        print("| Fault | From the agent's word until the last rank is free, ms |\n|---|---|")
        for number, fault in enumerate(event for event in events if event["event"] == "fault"):
            free = max(float(path.read_text()) for path in folder.glob(f"free{number}-*"))
            print(f"| {SIGNALS[number % 2].name} | {(free - fault['time']) * 1e3:.1f} |")


if __name__ == "__main__":
    main()
