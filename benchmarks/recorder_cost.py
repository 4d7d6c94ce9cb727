"""What recording costs a worker: `begin` plus `finish`, with real tensors and the search for the call site.

python benchmarks/recorder_cost.py
"""

import statistics
import time

import torch

from closeranks.recorder import Recorder

ROUNDS, OPERATIONS = 25, 4000


def inside_torch():
    """A function that calls `then` under `depth` frames which count as torch's."""
    scope = {"__name__": "torch.layers"}
    source = "def call(then, depth):\n    return call(then, depth - 1) if depth > 1 else then()"
    exec(compile(source, "torch/layers.py", "exec"), scope)
    return scope["call"]


def microseconds(depths, inputs, outputs):
    recorder = Recorder()
    scope = {
        "__name__": "closeranks.backend",
        "recorder": recorder,
        "group": recorder.declare_group("1", "dp", range(8)),
        "inputs": inputs,
        "outputs": outputs,
    }
    source = (
        "def issue():\n"
        "    recorder.finish(recorder.begin(group, 'all_reduce', inputs, outputs, reduction='sum'))\n"
        "def skip():\n"
        "    pass"
    )
    exec(compile(source, "closeranks/backend.py", "exec"), scope)
    call = inside_torch()

    def timed(then):
        start = time.perf_counter()
        for depth in depths * (OPERATIONS // len(depths)):
            call(then, depth)  # Fresh frames each time, as in a real step.
        return (time.perf_counter() - start) / OPERATIONS * 1e6

    return statistics.median(timed(scope["issue"]) - timed(scope["skip"]) for _ in range(ROUNDS))


def main():
    part, whole = [torch.zeros(1024, 8)], [torch.zeros(8192, 8)]
    cases = {
        "in place": ([10], part, part),
        "an input and an output": ([10], part, whole),
        "a list of 8 outputs": ([10], part, part * 8),
        "in place, at another depth each time": ([9, 11], part, part),
    }
    for name, case in cases.items():
        print(f"{name:42} {microseconds(*case):5.1f} µs")


if __name__ == "__main__":
    main()
