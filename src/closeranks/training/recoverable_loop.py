"""The step loop that outlives a fault, by going back to a boundary that is known to be right.

Nothing is undone in place and nothing is assumed. Whatever a fault cuts short, in the block, in a pause or
below the block, the attempt is aborted, and every rank goes back to the newest snapshot that all have whole.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from torch.nn.parallel import DistributedDataParallel

from closeranks.backend.errors import FaultError
from closeranks.checkpoint.manager import STOPPED
from closeranks.control import environment
from closeranks.control.messages import Vacate
from closeranks.control.timing import Activity
from closeranks.files import handles, journal
from closeranks.membership.messages import Closed, Running, Yield, Yielded
from closeranks.snapshot.surroundings import keep_at_loop_end
from closeranks.state.digests import DigestLog
from closeranks.state.discovery.background import background
from closeranks.state.protected import ProtectedState, SmallState
from closeranks.training import chaos, resize
from closeranks.training.config import LoopConfig
from closeranks.training.file_guard import diverted_writes
from closeranks.training.findings import GoBack
from closeranks.training.loop import Loop
from closeranks.training.recovery import Recovery
from closeranks.training.seat import Seat
from closeranks.training.skipping import Skip
from closeranks.training.step import Step
from closeranks.training.transaction import Event, OnFailure, Phase, Transaction
from closeranks.training.vote import VoteFlags, VoteKind

_CURE = "Use more hosts, or pass snapshot_every=0 and checkpoint_dir= to job.steps, to recover from disk."


class RecoverableLoop(Loop):
    """`Job.steps` makes one under `closeranks run`. It says when to vote, to snapshot and to go back."""

    def __init__(
        self,
        state: ProtectedState,
        wrappers: Sequence[DistributedDataParallel],
        count: int | None,
        seat: Seat,
        config: LoopConfig,
        earlier: Loop | None = None,
    ) -> None:
        super().__init__(state, wrappers, count, seat.registry.recorder, config)
        self._seat = seat
        self._registry = seat.registry
        before = earlier._recovery if isinstance(earlier, RecoverableLoop) else None
        self._recovery: Recovery = Recovery(self, seat, config, before)
        self._snapshots = self._recovery.snapshots
        self._checks = self._recovery.checks
        self._chaos = chaos.Chaos(seat.rank, seat.world_size)
        folder = os.environ.get(environment.DIGEST_DIR)
        self._digests = DigestLog(Path(folder), seat.rank) if folder else None
        self._agreed = 0
        """The flags of the last commit."""
        self._failures = 0
        """How many collectives had failed when this attempt began."""

    def open(self, hooks: ExitStack) -> None:
        self._seat.keep_set_up()
        self._seat.client.effects = (FaultError,)
        self.state.read_values()
        self._registry.is_in_loop = True
        self._configure_collectives()
        hooks.callback(self._let_go)
        hooks.callback(self._recovery.close)
        self._checks.open(hooks, self._seat)
        self._recovery.flips.open(hooks)
        hooks.enter_context(diverted_writes(self._is_spoiled, lambda: None))
        background.open(self.checkpoints.excused, self._seat.timeout.total_seconds())
        hooks.callback(background.close)
        self.sequence.check_arrived()
        if self._recovery.is_newcomer:
            self._checks_left = 0
            return
        # If the opening vote passed anywhere, the job recovers. If not, the agent ends it.
        with suppress(FaultError), self._needing_memory():
            if (trial := self._seat.trial) is not None:
                self._recovery.take_over(trial.step)
            else:
                self.index = resize.resume(self, self._seat) or self.index
                self.clock.start(self._registry.term)
                self._recovery.open()
            self._seat.client.send(Running(self._registry.term, loop=len(self.state.earlier_loops)))

    def begin_stretch(self, *, is_passed: bool) -> None:
        set_up = self._seat.set_up
        if not is_passed:
            set_up.forget_later_stretches()
        set_up.begin()
        super().begin_stretch(is_passed=is_passed)

    def refuse(self, reason: str) -> None:
        self._seat.end_job(reason)

    def _let_go(self) -> None:
        self.transaction = None
        self._configure_collectives()
        self._registry.is_in_loop = False

    def poll_checkpoints(self, bits: int) -> int:
        return self._recovery.vote(VoteKind.CHECKPOINT, bits)

    # Between two steps.

    def next_step(self) -> Step | None:
        while True:
            try:
                with self._needing_memory():
                    return self._next_step()
            except GoBack:
                self._agreed = 0
                self.checkpoints.abandon()
                with suppress(FaultError):
                    self._recovery.go_back()
            except FaultError:
                self._agreed = 0
                self._recovery.recover()

    def _next_step(self) -> Step | None:
        """Raises `FaultError` unless the last attempt, and so this boundary, was untouched by any fault."""
        if not self._recovery.is_at_boundary:
            raise FaultError("the state is not that of a boundary")
        if self._checks.must_repeat():
            self._agreed = 0
            self._recovery.go_back()
        if self._seat.trial is not None and self.index > self._seat.trial.step:
            self._seat.pass_trial()
        if self.is_over or self._agreed & VoteFlags.STOP:
            self._close(is_stop=not self.is_over)
            if not self.is_over:
                raise SystemExit(STOPPED)
            return None
        must_yield = bool(self._agreed & VoteFlags.YIELD)
        with self.clock.spent(Activity.SNAPSHOT):
            is_needed = must_yield or self.index == self._recovery.cut_step
            self._snapshots.at_boundary(
                self.index, is_needed=is_needed or self._checks.needs_snapshot(self.index)
            )
            if self._checks.needs_comparison(self.index):
                self._snapshots.compare_now(self.index)
        with self.clock.spent(Activity.CHECKPOINT):
            self.checkpoints.between_steps(self.index, self._compared_state, stop=False)
        self._note_digests()
        if self._checks.findings.is_anyone_condemned:
            self._snapshots.at_boundary(self.index, is_needed=True)
            must_yield = True
        if must_yield:
            self._yield_seat()
        self._registry.check()
        return self.begin(self._recovery.begin_attempt())

    def _compared_state(self) -> SmallState:
        """With a snapshot of the same step, so that no fault needs the disk."""
        self._snapshots.at_boundary(self.index, is_needed=True)
        self._snapshots.compare_now(self.index)
        return self.state.small()

    def _note_digests(self) -> None:
        if self._digests is not None:
            self._digests.write(self.index, self.state)

    def _yield_seat(self) -> None:
        """This boundary is safe wherever the seat goes, so no step is repeated."""
        if self._snapshots.confirmed == self.index:
            self._snapshots.mirror_now()
        else:
            self.checkpoints.finish(self.index, self._compared_state)
        self._recovery.vote(VoteKind.YIELD)
        if reason := self._checks.findings.condemnation:
            self._seat.condemn(reason)
        vacate = self._seat.client.latest(Vacate)
        if vacate and vacate.code and self._checks.findings.is_anyone_condemned:
            pass  # The rank yields again in the next term.
        elif vacate and vacate.code and self._snapshots.confirmed == self.index:
            self._seat.client.send(Yielded(self._registry.term, self.index, vacate.code))
        elif vacate:
            self._seat.leave(vacate.reason)
        elif self._seat.client.latest(Yield):
            self._seat.client.send(Yielded(self._registry.term, self.index, ""))
        self._seat.await_fault()

    def _close(self, *, is_stop: bool = False, is_break: bool = False) -> None:
        self._seat.pass_trial()
        handles.flush_all()
        self._recovery.vote(VoteKind.CLOSE)
        self._snapshots.compare_now(self.index)
        if self.checkpoints.folder is not None:
            keep_at_loop_end(self._seat.rank, self.index)
        with self.clock.spent(Activity.CHECKPOINT):
            if is_stop:
                self.checkpoints.between_steps(self.index, self.state.small, stop=True)
            elif is_break:
                self.checkpoints.leave(self.index, self.state.small)
            else:
                self.checkpoints.finish(self.index, self.state.small)
        self._note_digests()
        self._recovery.vote(VoteKind.CLOSE)
        self.clock.stop()
        has_way_back = self.checkpoints.folder is not None or not self._snapshots.is_live
        self._seat.client.send(Closed(len(self.state.earlier_loops), is_final=is_stop or not has_way_back))

    def break_off(self, transaction: Transaction) -> None:
        """The script cannot be taken back into its loop. So if the job must go back, a newcomer does that."""
        with suppress(FaultError, GoBack):
            if transaction.phase is Phase.DONE:
                self._close(is_break=True)
                return
        if self._snapshots.is_live:  # It may hold the only live state.
            self._recovery.recover()
        self._seat.leave(f"had left the loop when step {transaction.step} had to be repeated")

    @contextmanager
    def _needing_memory(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            self._seat.end_job(f"{error}. {_CURE}")

    # Within a step.

    def begin(self, attempt: int) -> Step:
        self._chaos.step_begins(self.index, attempt)
        journal.step_begins()
        self._failures = self._registry.failures
        can_go_back = self._recovery.can_go_back
        self._checks.begin_step(
            self.index, has_snapshot=can_go_back and self._snapshots.confirmed == self.index
        )
        is_audited = self._checks.audited is not None
        self._recovery.flips.step_begins(self.index, attempt, is_audited=is_audited, can_go_back=can_go_back)
        step = super().begin(attempt)
        self._configure_collectives()
        return step

    def enter(self, transaction: Transaction) -> None:
        super().enter(transaction)
        self._recovery.announce(transaction.attempt)

    def skip(self) -> Skip:
        if self._snapshots.is_live:
            return super().skip()
        return Skip.YES if self._checks.must_skip(self.index) else Skip.NO

    def apply(self, transaction: Transaction, event: Event) -> None:
        transaction.apply(event)
        self._configure_collectives()

    def _configure_collectives(self) -> None:
        transaction = self.transaction
        registry = self._registry
        makes_up = (
            transaction is not None and transaction.on_failure is OnFailure.MAKE_UP and not self.is_paused
        )
        registry.lenient = makes_up
        registry.verified = not makes_up
        registry.is_uncommitted = transaction is not None and not transaction.is_committed

    def _has_seen_failure(self) -> bool:
        return self._registry.failures > self._failures

    def _is_spoiled(self) -> bool:
        """Whether the script may be holding values that are not real."""
        transaction = self.transaction
        return transaction is not None and (transaction.is_aborted or self._has_seen_failure())

    @property
    def commits_before_update(self) -> bool:
        """On a device the host waits for the gradients in the commit. Queued first, the update hides that."""
        return self.state.device.type == "cpu" or self._snapshots.is_live

    def before_update(self, *, is_declared: bool, has_closure: bool) -> None:
        self._snapshots.before_update()
        self._recovery.flips.before_update()
        super().before_update(is_declared=is_declared, has_closure=has_closure)

    def commit(self, transaction: Transaction) -> None:
        if transaction.phase is Phase.COMMITTED:
            return
        if not transaction.is_inside:
            transaction.apply(Event.COMMIT)
        if self.is_paused:
            raise RuntimeError(f"step {transaction.step} cannot commit inside job.pause")
        self._snapshots.before_update()
        self._registry.check()
        self._registry.settle()
        self._chaos.reach(chaos.Moment.BEFORE_VOTE)
        flags = self._checks.flags(self.index + 1)
        if self._seat.client.latest(Vacate) or self._seat.client.latest(Yield):
            flags |= VoteFlags.YIELD
        if self.checkpoints.was_told_to_stop:
            flags |= VoteFlags.STOP
        self._agreed = self._snapshots.vote(partial(self._cast_commit, transaction.attempt, flags))
        self._chaos.reach(chaos.Moment.AFTER_VOTE)
        self.apply(transaction, Event.COMMIT)

    def _cast_commit(self, attempt: int, flags: int, of_snapshots: int) -> int:
        return self._recovery.vote(VoteKind.COMMIT, flags | of_snapshots, attempt)

    def _explains(self, transaction: Transaction, error: BaseException) -> bool:
        """A fault explains any exception before the commit, and after it one that follows a failure."""
        if self._registry.fault is None or not isinstance(error, Exception | SystemExit):
            return False
        return not transaction.is_committed or isinstance(error, FaultError) or self._has_seen_failure()

    def leave(self, transaction: Transaction, error: BaseException | None) -> bool:
        if error is None and transaction.phase is Phase.OPEN:
            try:
                self.commit(transaction)
            except FaultError as fault:
                error = fault
        is_absorbed = error is not None and self._explains(transaction, error)
        if is_absorbed or (error is None and self._has_seen_failure()):
            self.apply(transaction, Event.ABORT)
        self.apply(transaction, Event.LEAVE if error is None or is_absorbed else Event.RAISE)
        if transaction.is_aborted:
            self._recovery.forget_backward()  # The code below the block may use the model.
        return is_absorbed

    def end(self, transaction: Transaction, event: Event) -> None:
        self._chaos.reach(chaos.Moment.END)
        self._registry.settle()
        if self._has_seen_failure() and transaction.allows(Event.ABORT):
            transaction.apply(Event.ABORT)
        self._checks.end_step()
        self._seat.keep_first_step()
        super().end(transaction, event)
        self._recovery.is_at_boundary = transaction.phase is Phase.DONE

    @contextmanager
    def pause(self) -> Iterator[None]:
        transaction = self.transaction
        modes = self.state.modes()
        try:
            with super().pause():
                self._configure_collectives()
                yield
        except (Exception, SystemExit) as error:
            if (
                transaction is None
                or not transaction.allows(Event.ABORT)
                or not self._explains(transaction, error)
            ):
                raise
            self.state.restore_modes(modes)
            transaction.apply(Event.ABORT)
        finally:
            self._configure_collectives()
