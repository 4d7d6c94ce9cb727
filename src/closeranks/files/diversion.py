"""Whose calls to the file system go to an overlay, and when."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto

from closeranks.files.callers import is_called_by, is_for_script
from closeranks.files.overlay import Overlay


class Purpose(Enum):
    ATTEMPT = auto()
    """The rest of a spoiled attempt. Nothing that one thread does is real."""
    SET_UP = auto()
    """A set-up that has run before. What exists is left alone, and what is missing is really made, since
    a fresh host needs its downloads."""
    PASSING = auto()
    """The code between two loops that are both passed. It has run before. Nothing is real, in any thread."""
    REHEARSAL = auto()
    """Nothing is real, in any thread or forked process."""


class Diversion:
    """One reason to keep writes from the user's files. `interception` asks `current()` on each call."""

    def __init__(
        self,
        purpose: Purpose,
        is_active: Callable[[], bool] = lambda: True,
        on_divert: Callable[[], None] = lambda: None,
        is_provisional: Callable[[], bool] = lambda: False,
    ) -> None:
        """A set-up `is_provisional` if its values are not the job's, and then makes only caches for real."""
        self._is_provisional = is_provisional
        self.purpose = purpose
        self.is_active = is_active
        self.on_divert = on_divert
        self.threads = {threading.current_thread()} if purpose is Purpose.ATTEMPT else None
        """None for all."""
        self.overlay = Overlay(self._may_be_real)
        self.opened: dict[int, tuple[str, int]] = {}
        """For each descriptor that was opened for writing in the overlay, its path and its inode."""
        self.lock = threading.RLock()
        self.is_meeting_place: Callable[[str], bool] = lambda folder: False
        """Whether other ranks will look in that folder for what this one writes."""

    def _may_be_real(self, path: str) -> bool:
        if self.purpose is Purpose.SET_UP and (not self._is_provisional() or "/.cache/" in path + "/"):
            return True
        # Other programs and native code may be pointed at a temporary folder.
        if is_called_by("tempfile", "closeranks.program.temporary"):
            return os.path.dirname(path) == tempfile.gettempdir() or self.is_meeting_place(path)
        return self.is_meeting_place(os.path.dirname(path))

    def reset(self) -> None:
        """Forget what has been diverted so far."""
        with undiverted(), self.lock:
            self.opened = {}
            self.overlay.discard()


_diversions: list[Diversion] = []
_thread = threading.local()


@contextmanager
def diverting(diversion: Diversion) -> Iterator[Diversion]:
    _diversions.append(diversion)
    try:
        yield diversion
    finally:
        with suppress(ValueError):  # A forked process has dropped it, and must leave the scratch files.
            _diversions.remove(diversion)
            diversion.reset()


_owed: set[str] = set()


def owe_folders(diversion: Diversion) -> None:
    """The script takes the folders of this overlay to be there. Each is really made when it is first used,
    since one that nothing uses may be a checkpoint that the job has removed."""
    with undiverted(), diversion.lock:
        _owed.update(path for path in diversion.overlay.folders() if not os.path.isdir(path))


def make_owed_folder(path: object) -> None:
    """Something is about to be made at `path`."""
    if _owed and isinstance(path, str | bytes | os.PathLike):
        with undiverted():
            if (folder := os.path.realpath(os.path.dirname(os.fsdecode(path)))) in _owed:
                os.makedirs(folder, exist_ok=True)
                _owed.discard(folder)


def divert_for_good(threads: set[threading.Thread]) -> None:
    """For the threads that an abandoned run of the script has left behind."""
    diversion = Diversion(Purpose.ATTEMPT)
    diversion.threads = threads
    _diversions.insert(0, diversion)


@contextmanager
def undiverted() -> Iterator[None]:
    """This thread's calls are real."""
    before = getattr(_thread, "is_undiverted", False)
    _thread.is_undiverted = True
    try:
        yield
    finally:
        _thread.is_undiverted = before


def is_undiverted() -> bool:
    return getattr(_thread, "is_undiverted", False)


def current() -> Diversion | None:
    """The innermost diversion that applies to the calling thread and code."""
    for diversion in reversed(_diversions):
        if is_undiverted():
            break
        if diversion.threads is not None and threading.current_thread() not in diversion.threads:
            continue
        if diversion.is_active():
            return diversion if is_scripts_call(or_ours=diversion.purpose is Purpose.REHEARSAL) else None
        if diversion.overlay:
            diversion.reset()
    return None


def is_rehearsing() -> bool:
    """Whether the calling code's writes are those of a rehearsal."""
    return (diversion := current()) is not None and diversion.purpose is Purpose.REHEARSAL


def is_over(opened: dict[int, tuple[str, int]]) -> bool:
    """Whether the overlay in which these were opened is gone."""
    return all(diversion.opened is not opened for diversion in _diversions)


def is_scripts_call(*, or_ours: bool = False) -> bool:
    return not is_undiverted() and is_for_script(or_ours=or_ours)


def _after_fork() -> None:
    """A child would never learn that the attempt or the set-up is over."""
    _diversions[:] = [diversion for diversion in _diversions if diversion.purpose is Purpose.REHEARSAL]
    for diversion in _diversions:
        diversion.lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
