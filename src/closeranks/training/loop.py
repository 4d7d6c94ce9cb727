"""The step loop where nothing recovers: under torchrun, with `--backend stock`, or alone.

It checks the script as the guarded loop does, and gives the same results.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from closeranks._compat.ddp import expect_buffer_broadcast, overwritten_buffers
from closeranks.recorder import Recorder
from closeranks.state.entries import OptimizerEntry
from closeranks.state.generators import Generators
from closeranks.state.protected import ProtectedState
from closeranks.training.step import Stage, Step


class Loop:
    def __init__(
        self,
        state: ProtectedState,
        wrappers: Sequence[DistributedDataParallel],
        count: int | None,
        recorder: Recorder | None,
    ) -> None:
        self.state, self.wrappers, self.count = state, wrappers, count
        self.index = 0
        """The step that is running, or comes next."""
        self.step: Step | None = None
        self.is_running = False
        self.is_paused = False
        self.stepping: list[OptimizerEntry] = []
        """The optimizers whose `step` is running."""
        self._recorder = recorder

    def run(self) -> Generator[Step, None, None]:
        with ExitStack() as hooks:
            for entry in self.state.optimizers:
                before, after = (
                    torch.compiler.disable(partial(f, entry)) for f in (self._updating, self._updated)
                )
                hooks.enter_context(entry.value.register_step_pre_hook(before))
                hooks.enter_context(entry.value.register_step_post_hook(after))
            self.is_running = True
            hooks.callback(setattr, self, "is_running", False)
            self.open(hooks)
            while self.has_next():
                step = self.step = self.begin()
                try:
                    yield step
                except GeneratorExit:
                    self.break_off(step)
                    raise
                self.check_used(step)
                self.end(step)

    def open(self, hooks: ExitStack) -> None:
        """`hooks` is unwound when the loop ends."""

    def has_next(self) -> bool:
        return self.count is None or self.index < self.count

    def begin(self, attempt: int = 0) -> Step:
        if self._recorder is not None:
            self._recorder.enter_step(self.index, attempt)
        for ddp in self.wrappers:
            expect_buffer_broadcast(ddp)
        self.stepping.clear()
        if self.state.feed is None:
            return Step(self, self.index, attempt, 0, None)
        draw = self.state.feed.draw(self.index)
        return Step(self, self.index, attempt, draw.epoch, draw.batches)

    def _updating(self, entry: OptimizerEntry, *_: Any) -> None:
        step = self.step
        if step is None or (step._stage is not Stage.INSIDE and not step.committed):
            raise RuntimeError(
                "an optimizer in state= stepped outside `with step:`. Write "
                "`for step in job.steps(...):` and, inside it, `with step:` around the step's work."
            )
        self.before_update(step, entry)
        self.stepping.append(entry)

    def before_update(self, step: Step, entry: OptimizerEntry) -> None:
        if not step.committed:
            self.commit(step)

    def _updated(self, entry: OptimizerEntry, *_: Any) -> None:
        entry.steps += 1
        self.stepping.pop()

    def commit(self, step: Step) -> None:
        step.committed = True

    def leave(self, step: Step, error: BaseException | None) -> bool:
        step.committed = step.committed or error is None
        return False

    def check_used(self, step: Step) -> None:
        if step._stage is Stage.YIELDED:
            raise RuntimeError(
                f"step {step.index} ended without `with step:`. Put the step's work inside that block; to "
                "skip a step, `continue` from inside it on every rank."
            )

    def end(self, step: Step) -> None:
        self.index += 1

    def break_off(self, step: Step) -> None:
        """The caller has left the loop, by `break`, `return` or an exception."""

    @contextmanager
    def pause(self, reason: str, site: str) -> Iterator[None]:
        """A pause leaves no trace in the generators, nor in the buffers that DDP's broadcast overwrites.

        So training goes on in the same way whether or not a fault cuts the pause short.
        """
        device = self.state.device
        generators = Generators.capture(device)
        buffers = [(buffer, buffer.clone()) for ddp in self.wrappers for buffer in overwritten_buffers(ddp)]
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False
            generators.restore(device)
            for buffer, saved in buffers:
                buffer.data.copy_(saved)
            for ddp in self.wrappers:
                expect_buffer_broadcast(ddp)
