"""A rank's way back to a boundary: after a fault, in a new term, or by a vote, in the same one."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist
from msgspec.structs import replace

from closeranks._compat.ddp import forget_backward
from closeranks._compat.default_group import default_group
from closeranks._compat.fsdp import forget_iteration
from closeranks._compat.nccl import is_a_thread_in_doubt
from closeranks.backend.errors import FaultError
from closeranks.backend.peer_sockets import PeerSockets
from closeranks.checkpoint import DamagedError
from closeranks.checkpoint.errors import LaterLoopError
from closeranks.control.records import Records
from closeranks.control.seat_memory import BATCHES, RECORDS
from closeranks.membership.messages import Plan, RankReport, Running, Source
from closeranks.membership.planning import attempt_of, repeating
from closeranks.program.folder import generation
from closeranks.recorder import COMMIT
from closeranks.snapshot.manager import Comparison, Snapshots
from closeranks.snapshot.mirror import Mirror, buddies_of
from closeranks.snapshot.schema import DamagedSnapshotError
from closeranks.snapshot.store import SnapshotStore
from closeranks.snapshot.surroundings import restore_loop_end
from closeranks.state import UnrestorableError
from closeranks.state.data.feed import Feed
from closeranks.state.data.ledger import Ledger
from closeranks.state.data.position import ReplayError
from closeranks.state.discovery.background import background
from closeranks.state.protected import SmallState
from closeranks.state.replicas import Replicas
from closeranks.training.checks import Checks
from closeranks.training.config import LoopConfig
from closeranks.training.findings import Findings
from closeranks.training.flips import Flips
from closeranks.training.loop import Loop
from closeranks.training.reload import adopt_settings, misfit
from closeranks.training.seat import Seat
from closeranks.training.vote import Ballot, DisagreementError, VoteFlags, VoteKind, announce, vote


class _Stopwatch:
    def __init__(self, started: float) -> None:
        self.phases: dict[str, float] = {}
        self._last = started

    def lap(self, phase: str) -> None:
        now = time.monotonic()
        self.phases[phase] = self.phases.get(phase, 0.0) + now - self._last
        self._last = now


class Recovery:
    """`RecoverableLoop` calls this between steps. It holds what outlives the worker, and casts the votes."""

    def __init__(self, loop: Loop, seat: Seat, config: LoopConfig, earlier: "Recovery | None") -> None:
        """`earlier` is that of the script's loop before this one."""
        self.rank = seat.rank
        self.world_size = seat.world_size
        self.is_newcomer: bool = seat.is_replacement if earlier is None else earlier.is_newcomer
        self.is_at_boundary = not self.is_newcomer
        """Whether the state is what an undisturbed run has at the start of the loop's step."""
        self.cut_step: int | None = None
        """The step that the last fault fell into. It gets a snapshot, so the next goes back no further."""
        self._loop = loop
        self._seat = seat
        self._registry = seat.registry
        self._votes: int
        self._store: SnapshotStore
        self._mirror: Mirror | None = None
        self._records: Records
        self._ledger: Ledger
        if earlier is not None:
            self._votes = earlier._votes
            self._records = earlier._records
            self._ledger = earlier._ledger
            self._store = earlier._store
            self._mirror = earlier._mirror
        else:
            self._votes = self._registry.recorder.declare_group("votes", "world", range(seat.world_size))
            self._records = Records(seat.client.borrow(RECORDS))
            self._ledger = Ledger(
                seat.client.borrow(BATCHES), "", lambda: seat.registry.fault is None, seat.end_job
            )
            self._store = SnapshotStore(seat.client.borrow)
            if buddies_of(seat.rank, seat.world_size):
                self._mirror = Mirror(seat.client, self._registry, self._store, seat.rank, seat.world_size)
        for number, cursor in enumerate(loop.state.feed.cursors if loop.state.feed else ()):
            name = f"{generation()} {seat.world_size} {len(loop.state.earlier_loops)} {number}"
            cursor.ledger = self._ledger._replace(name=name)
        replicas = Replicas(loop.state, loop.wrappers)
        self._scanned = None if config.on_nonfinite == "keep" else loop.trained
        self.snapshots: Snapshots = Snapshots(
            loop.state, replicas, self._scanned, self._store, self._mirror, self, config.snapshot_every
        )
        self._inherited: int | None = None
        """The step of the snapshot that an earlier loop has left, to which only newcomers can go back."""
        if earlier is not None:
            self.snapshots.follow(earlier.snapshots)
            self._inherited = self.snapshots.confirmed
        self.flips = Flips(seat, loop.state, replicas, self._store)
        findings = Findings(seat, self.poll, None if earlier is None else earlier.checks.findings)
        self.checks: Checks = Checks(loop.state, loop.trained, config, self._records, findings)

    # Votes, and the rest of what `Snapshots` needs.

    @property
    def sockets(self) -> PeerSockets:
        assert self._seat.sockets is not None
        return self._seat.sockets

    def vote(self, kind: VoteKind, flags: int = 0, attempt: int = 0) -> int:
        """Returns everyone's flags once all have cast the same vote. Raises `FaultError` if the term ends."""
        feed = self._loop.state.feed if kind in (VoteKind.COMMIT, VoteKind.CLOSE) else None
        ballot = self._ballot(kind, attempt, feed)
        recorder = self._registry.recorder
        self._registry.check()
        token = recorder.begin(self._votes, COMMIT)
        try:
            agreed = vote(self.sockets, self.rank, self.world_size, ballot, flags)
        except DisagreementError as error:
            self._seat.end_job(str(error))
        except FaultError:
            recorder.fail(token)
            raise
        recorder.finish(token)
        if feed is not None and agreed & VoteFlags.DATA_DIFFERS:
            self._seat.end_job(feed.disagreement(ballot.step))
        return agreed

    def announce(self, attempt: int) -> None:
        ballot = self._ballot(VoteKind.ENTER, attempt, self._loop.state.feed)
        with suppress(FaultError):  # The step will meet it.
            announce(self.sockets, self.rank, self.world_size, ballot)

    def _ballot(self, kind: VoteKind, attempt: int, feed: Feed | None) -> Ballot:
        return Ballot(kind, self._loop.index, attempt, None if feed is None else feed.agreement)

    def poll(self, bits: int) -> int:
        return self.vote(VoteKind.SNAPSHOT, bits)

    def judge(self, comparison: Comparison) -> None:
        has_run = self.snapshots.confirmed not in (None, self._inherited)
        if comparison.names and has_run and self.snapshots.is_live:
            self._seat.notice(
                f"The replicas of {comparison.names[0]} differ at step {comparison.step}. With "
                "snapshot_every=0 the job cannot go back to see whether the script means that, so if it does "
                "not, suspect the hardware. No rank can stand in for another from here on."
            )
        self.checks.judge(comparison, can_go_back=self.can_go_back)

    @property
    def can_go_back(self) -> bool:
        """Without a newcomer, and so in the same term."""
        return self.snapshots.confirmed not in (None, self._inherited) and not self.snapshots.is_live

    def confirmed(self, step: int, device_seconds: float) -> None:
        self._loop.clock.snapshot_taken(step, device_seconds)

    # Going on.

    def open(self) -> None:
        """A loop opens. When this returns, a loss finds a snapshot, on another host too."""
        index = self._loop.index
        self._ledger.clear()
        if self._scanned is not None:
            self._scanned.begin()
        if self._inherited is None:
            self.snapshots.check_room()
        if self._mirror is not None:
            self._mirror.open(self.sockets, index, self._mirror.safe)
        if index == self._inherited:  # The last loop was left above its block, in a step that had a snapshot.
            self.cut_step = index + 1
        elif not self._loop.is_over:
            self.snapshots.at_boundary(index, is_needed=True)
            if self._inherited is None:
                self.snapshots.mirror_now()
        self.vote(VoteKind.OPEN)

    def take_over(self, step: int) -> None:
        """In place of `open`, for new code. The old code's ranks have left a snapshot of `step`."""
        self.is_at_boundary = False
        self.cut_step = step + 1
        self._find_loop(step, Source.SNAPSHOT)
        with self._restoring(step):
            if problem := misfit(self.snapshots.index_of(step).keys, self._loop.state):
                self._seat.end_job(problem)
            self._arrive(step, self.snapshots.restore(step))
        if self._mirror is not None:
            self._mirror.open(self.sockets, step, step)
        self.vote(VoteKind.OPEN)
        self._loop.clock.start(self._registry.term)
        self.is_at_boundary = True

    def begin_attempt(self) -> int:
        """Returns how often the loop's step was begun before."""
        attempt = attempt_of(self._loop.index, self._records.history.repeats)
        self._records.note_begun(self._loop.index, attempt)
        self.is_at_boundary = False
        return attempt

    def close(self) -> None:
        if self._mirror is not None:
            self._mirror.close()

    # Going back.

    def forget_backward(self) -> None:
        """Drop what a step that ended early has left in DDP, FSDP2 and pipeline schedules."""
        registry = self._registry
        registry.fence(registry.term + 1, "")  # Another thread may still be failing the pending operations.
        was_lenient = registry.lenient
        registry.lenient = True
        forget_iteration()
        self._loop.handshakes.forget()
        for ddp in self._loop.wrappers:
            forget_backward(ddp)
        registry.lenient = was_lenient

    def go_back(self) -> None:
        """Every rank does this at the same boundary, with no fault."""
        step = self.snapshots.confirmed
        assert step is not None
        history = self._records.history
        repeats, _ = repeating(history.repeats, [self._records.begun()], step)
        term, count = history.version
        self._records.note_history(replace(history, repeats=repeats, version=(term, count + 1)))
        self.is_at_boundary = False
        self._ledger.clear()
        forget_iteration()  # An evaluation may have left FSDP2's weights gathered.
        with self._restoring(step):
            self._loop.state.forget_gradients()
            self._arrive(step, self.snapshots.restore(step))
        self.is_at_boundary = True

    def recover(self) -> None:
        """Returns when every rank stands at the start of the plan's step. Another fault starts it again."""
        seat = self._seat
        loop = self._loop
        watch = _Stopwatch(seat.seated_at if self.is_newcomer else time.monotonic())
        if self.is_newcomer:
            watch.lap("set-up")
        loop.clock.flush()
        while True:
            self.is_at_boundary = False
            self.forget_backward()
            loop.checkpoints.abandon()
            plan = seat.ask_for_plan(self._report)
            watch.lap("agreement")
            self._find_loop(plan.step, plan.source)
            try:
                self._follow(plan, watch)
                break
            except FaultError:
                continue
        watch.lap("confirmation")
        self.is_at_boundary = True
        self.is_newcomer = False
        loop.clock.start(plan.term)
        seat.client.send(Running(plan.term, watch.phases, len(loop.state.earlier_loops)))

    def _find_loop(self, step: int, source: Source) -> None:
        """Returns only if that state is of this loop. A damaged one is left for the restore to find."""
        loop = self._loop
        own = len(loop.state.earlier_loops)
        if not own and not self.is_newcomer and self._seat.trial is None:
            return
        try:
            if source is Source.CHECKPOINT:
                ends = loop.checkpoints.resumer.loops_before(step)
            else:
                ends = self.snapshots.index_of(step).small.own.earlier_loops
        except (DamagedError, DamagedSnapshotError):
            return
        if len(ends) > own:
            raise LaterLoopError(ends)
        if len(ends) < own:
            self._seat.leave(f"had left its loop when step {step} had to be repeated")

    def _report(self) -> RankReport:
        self.snapshots.abandon()
        history = self._records.history
        return RankReport(
            is_newcomer=self.is_newcomer,
            snapshots=self.snapshots.balances(),
            live=self.snapshots.live_steps() if self.snapshots.is_live else None,
            mirrored=None if self._mirror is None else self._mirror.safe,
            checkpoint=self._loop.checkpoints.newest(),
            begun=self._records.begun(),
            repeats=history.repeats,
            repeats_version=history.version,
        )

    def _follow(self, plan: Plan, watch: _Stopwatch) -> None:
        seat = self._seat
        seat.begin_term(plan.term)
        watch.lap("communicators")
        if seat.device.type != "cpu":  # Kernels of the old term may still be writing.
            torch.accelerator.synchronize()
            self._prove_device_communicator()
        self._records.note_history(
            replace(self._records.history, repeats=plan.repeats, version=(plan.term, 0))
        )
        self.cut_step = plan.step + plan.repeated - 1
        with self._restoring(plan.step):
            self._loop.state.forget_gradients()
            small = self._restore_bulk(plan)
            watch.lap("state")
            self._arrive(plan.step, small)
            watch.lap("data")
        if self._mirror is not None:
            self._mirror.open(self.sockets, plan.step, plan.mirrored)
        self.checks.agree()
        self.vote(VoteKind.OPEN)

    def _prove_device_communicator(self) -> None:
        """A library that has failed can let calls return without having run; see `_compat.nccl`.

        Where that could not be repaired only a fresh process cures it, and nothing else would notice it.
        """
        if is_a_thread_in_doubt():
            raise RuntimeError(
                "a collective failed on one of its threads, whose later ones cannot be trusted"
            )
        count = torch.ones(1, dtype=torch.int32, device=self._seat.device)
        dist.all_reduce(count, group=default_group())
        if count.item() != self.world_size:
            raise RuntimeError(f"the new communicator counts {count.item()} ranks, not {self.world_size}")

    def _restore_bulk(self, plan: Plan) -> SmallState:
        if plan.source is Source.CHECKPOINT:
            if max(self.snapshots.balances(), default=0) <= plan.step:  # Else the undo log has moved on.
                restore_loop_end(self.rank, plan.step)
            self.snapshots.go_on_from(None, plan.step - 1)
            with self._loop.checkpoints.excused("loading a checkpoint"):
                return self._loop.checkpoints.resumer.load(plan.step)
        self._loop.checkpoints.resumer.loop_was_left = False
        is_live = plan.source is Source.PEER and self.rank in plan.live
        return self.snapshots.restore(plan.step, min(plan.live, default=None), is_live=is_live)

    def _arrive(self, step: int, small: SmallState) -> None:
        if small.unrestorable:
            raise UnrestorableError(f"the job cannot go back to step {step}: {small.unrestorable}")
        self._loop.index = step
        self._loop.state.go_to(step, small)
        self._loop.state.make_exact(small)
        if self._scanned is not None:
            self._scanned.begin()
        if self.snapshots.confirmed is not None:
            self._loop.clock.snapshot_taken(step)
            if self._seat.has_reloaded and (
                news := adopt_settings(self.snapshots.index_of(step).keys, self._loop.state)
            ):
                self._seat.notice(news)

    @contextmanager
    def _restoring(self, step: int) -> Iterator[None]:
        """A damaged source ends the term, and the next plan finds the one before it."""
        self._loop.state.not_found = []
        background.finish()
        try:
            yield
            return
        except (FaultError, torch.AcceleratorError):
            raise
        except DamagedSnapshotError as error:
            self._registry.check()  # What a failed broadcast has left says nothing of the snapshot.
            self._store.discard_damaged(step)
            damage = f"the snapshot of step {step} is damaged: {error}"
        except DamagedError as error:
            if self._loop.checkpoints.newest() == step:
                self._seat.end_job(f"{error}, and it cannot be set aside.")
            damage = str(error)
        except (ReplayError, UnrestorableError) as error:
            self._registry.check()
            self._seat.end_job(str(error))
        except Exception:  # The next newcomer would fail in the same way.
            self._registry.check()
            self._seat.end_job(f"its state could not be restored.\n{traceback.format_exc()}")
        self._registry.break_down(damage, self._registry.term)
        raise FaultError(damage)
