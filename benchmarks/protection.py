"""What all protection adds to a healthy step on a GPU, and how much work is at risk, beside stock torch.

    python benchmarks/protection.py llama llama-full llama-replicated gpt2

Each case runs the same script twice, with `--backend stock` and without. The jobs start together, to share
the time of their imports, and then take the GPU in turn. Needs transformers; no weights are downloaded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

WORKLOAD = Path(__file__).with_name("protection_workload.py")
LLAMA = ["llama", "--tokens=16384", "--steps=45", "--warm-up=25"]
CASES = {
    "llama": (1, LLAMA),
    "llama-full": (1, [*LLAMA, "--fill"]),
    "llama-replicated": (2, ["llama", "--tokens=2048", "--steps=8", "--replicate"]),
    "gpt2": (1, ["gpt2", "--tokens=7424", "--steps=150", "--replicate"]),
}


def start(stack, ranks, arguments, *flags):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    command = [sys.executable, "-m", "closeranks", "run", f"--nproc-per-node={ranks}", "--spares=0", *flags]
    command += ["--share-gpu"] * (ranks > 1)
    process = subprocess.Popen([*command, WORKLOAD, folder, *arguments])
    stack.callback(process.terminate)
    return process, folder


def finish(process, folder, peak=0):
    (folder / "peak").write_text(str(peak))
    (folder / "go").touch()
    if process.wait():
        sys.exit("a job failed")
    return json.loads((folder / "result.json").read_text())


parser = argparse.ArgumentParser()
parser.add_argument("cases", nargs="+", choices=CASES)
args = parser.parse_args()
with ExitStack() as stack:
    ours = {name: start(stack, *CASES[name]) for name in args.cases}
    peers = {name.removesuffix("-full"): None for name in args.cases}
    peers = {
        name: start(stack, CASES[name][0], [*CASES[name][1], "--stock"], "--backend=stock") for name in peers
    }
    stock = {name: finish(*job) for name, job in peers.items()}
    for name, job in ours.items():
        peer = stock[name.removesuffix("-full")]
        result = finish(*job, peer["peak"])
        steps, seconds = result["warm_up"]
        as_many = peer["warm_up"][1] + (steps - peer["warm_up"][0]) * peer["step"]
        print(
            f"{name}: {result['step'] * 1e3:.1f} ms a step, stock {peer['step'] * 1e3:.1f} ms "
            f"({result['step'] / peer['step'] - 1:+.2%}); {result['snapshots']} snapshots in "
            f"{result['steps']} steps, at most "
            f"{result['at_risk']:.1f} s at risk; {result['free'] / 1e9:.1f} GB of the device free\n"
            f"  warm-up: {steps} steps in {seconds:.1f} s, stock {as_many:.1f} s; at most "
            f"{result['at_risk_in_warm_up']:.1f} s at risk",
            flush=True,
        )
        checks = result["checks"]
        parts = ", ".join(f"{part} {seconds * 1e3:.3f} ms" for part, seconds in checks.items())
        print(f"  integrity checks: {sum(checks.values()) / peer['step']:.3%} of a step ({parts})")
        print("  ms:", result["spans"], "\n  stock:", peer["spans"], flush=True)
