"""When checkpoints are written and published, and who holds their folder.

A save has two stages in the background, neither of which communicates: each rank writes its part, and then
rank 0 writes the indexes. Between two steps the ranks poll each other on how far they are. Rank 0 publishes
straight after a poll in which every rank, still in its seat, has said that it is done, and the next poll
tells the others how that went. A fault abandons the save, and the job makes it up once it runs again.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

import torch.distributed as dist

from closeranks import checkpoint
from closeranks._compat import dcp
from closeranks._compat.default_group import default_group
from closeranks._util.threads import SerialExecutor
from closeranks.checkpoint import file_copies, hold
from closeranks.checkpoint.agreement import Agreement, News
from closeranks.checkpoint.description import settings_of
from closeranks.checkpoint.errors import CheckpointError, HeldError, LaterLoopError, reason_of
from closeranks.checkpoint.folder import Folder
from closeranks.checkpoint.hold import Hold
from closeranks.checkpoint.resume import Resumer
from closeranks.checkpoint.stopping import STOPPED, catching_sigterm, fail_at_exit
from closeranks.checkpoint.storage import DiskStorage
from closeranks.control.checkpoints import job_id, safe_step
from closeranks.control.client import connect
from closeranks.control.messages import LastSave, SavesTo, Site
from closeranks.files import handles, outputs
from closeranks.state.protected import ProtectedState, SmallState

__all__ = ["POLL_BITS", "STOPPED", "CheckpointManager", "CheckpointOptions"]

POLL_BITS = 48
RETRY_SECONDS = (1.0, 3.0)
"""The waits before the last save is tried again."""
_POLL_SECONDS = 0.02
_VISIBLE_SECONDS = 10.0
"""For a file that one host has made to show on the others."""


class CheckpointOptions(Protocol):
    """The keywords of `job.steps` that concern checkpoints."""

    @property
    def checkpoint_dir(self) -> Path | None: ...
    @property
    def checkpoint_every(self) -> int | None: ...
    @property
    def checkpoint_keep(self) -> int: ...
    @property
    def excused(self) -> Callable[[str], AbstractContextManager[object]]: ...


class _Stage(Enum):
    WRITING = auto()
    SEALING = auto()
    PUBLISHING = auto()


@dataclass
class _Save:
    step: int
    draft: DiskStorage
    ends_loop: bool
    stage: _Stage = _Stage.WRITING
    work: Future[None] = field(default_factory=Future)
    called_off: threading.Event = field(default_factory=threading.Event)


class CheckpointManager:
    """The step loop's checkpoints. Without `checkpoint_dir=` it does nothing.

    The loop calls `open`, then `resume` unless it is a newcomer's, `between_steps` before each step, and at
    its end `finish` or `leave`. All ranks make the same calls to the last four, in which they `poll`: that
    returns the bitwise or of every rank's argument, or raises. After a fault, all call `abandon`.
    """

    def __init__(
        self,
        state: ProtectedState,
        options: CheckpointOptions,
        poll: Callable[[int], int],
        say: Callable[[str], None],
    ) -> None:
        self.excused = options.excused
        self.folder = None if options.checkpoint_dir is None else Folder(options.checkpoint_dir)
        self._state = state
        self._options = options
        self._ranks = Agreement(poll, say)
        self.resumer = Resumer(state, self.folder, self._ranks)
        self._rank = default_group().rank()
        self._world_size = default_group().size()
        self._client = connect()
        settings_of(state)
        self._writer = SerialExecutor("checkpoints")
        self._job = _nonce()
        self._hold: Hold | None = None
        self._save: _Save | None = None
        self._newest_draft: Path | None = None
        """Rank 0 sets it before any other rank knows its name."""
        self._saved: int | None = None
        """The step of the newest checkpoint, if the ranks agree on one."""
        self._failures = 0
        """In a row."""
        self._retry_at = 0
        self._is_cut_short = False

    def open(self, hooks: ExitStack) -> None:
        """Until `hooks` is unwound, SIGTERM asks for a checkpoint.

        The script's own handler waits for that. It may exit, or set a flag that a resume must not bring back.
        """
        if self.folder is None:
            return
        hooks.callback(self._close)
        hooks.enter_context(catching_sigterm(self.tell_to_stop, defers=True))
        if self._client is not None and (site := self._client.latest(Site)) is not None:
            self._job = job_id(site.token)

    def _close(self) -> None:
        # After an exception, only a rank with no peers and no agent can be sure of an answer to its polls.
        is_alone = self._world_size == 1 and self._client is None
        if is_alone and self._save is not None and dist.is_initialized() and not sys.is_finalizing():
            self._drain(self._save.step, is_last=True)
        self.abandon()
        self._writer.shutdown(wait=not sys.is_finalizing())
        if self._hold is not None:
            self._hold.release()
        if self._is_cut_short and self._client is None and self.folder is not None:
            self._ranks.say(safe_step(self.folder.path)[1])

    def tell_to_stop(self) -> None:
        self._ranks.was_told_to_stop = True

    @property
    def was_told_to_stop(self) -> bool:
        return self._ranks.was_told_to_stop

    @property
    def earlier_loops(self) -> list[int]:
        """How many steps each loop before this one ran."""
        return [end.steps for end in self._state.earlier_loops]

    def newest(self) -> int | None:
        return None if self.folder is None else max(self.folder.steps(), default=None)

    def resume(self, after: int | None = None) -> int:
        """Load the newest checkpoint that every rank finds whole. Returns its step, or 0 without any.

        One of an earlier loop counts as none, and one of a later loop raises `LaterLoopError`. With `after`,
        the job has that step in memory, and only a newer one counts.
        """
        if self.folder is None:
            return 0
        with self.excused("loading a checkpoint"):
            steps: list[int] = []
            self._ranks.on_all(lambda: steps.extend(self._take_folder()) if self._rank == 0 else None)
            steps = [step for step in steps if after is None or step > after]
            job = self._ranks.from_first_rank(lambda: self._job)
            self._ranks.on_all(lambda: self._check_shared(job))
            self._announce()
            try:
                return self.resumer.from_newest(steps, must_find_one=after is None)
            except LaterLoopError:
                self._is_cut_short = False
                raise

    def _take_folder(self) -> list[int]:
        assert self.folder is not None
        try:
            self.folder.refuse_a_checkpoint()
            self._take_hold()
            self.folder.remove(*self.folder.drafts())
            self.folder.try_out(_nonce())
            return self.folder.steps()
        except OSError as error:
            raise CheckpointError(
                f"checkpoint_dir={str(self.folder.path)!r} cannot be used: {reason_of(error)}."
            ) from error

    def _take_hold(self) -> None:
        assert self.folder is not None
        taken = Hold(self.folder, self._job, str(self._rank))
        taken.take(self._ranks.say)
        self._hold = taken

    def _check_shared(self, job: int) -> None:
        assert self.folder is not None
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not hold.path_of(self.folder, job, "0").exists():
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"rank {self._rank} does not see what rank 0 has written to {self.folder.path}. "
                    "checkpoint_dir= must be one folder that every host sees."
                )
            time.sleep(0.1)

    def _announce(self) -> None:
        """From here on the agent saves the snapshots if the job ends without a checkpoint."""
        assert self.folder is not None
        self._is_cut_short = True
        if self._client is not None:
            keep = self._options.checkpoint_keep
            self._client.send(SavesTo(os.fsencode(self.folder.path), keep, tuple(self.earlier_loops)))

    def between_steps(self, step: int, small: Callable[[], SmallState], *, stop: bool) -> None:
        """With `stop`, this is `finish`."""
        if self.folder is None:
            return
        if stop:
            self.finish(step, small)
            return
        self._agree()
        if self._is_due(step):
            self._drain(step)
            self._start(step, small)
        elif self._save is not None:
            self._advance(self._save, step)

    def _is_due(self, step: int) -> bool:
        if (every := self._options.checkpoint_every) is None:
            return False
        if self._save is not None:
            return step // every > self._save.step // every
        return step // every > self._agree() // every and (step >= self._retry_at or step % every == 0)

    def finish(self, step: int, small: Callable[[], SmallState] | None) -> None:
        """See the save under way to its end. Given the small state, save `step` as well.

        If that fails, the script goes on, and its exit status will not be 0.
        """
        self._finish(step, small, ends_loop=False)

    def leave(self, step: int, small: Callable[[], SmallState]) -> None:
        """`finish`, for a loop that the script has left after `step` steps. A resume will run no more."""
        self._finish(step, small, ends_loop=True)

    def _finish(self, step: int, small: Callable[[], SmallState] | None, *, ends_loop: bool) -> None:
        if self.folder is None:
            return
        with self.excused("saving a checkpoint"):  # In one piece, since it extends the grace after SIGTERM.
            self._agree()
            self._drain(step, is_last=True)
            if small is not None:
                is_saved = self._save_last(step, small, ends_loop=ends_loop)
                self._conclude(step, is_saved=is_saved, ends_loop=ends_loop)
            self._writer.submit(lambda: None).result()  # Pruned checkpoints are gone by then.

    def _save_last(self, step: int, small: Callable[[], SmallState], *, ends_loop: bool) -> bool:
        assert self.folder is not None
        if ends_loop and 0 < step == self._agree():
            return not self._ranks.from_first_rank(lambda: not self._mark_ended(step))
        for seconds in (0.0, *RETRY_SECONDS):
            if step > self._agree():
                time.sleep(seconds)
                self._start(step, small, ends_loop=ends_loop)
                self._drain(step, is_last=True)
        return step <= self._agree()

    def _mark_ended(self, step: int) -> bool:
        assert self.folder is not None
        try:
            self._check_hold()
            Folder.mark_ended(self.folder.path_of(step))
        except (OSError, HeldError) as error:
            self._report(step, error)
            return False
        return True

    def _conclude(self, step: int, *, is_saved: bool, ends_loop: bool) -> None:
        assert self.folder is not None
        self._is_cut_short = False
        if self._client is not None:
            self._client.send(LastSave(step, is_saved))
        if not is_saved and self._client is None:
            fail_at_exit()
            self._ranks.tell(f"Step {step} is not saved, so the job fails. {safe_step(self.folder.path)[1]}")
        elif is_saved and step and self.was_told_to_stop:
            self._ranks.tell(
                f"Saved {self.folder.path_of(step)} after SIGTERM. The same command resumes from it."
            )
        elif is_saved and step and ends_loop:
            self._ranks.tell(f"The script left its loop. Step {step} is safe in {self.folder.path_of(step)}.")

    def abandon(self) -> None:
        """It does not wait."""
        if self._save is not None:
            self._save.called_off.set()
        self._save = None
        self._saved = None
        self._failures = 0
        self._retry_at = 0

    def _agree(self) -> int:
        """The step of the newest checkpoint. A newcomer's first call also joins the hold on the folder."""
        if self._saved is None:
            self._announce()
            # The last rank is on another host, and keeps the hold while rank 0 is being replaced.
            is_holder = self._rank == 0 or (self._client is not None and self._rank == self._world_size - 1)
            if is_holder and self._hold is None:
                with suppress(OSError, HeldError):  # The next save tries again, and reports it.
                    self._take_hold()
            self._saved = self._ranks.from_first_rank(self._newest_if_readable)
        return self._saved

    def _newest_if_readable(self) -> int:
        with suppress(OSError):
            return self.newest() or 0
        return 0

    def _check_hold(self) -> None:
        if self._hold is None:
            self._take_hold()
        else:
            self._hold.check()

    def _start(self, step: int, small: Callable[[], SmallState], *, ends_loop: bool = False) -> None:
        assert self.folder is not None
        nonce = _nonce()
        handles.flush_all()
        self._newest_draft = self.folder.draft(step, nonce)
        draft = DiskStorage(self.folder.draft(step, self._ranks.from_first_rank(lambda: nonce)))
        save = self._save = _Save(step, draft, ends_loop)
        with self.excused("copying state for a checkpoint"):
            dcp.preload()
            copy = checkpoint.capture(self._state, small())
            copy.contents.files = file_copies.write(draft, outputs.listed(), say=self._ranks.say)
            self._ranks.poll(0)  # No rank changes a file that another is still copying.
        if self._rank == 0:
            self._writer.submit(self._remove_drafts)
        save.work = self._writer.submit(checkpoint.write_copy, draft, self._rank, copy, save.called_off)

    def _remove_drafts(self) -> None:
        """In the writer's thread, so the other ranks may have begun the next draft meanwhile."""
        assert self.folder is not None
        self._check_hold()
        self.folder.remove(*(draft for draft in self.folder.drafts() if draft != self._newest_draft))

    def _drain(self, step: int, *, is_last: bool = False) -> None:
        if self._save is None:
            return
        with self.excused("saving a checkpoint"):
            while (save := self._save) is not None:
                wait([save.work], _POLL_SECONDS)
                self._advance(save, step, is_last=is_last)

    def _advance(self, save: _Save, step: int, *, is_last: bool = False) -> None:
        error = save.work.exception() if (is_done := save.work.done()) else None
        own = News.NONE if is_done else News.BUSY
        if error is not None:
            own = News.FATAL if isinstance(error, HeldError) and not is_last else News.FAILED
        news = News(self._ranks.poll(own))
        if News.BUSY in news:
            return
        if not news and save.stage is _Stage.WRITING:
            save.stage = _Stage.SEALING
            if self._rank == 0:
                save.work = self._writer.submit(self._seal, save)
        elif not news and save.stage is _Stage.SEALING:
            save.stage = _Stage.PUBLISHING
            if self._rank == 0:
                save.work = self._writer.submit(self._publish, save)
                wait([save.work])
        else:
            self._settle(save, step, news, error)

    def _seal(self, save: _Save) -> None:
        checkpoint.seal(save.draft, save.step, self._world_size, self.earlier_loops)
        if save.ends_loop:
            Folder.mark_ended(save.draft.path)

    def _publish(self, save: _Save) -> None:
        assert self.folder is not None
        self._check_hold()
        self.folder.publish(save.draft.path, save.step, keep=self._options.checkpoint_keep)

    def _settle(self, save: _Save, step: int, news: News, error: BaseException | None) -> None:
        self._save = None
        if self._rank == 0:
            self._writer.submit(Folder.remove, save.draft.path)
            self._writer.submit(self._remove_drafts)
        if News.FATAL in news:
            self._ranks.give_up(error if isinstance(error, HeldError) else None)
        if error is not None:
            self._report(save.step, error)
        if news:
            self._retry_at = step + 2**self._failures
            self._failures = min(self._failures + 1, POLL_BITS)
        else:
            self._saved = save.step
            self._failures = 0

    def _report(self, step: int, error: BaseException) -> None:
        assert self.folder is not None
        self._ranks.say(
            f"The checkpoint of step {step} could not be written to {self.folder.path}: {reason_of(error)}. "
            "The earlier ones are unharmed."
        )


def _nonce() -> int:
    """Keeps the drafts of two terms or runs apart. It leaves the script's generators alone."""
    return int.from_bytes(os.urandom(POLL_BITS // 8))
