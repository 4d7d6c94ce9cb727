"""What closeranks and torchft add to a healthy step of about 100 ms.

Each job alternates its own steps with those of stock DDP, so both see the same machine.

    python benchmarks/recovery/overhead.py --torchft-python VENV/bin/python
"""

import argparse
import sys
import tempfile
from statistics import median

from jobs import Job, enter_private_network, wait_until

parser = argparse.ArgumentParser()
parser.add_argument("--torchft-python", default=sys.executable)
parser.add_argument("--contenders", default="closeranks,torchft")
parser.add_argument("--ranks", type=int, default=2)
parser.add_argument("--batch", type=int, default=20, help="Choose it so that a step takes 100 ms.")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--folder")
args = parser.parse_args()
enter_private_network()
with tempfile.TemporaryDirectory() as scratch:
    for contender in args.contenders.split(","):
        arguments = f"--batch={args.batch}", "--beside-stock"
        options = {"ranks": args.ranks, "spares": 0, "peer_python": args.torchft_python}
        with Job(contender, args.folder or scratch, *arguments, **options) as job:
            wait_until(lambda: len(job.steps()) > (args.steps + 10) * args.ranks)
            lines = [line for line in job.steps()[10 * args.ranks :] if "took" in line]
        added, base = (
            median(line["took"] - line["stock"] for line in lines),
            median(line["stock"] for line in lines),
        )
        print(f"{contender}: adds {added * 1e3:.2f} ms to a step of {base * 1e3:.1f} ms ({added / base:.1%})")
