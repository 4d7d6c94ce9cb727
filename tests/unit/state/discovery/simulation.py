"""Runs a script in this process against `ProtectedState`, with a loop that goes back where a test says."""

import runpy
import sys
from contextlib import contextmanager
from types import ModuleType

import msgspec
import torch

from closeranks.state import codec
from closeranks.state.discovery import Finder
from closeranks.state.discovery.scope import Reach, Scope
from closeranks.state.protected import ProtectedState, SmallState
from tests.support import loops

CPU = torch.device("cpu")


class FaultError(Exception):
    pass


class Step:
    __module__ = "closeranks.simulated"

    def __init__(self, index):
        self.index = index
        self.is_spoiled = False

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.is_spoiled = kind is FaultError
        return self.is_spoiled


class WithoutTests(Scope):
    def _classify(self, name, file):
        is_ours = (
            name.partition(".")[0] in ("tests", "loop_kit", "conftest")
            or "/tests/" in file
            or "/bin/" in file
        )
        return Reach.SERVICE if is_ours and name != "__main__" else super()._classify(name, file)


class Snapshot:
    """It shares nothing with the process that took it."""

    def __init__(self, step, state, *, is_last):
        self.step = step
        small = state.small(is_last=is_last)
        self.unrestorable = small.unrestorable
        self.early_problem = state.finder.early_problem()
        outline, tensors = state.bulk()
        self.data = msgspec.msgpack.encode((small, outline))
        self.tensors = [tensor.clone() for tensor in tensors]
        self.size = len(self.data) + sum(tensor.nbytes for tensor in tensors)

    def restore(self, state):
        assert not self.unrestorable, self.unrestorable
        small, outline = msgspec.msgpack.decode(self.data, type=tuple[SmallState, codec.Outline])
        state.forget_gradients()
        room = state.room_for(outline)
        for tensor, saved in zip(room, self.tensors, strict=True):
            tensor.copy_(saved)
        state.restore_bulk(outline, room)
        state.go_to(self.step, small)
        state.make_exact(small)


class Job:
    """`start` is a snapshot for a newcomer. `faults` maps (step, point) to the step to go back to."""

    rank = 0

    def __init__(self, start=None, faults=None, generation=""):
        self.snapshots = {}
        self.results = None
        self.state = None
        self.finder = Finder(CPU, generation=generation)
        self.finder.scope = WithoutTests()
        self._start = start
        self._faults = dict(faults or {})
        self._back_to = None
        self._loops = 0

    def steps(self, count, state=None):
        self.finder.note_caller()
        self._loops += 1
        return self._run(count, state or {}, 100 * (self._loops - 1))

    def _run(self, count, declared, first):
        """A generator, as `Job._run` is."""
        self.state = state = ProtectedState(declared, None, [], device=CPU, world_size=1, finder=self.finder)
        index = first
        if self._start is not None and self._start.step >= first + 100:
            return
        if self._start is not None and self._start.step >= first:
            self._start.restore(state)
            index = self._start.step
        while True:
            if index not in self.snapshots:
                self.snapshots[index] = Snapshot(index, state, is_last=index == first + count)
            if index == first + count:
                return
            step = Step(index)
            yield step
            index = self._back_to if step.is_spoiled else index + 1
            if step.is_spoiled:
                self.snapshots[index].restore(state)

    def point(self, step, name):
        if (step.index, name) in self._faults:
            self._back_to = self._faults.pop((step.index, name))
            raise FaultError

    def finish(self, **results):
        assert not self._faults
        self.results = {name: loops.spelled(value) for name, value in results.items()}


def batch(step):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(step.index))
    return x, x.sum(1, keepdim=True).sin()


@contextmanager
def _as_a_fresh_process(folder, job):
    kit = ModuleType("loop_kit")
    vars(kit).update(
        job=job, batch=batch, point=job.point, finish=job.finish, replicate=lambda module: module
    )
    sys.modules["loop_kit"] = kit
    sys.path[:0] = [str(folder), str(folder / "site-packages")]
    try:
        yield
    finally:
        del sys.path[:2]
        for name in ("loop_kit", "beside", "lazy", "in_house"):
            sys.modules.pop(name, None)
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
        torch.set_grad_enabled(True)


def run(folder, text, **options):
    job = Job(**options)
    script = loops.write(folder, text)
    with _as_a_fresh_process(folder, job):
        runpy.run_path(str(script), run_name="__main__")
    return job


def check(folder, text, starts, faults):
    """A newcomer from each of `starts`, and a survivor of all `faults`, must end as a calm run does."""
    calm = run(folder, text)
    assert calm.results is not None
    for start in starts:
        assert run(folder, text, start=calm.snapshots[start]).results == calm.results, (
            f"a newcomer at {start}"
        )
    assert run(folder, text, faults=faults).results == calm.results, "a survivor"
    return calm
