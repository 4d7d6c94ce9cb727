"""Time `closeranks check` on megatron-core's installed source, beside only parsing the same files.

pip install --no-deps megatron-core && python benchmarks/checker.py
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from importlib.metadata import distribution

TARGET_S = 3.0
PARSE_ONLY = (
    "import ast, gc, pathlib, sys; gc.disable()\n"
    "for path in pathlib.Path(sys.argv[1]).rglob('*.py'): ast.parse(path.read_bytes())"
)


def timed(*arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return time.perf_counter() - start, done


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    package = distribution("megatron-core")
    root = str(package.locate_file("megatron"))
    checks, parses = [], []
    for _ in range(runs):
        seconds, done = timed("-m", "closeranks", "check", "--json", root)
        checks.append(seconds)
        parses.append(timed("-c", PARSE_ONLY, root)[0])
    report = json.loads(done.stdout)
    print(f"megatron-core {package.version}: {len(report['reads'])} reads in {report['files']} files")
    print(f"closeranks check  {statistics.median(checks):.2f} s (target: under {TARGET_S} s)")
    print(f"ast.parse alone   {statistics.median(parses):.2f} s")
    return statistics.median(checks) >= TARGET_S


if __name__ == "__main__":
    sys.exit(main())
