"""Chooses the checkpoint to go on from, and loads it into the live state."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from closeranks import checkpoint
from closeranks._compat.default_group import default_group
from closeranks.checkpoint import convert, file_copies, settings
from closeranks.checkpoint.agreement import Agreement
from closeranks.checkpoint.description import settings_of
from closeranks.checkpoint.errors import CheckpointError, DamagedError, LaterLoopError
from closeranks.checkpoint.folder import Folder
from closeranks.checkpoint.reader import Reader
from closeranks.checkpoint.schema import Manifest, Part
from closeranks.checkpoint.storage import DiskStorage
from closeranks.control.checkpoints import LOOP_ENDED
from closeranks.files import outputs, renamed_folders
from closeranks.state.protected import LoopEnd, ProtectedState, SmallState
from closeranks.state.rng import RngState

_RESUME_ANYWAY = "resume-anyway"


class _Loaded(NamedTuple):
    small: SmallState
    manifest: Manifest
    part: Part


class Resumer:
    """The checkpoint manager calls it when a loop opens, and a recovery when no snapshot is left."""

    def __init__(self, state: ProtectedState, folder: Folder | None, ranks: Agreement) -> None:
        self.folder = folder
        self.loop_was_left = False
        """The checkpoint that was loaded was written after a `break`, so the loop has no more steps."""
        self._state = state
        self._ranks = ranks
        self._seeded = RngState.capture(state.device)

    def from_newest(self, steps: list[int], *, must_find_one: bool) -> int:
        """Load the last of rank 0's `steps` that is whole on every rank. Returns it, or 0."""
        folder = self.folder
        assert folder is not None
        was_damaged = False
        while step := self._ranks.from_first_rank(lambda: steps.pop() if steps else 0):
            ends: list[LoopEnd] = []
            if self._ranks.on_all(lambda ends=ends: ends.extend(self.loops_before(step))):  # type: ignore[misc]
                if len(ends) < len(self._state.earlier_loops):
                    return 0
                if self._ranks.on_all(partial(self._put_files_back, step)):
                    if len(ends) > len(self._state.earlier_loops):
                        raise LaterLoopError(ends)
                    if self._resume_from(step):
                        return step
            was_damaged = True
        if must_find_one and self._ranks.poll(
            was_damaged or (self._ranks.rank == 0 and folder.has_damaged())
        ):
            self._ranks.give_up(
                CheckpointError(
                    f"every checkpoint in {folder.path} is damaged. To start from the beginning, move "
                    "the folders that end in .damaged away, or pass another checkpoint_dir=."
                )
            )
        return 0

    def loops_before(self, step: int) -> list[LoopEnd]:
        """Those before the one that a checkpoint is of. It does not communicate."""
        with self._reading(step) as reader:
            if not reader.manifest.earlier_loops:
                return []
            return convert.live_state(self._own_part(reader).state).own.earlier_loops

    def _own_part(self, reader: Reader) -> Part:
        ranks = reader.manifest.ranks
        return reader.part(ranks[self._ranks.rank % len(ranks)])

    def _put_files_back(self, step: int) -> None:
        assert self.folder is not None
        with self._reading(step) as reader:
            files = self._own_part(reader).files
            if reader.manifest.world_size == default_group().size():  # Else a folder may be another rank's.
                renamed_folders.fill_after_resume(files.folders)
            lost = file_copies.put_back(reader, files)
        if lost:
            _refuse_if_lacking(
                self.folder.path_of(step),
                f"the set-up has overwritten or removed {', '.join(lost[:5])}, which the steps had written "
                "and which could not be kept. Let the set-up leave such a file alone if it exists.",
            )

    @contextmanager
    def _reading(self, step: int) -> Iterator[Reader]:
        assert self.folder is not None
        try:
            yield Reader(DiskStorage(self.folder.path_of(step)), step)
        except DamagedError as error:
            if self.folder.set_aside(step):
                self._ranks.say(f"The {error}. It is set aside, and the one before it is used.")
            raise

    def _resume_from(self, step: int) -> bool:
        assert self.folder is not None
        path = self.folder.path_of(step)
        loaded: list[_Loaded] = []
        if not self._ranks.on_all(lambda: loaded.append(self._load(step))):
            return False
        small, manifest, part = loaded[0]
        self._ranks.on_all(lambda: _refuse_if_lacking(path, small.unrestorable))
        self._state.go_to(step, small)
        self._check_set_up(path, manifest, part)
        # This run's set-up is newer than that one's steps, and must not pass for their work.
        outputs.inherit(replace(file_copies.outputs_of(part.files), since=0))
        if lost := sorted(set(self._state.not_found)):
            self._ranks.tell(
                f"The checkpoint holds what this script has no place for: {', '.join(lost[:8])}."
            )
        if manifest.version == 1:
            self._ranks.tell(settings.unadopted(self._state, settings_of(self._state)))
        self.loop_was_left = bool(self._ranks.from_first_rank((path / LOOP_ENDED).exists))
        self._ranks.tell(f"Resumed from {path}, at step {step}.")
        if self.loop_was_left:
            marker = path / LOOP_ENDED
            self._ranks.tell(
                f"The script left its loop there, so no step is run. To train on, remove {marker}."
            )
        return True

    def _check_set_up(self, path: Path, manifest: Manifest, part: Part) -> None:
        """A set-up may have been edited. But it must not differ for having read what the steps wrote."""
        file = outputs.read_back(part.files.saved)
        stored = part.fixed if manifest.world_size == default_group().size() else {}
        now = self._state.fixed()
        names = [name for name, value in stored.items() if now.get(name, value) != value]
        heard = self._ranks.poll(bool(file) | bool(names) << 1)
        problem = (
            f"the set-up has read {file}, which the steps had written, and "
            f"{', '.join(names[:5]) or 'a value on another rank'} came out otherwise than in the first run. "
            "Leave resuming to checkpoint_dir=, and let the steps save under another name."
        )
        self._ranks.on_all(partial(_refuse_if_lacking, path, problem if file and heard == 3 else ""))

    def load(self, step: int) -> SmallState:
        """Put the bulk in place, and return the small state. It does not communicate.

        On `DamagedError` the checkpoint has been named and set aside, and the state is a mix of two.
        """
        assert self.folder is not None
        small, _, part = self._load(step)
        outputs.inherit(file_copies.outputs_of(part.files))
        self.loop_was_left = (self.folder.path_of(step) / LOOP_ENDED).exists()
        return small

    def _load(self, step: int) -> _Loaded:
        with self._reading(step) as reader:
            part = self._own_part(reader)
            return _Loaded(self.load_from(reader), reader.manifest, part)

    def load_from(self, reader: Reader) -> SmallState:
        """`load`, from a checkpoint that need not be in the folder."""
        state = self._state
        old = self._own_part(reader).settings
        settings.check_kinds(state, old, settings_of(state))
        small, notice = checkpoint.load(reader, state, self._ranks.rank, default_group().size(), self._seeded)
        self._ranks.tell(notice)
        if old and old != settings_of(state):
            state.go_to(reader.manifest.step, small)
            self._ranks.tell(settings.adopt(state, old, settings_of(state)))
            small = state.small()
        return small


def _refuse_if_lacking(path: Path, problem: str) -> None:
    if problem and not (path / _RESUME_ANYWAY).exists():
        raise CheckpointError(
            f"a resume from {path} would not be exact: {problem} To go on without that state, "
            f"create the file {path / _RESUME_ANYWAY}."
        )
