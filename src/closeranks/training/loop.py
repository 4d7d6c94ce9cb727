"""The step loop where nothing recovers: under torchrun, with `--backend stock`, or alone.

It checks the script as the recoverable loop does, and gives the same results.
"""

import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from closeranks._compat.ddp import expect_buffer_broadcast, overwritten_buffers
from closeranks._compat.default_group import default_group
from closeranks._compat.pipelines import Handshakes
from closeranks.checkpoint.errors import LaterLoopError
from closeranks.checkpoint.manager import POLL_BITS, STOPPED, CheckpointManager
from closeranks.checkpoint.stopping import fail_at_exit
from closeranks.control.client import connect
from closeranks.control.messages import Notice
from closeranks.control.timing import Activity, StepClock
from closeranks.files import journal, outputs, removals
from closeranks.recorder import Recorder
from closeranks.state import UnrestorableError
from closeranks.state.protected import ProtectedState, SmallState
from closeranks.state.trained import TrainedState
from closeranks.training.config import LoopConfig
from closeranks.training.exits import check_bytecode, was_left_on_purpose
from closeranks.training.periodic_scan import NonFiniteError, PeriodicScan
from closeranks.training.skipping import Skip
from closeranks.training.step import Step
from closeranks.training.transaction import Event, Phase, Transaction
from closeranks.training.updates import UpdateWatch

_CHECKED_STEPS = 2
"""State that cannot be restored is refused after these, when it costs nothing. Later, only a fault stops."""


class Loop:
    """`Job.steps` makes one, and iterates `run`. It drives a `Transaction` for each step."""

    def __init__(
        self,
        state: ProtectedState,
        wrappers: Sequence[DistributedDataParallel],
        count: int | None,
        recorder: Recorder | None,
        config: LoopConfig,
    ) -> None:
        check_bytecode()
        self.state = state
        self.wrappers = wrappers
        state.steps = count
        self.sequence = config.sequence
        state.earlier_loops = self.sequence.ends
        self.index = self.first_step
        """The step that is running, or comes next, counted through all the script's loops."""
        self.transaction: Transaction | None = None
        """None between two steps."""
        self.is_running = False
        self.has_ended = False
        self.is_paused = False
        self.checkpoints = CheckpointManager(state, config, self.poll_checkpoints, say)
        self.clock = StepClock(client.send if (client := connect()) else None)
        self.handshakes = Handshakes(self._trial_run)
        self.updates = UpdateWatch(state, wrappers, self.before_update, self.after_update)
        self.trained = TrainedState(state)
        self._on_nonfinite = config.on_nonfinite
        self._scan: PeriodicScan | None = None
        self._recorder = recorder
        self._until = config.until
        self._checks_left = _CHECKED_STEPS if state.finder is not None else 0

    @property
    def first_step(self) -> int:
        return sum(end.steps for end in self.state.earlier_loops)

    def run(self) -> Generator[Step, None, None]:
        with ExitStack() as hooks:
            self.updates.open(hooks)
            for ddp in self.wrappers:  # As a step does. A replacement or a resume may run none.
                expect_buffer_broadcast(ddp)
            self.is_running = True
            hooks.callback(setattr, self, "is_running", False)
            hooks.enter_context(self.handshakes.watching())
            hooks.enter_context(outputs.in_loop())
            self.checkpoints.open(hooks)
            if self.state.feed is not None:
                hooks.callback(self.state.feed.close)
            try:
                self.open(hooks)
                removals.forget()
                self.sequence.has_resumed |= self.index != self.first_step
                while (step := self.next_step()) is not None:
                    transaction = self.transaction
                    assert transaction is not None
                    try:
                        yield step
                    except GeneratorExit:
                        # After an exception the process is on its way out, and its agent sees how it ends.
                        if not (transaction.allows(Event.BREAK) and was_left_on_purpose()):
                            journal.note_failure()
                            raise
                        self.end(transaction, Event.BREAK)
                        self.break_off(transaction)
                        break
                    self.end(transaction, Event.END)
                    self._check_state(transaction)
            except LaterLoopError as later:
                self.sequence.aim_at(later.ends)
        if is_passed := self.sequence.is_behind:
            self.sequence.pass_loop(self.state)
        else:
            self.sequence.note_end(self.state, self.index - self.first_step)
        self.has_ended = True
        self.begin_stretch(is_passed=is_passed)

    def begin_stretch(self, *, is_passed: bool) -> None:
        """The code after the loop comes next. If the loop `is_passed`, that code has run before."""
        if is_passed:
            self.sequence.divert_writes()

    def _check_state(self, transaction: Transaction) -> None:
        if transaction.phase is Phase.DONE and (
            mistake := journal.mistake(is_repeated=transaction.attempt > 0)
        ):
            self.refuse(mistake)
        if self._checks_left and transaction.phase is Phase.DONE:
            self._checks_left -= 1
            assert self.state.finder is not None
            if problem := self.state.problem() or self.state.finder.early_problem():
                self.refuse(f"the script could not be brought back after a fault: {problem}")

    def refuse(self, reason: str) -> None:
        raise UnrestorableError(reason)

    def open(self, hooks: ExitStack) -> None:
        """`hooks` is unwound when the loop ends."""
        self.state.read_values()
        self.sequence.check_arrived()
        self.index = self.checkpoints.resume() or self.index
        if self._on_nonfinite != "keep":
            poll = None if self.checkpoints.folder is None else self.poll_checkpoints
            self._scan = PeriodicScan(self.trained, self.index, poll)
        self.clock.start(0)

    @property
    def is_over(self) -> bool:
        if self.checkpoints.resumer.loop_was_left or (self._until is not None and self._until()):
            return True
        feed = self.state.feed
        count = self.state.steps if feed is None or feed.steps is None else feed.steps
        return count is not None and self.index - self.first_step >= count

    def next_step(self) -> Step | None:
        """Do what is due at this boundary, and begin the next step, if there is one."""
        checkpoints = self.checkpoints
        self._scan_if_due(is_last=self.is_over)
        with self.clock.spent(Activity.CHECKPOINT):
            must_stop = False
            if self.is_over:
                checkpoints.finish(self.index, self.state.small)
            elif checkpoints.folder is not None:
                must_stop = bool(self.poll_checkpoints(checkpoints.was_told_to_stop))
                checkpoints.between_steps(self.index, self._scanned_state, stop=must_stop)
        if not self.is_over and not must_stop:
            return self.begin(0)
        self.clock.stop()
        if must_stop:
            raise SystemExit(STOPPED)
        return None

    def _scan_if_due(self, *, is_last: bool) -> None:
        try:
            if self._scan is not None and is_last:
                self._scan.check_now(self.index)
            elif self._scan is not None:
                self._scan.at_boundary(self.index)
        except NonFiniteError:
            self.checkpoints.finish(self.index, None)  # The save under way is of a good step.
            raise

    def _scanned_state(self) -> SmallState:
        if self._scan is not None:
            self._scan.check_now(self.index)
        return self.state.small()

    def poll_checkpoints(self, bits: int) -> int:
        """The bitwise or of every rank's `bits`."""
        flags = torch.tensor([bits >> n & 1 for n in range(POLL_BITS)], dtype=torch.uint8, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, group=default_group())
        return sum(flag << n for n, flag in enumerate(flags.tolist()))

    def begin(self, attempt: int) -> Step:
        if self._recorder is not None:
            self._recorder.enter_step(self.index, attempt)
        for ddp in self.wrappers:
            expect_buffer_broadcast(ddp)
        self.updates.forget()
        self.updates.skipper.begin(self.skip())
        epoch = 0
        batches = None
        if self.state.feed is not None:
            with self.clock.spent(Activity.DATA):
                draw = self.state.feed.draw(self.index - self.first_step)
            epoch = draw.epoch
            batches = draw.batches
        self.transaction = Transaction(self.index, attempt)
        return Step(self, self.transaction, self.index - self.first_step, epoch, batches)

    def skip(self) -> Skip:
        """Whether the next step is to update nothing."""
        return Skip.IF_NONFINITE if self._on_nonfinite == "skip" else Skip.NO

    def apply(self, transaction: Transaction, event: Event) -> None:
        transaction.apply(event)

    def enter(self, transaction: Transaction) -> None:
        self.apply(transaction, Event.ENTER)

    def before_update(self, *, is_declared: bool, has_closure: bool) -> None:
        transaction = self.transaction
        if is_declared and (transaction is None or not transaction.is_inside):
            raise RuntimeError(
                "an optimizer in state= stepped outside `with step:`. Write "
                "`for step in job.steps(...):` and, inside it, `with step:` around the step's work."
            )
        if not has_closure and self.commits_before_update:
            self.after_update()

    @property
    def commits_before_update(self) -> bool:
        return True

    def after_update(self) -> None:
        transaction = self.transaction
        if transaction is not None and transaction.is_inside and not self.is_paused:
            self.commit(transaction)

    def commit(self, transaction: Transaction) -> None:
        if transaction.phase is not Phase.COMMITTED:
            self.apply(transaction, Event.COMMIT)

    def leave(self, transaction: Transaction, error: BaseException | None) -> bool:
        if error is None or transaction.phase is Phase.OPEN:  # With no recovery, a step may be skipped.
            self.commit(transaction)
        self.apply(transaction, Event.LEAVE if error is None else Event.RAISE)
        return False

    def end(self, transaction: Transaction, event: Event) -> None:
        has_run = transaction.phase is not Phase.ABOVE
        self.apply(transaction, event)
        self.transaction = None
        if transaction.phase is Phase.DONE and has_run:
            if (
                self.updates.skipper.has_skipped
                and self.skip() is Skip.IF_NONFINITE
                and not default_group().rank()
            ):
                say(f"The gradients of step {self.index} were not finite, so its batch is skipped.")
            self.clock.end_step(self.index, transaction.attempt)
            self.index += 1

    def break_off(self, transaction: Transaction) -> None:
        """The script has left the loop, by `break` or `return`."""
        try:
            self._scan_if_due(is_last=True)
            self.checkpoints.leave(self.index, self.state.small)
        except NonFiniteError as error:  # Python would ignore it here.
            say(str(error))
            fail_at_exit()
        self.clock.stop()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """It leaves no trace in the generators, nor in the buffers that DDP's broadcast overwrites.

        So training goes on in the same way however often the script evaluates.
        """
        buffers = (buffer for ddp in self.wrappers for buffer in overwritten_buffers(ddp))
        with self.clock.spent(Activity.PAUSE), self._leaving_no_trace(buffers):
            self.is_paused = True
            try:
                yield
            finally:
                self.is_paused = False

    @contextmanager
    def _trial_run(self, stages: list[nn.Module]) -> Iterator[None]:
        """A pipeline learns its shapes again after each recovery, so that must not show in the results."""
        with self._leaving_no_trace(buffer for stage in stages for buffer in stage.buffers()):
            yield

    @contextmanager
    def _leaving_no_trace(self, changing: Iterable[Tensor]) -> Iterator[None]:
        chance = self.state.chance()
        buffers = [(buffer, buffer.clone()) for buffer in changing]
        try:
            yield
        finally:
            self.state.restore_chance(*chance)
            for buffer, saved in buffers:
                buffer.data.copy_(saved)
            for ddp in self.wrappers:
                expect_buffer_broadcast(ddp)


def say(text: str) -> None:
    if (client := connect()) is not None:
        client.send(Notice(text))
    else:
        print(f"closeranks: {text}", file=sys.stderr, flush=True)
