"""An undo log of what the script does to its files, so that a step which is run again finds them as it did.

A step that loads a file, adds to it and writes it back is wrong the second time, and one that makes a folder
or removes last week's checkpoint fails. So each change is noted before it is made, in the agent's scratch
folder, where the rank's replacement finds it. A file that is written whole and never read is not copied.

No work is lost by going back. A removed file that is too large to copy is kept by a hard link. If that fails
too, then all that was made since stays, and only the files that the steps read are put back. The steps must
then not depend on what stays: they may not have listed its folder, or renamed an older file.

Flags stay too, since by them a script does a thing once whatever happens, such as to kill itself in a test:
empty files, and the last small file that was looked for and then made, or was removed, in the very step in
which the process was lost. A small file that the steps never looked for cannot mislead them, and stays too.
What is written once an exception has left the loop is always undone, since no later attempt writes it again.
"""

import json
import os
import shutil
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile

from closeranks.files import set_up_files, undo
from closeranks.files.callers import is_plain_call
from closeranks.files.diversion import current, is_undiverted, undiverted
from closeranks.files.overlay import SCRATCH
from closeranks.files.shared_logs import Piece
from closeranks.files.undo import FLAG_BYTES, MOST_BYTES, Act, Entry, LostFileError

_ROOM_FACTOR = 4
_MARKS_KEPT = 4
_READS_KEPT = 4096

Mark = tuple[str, int]
"""Which journal, and a time by its host's clock."""
Work = tuple[str, Callable[[], bool]]
"""Where it began, and whether it is over."""
UndoStored = Callable[[str, str, list[str]], None]
"""It takes an act, a path, and the changes in the order in which they were made."""


class Journal:
    """One rank's. Paths are absolute, and its callers see to it that no call of its own is diverted."""

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self.name = f"{socket.gethostname()}:{folder}"
        self._folder = folder
        self._file = os.path.join(folder, "entries")
        self._entries: list[Entry] = []
        with suppress(FileNotFoundError), open(self._file) as lines:
            self._entries = [Entry(*json.loads(line)) for line in lines if line.endswith("\n")]
        self._last_step = [*takewhile(lambda entry: entry.act != Act.STEP, reversed(self._entries))]
        """What the rank's last process did in the step in which it was lost."""
        self._marks: deque[int] = deque(maxlen=_MARKS_KEPT)
        self._reads: dict[str, int] = {}
        self._sought: dict[str, None] = {}
        self._listed: set[str] = set()
        """Since the last mark."""
        self._flags: set[str] = set()
        """The files with contents that the last rewind took for flags."""
        self.mistake = ""
        """Why the job must stop, if one of them has turned out to be none."""
        self._done: set[str] = set()
        """Paths that are made or removed already, although the step that does so is still to come."""
        self._held = 0
        self.is_for_library = False
        self.is_failing = False
        self.unfinished: list[Work] = []
        """For the next mark."""
        self._running: dict[Entry, Callable[[], bool]] = {}
        """This process's `UNFINISHED` entries."""
        self._keep(self._entries)

    def _keep(self, entries: list[Entry]) -> None:
        copies = {entry.other for entry in entries if entry.act != Act.MOVED}
        self._held = sum(entry.size for entry in entries if entry.other and not entry.is_linked)
        self._entries = entries
        with suppress(OSError):
            with open(self._file + ".new", "w") as lines:
                lines.writelines(json.dumps(entry) + "\n" for entry in entries)
            os.replace(self._file + ".new", self._file)
            for each in os.scandir(self._folder):
                if each.path != self._file and each.path not in copies:
                    os.unlink(each.path)

    def _add(self, entry: Entry) -> None:
        self._entries.append(entry)
        with suppress(OSError), open(self._file, "a") as lines:  # A full disk must not stop a healthy job.
            lines.write(json.dumps(entry) + "\n")

    def _add_with_copy(self, act: Act, path: str) -> None:
        now = time.monotonic_ns()
        copy = os.path.join(self._folder, str(now))
        size = 0
        is_linked = False
        try:
            size = (os.stat if act is Act.REWRITTEN else os.lstat)(path).st_size
            if self._held + size <= MOST_BYTES:
                shutil.copy2(path, copy, follow_symlinks=act is Act.REWRITTEN)
                self._held += size
            elif act is Act.REMOVED and self._can_spare(size):
                os.link(path, copy, follow_symlinks=False)
                is_linked = True
            else:
                copy = ""
        except OSError:
            copy = ""
        self._add(Entry(now, act, path, copy, self._reads.get(path, 0), size, is_linked=is_linked))

    def _can_spare(self, size: int) -> bool:
        """The script may be removing it to make room for the next."""
        linked = sum(entry.size for entry in self._entries if entry.is_linked)
        return shutil.disk_usage(self._folder).free > _ROOM_FACTOR * (linked + size)

    def _add_made(self, path: str, *, is_no_flag: bool = False) -> None:
        now = time.monotonic_ns()
        is_no_flag = is_no_flag or self.is_failing
        self._add(Entry(now, Act.MADE, path, was_sought=path in self._sought, is_no_flag=is_no_flag))

    def _check_no_flag(self, path: str) -> None:
        if path in self._flags:
            self.mistake = (
                f"{path} was made in the step in which this rank was lost, and was left there as a flag. "
                "The steps that were run again have built on it. Make it before the loop."
            )

    # What the script is about to do.

    def seeking(self, path: str) -> None:
        self._sought.pop(path, None)
        self._sought[path] = None
        if len(self._sought) > _READS_KEPT:
            del self._sought[next(iter(self._sought))]

    def listing(self, path: str) -> None:
        if path not in self._listed:
            self._listed.add(path)
            self._add(Entry(time.monotonic_ns(), Act.LISTED, path))

    def touching(self, path: str) -> None:
        if os.path.lexists(path):
            return
        if self.is_failing:
            self._add_made(path)
        else:
            self._add(Entry(time.monotonic_ns(), Act.TOUCHED, path, was_sought=path in self._sought))

    def making_temporary(self, path: str) -> None:
        """No later attempt will come to the same name."""
        if not os.path.lexists(path):
            self._add_made(path, is_no_flag=True)

    def reading(self, path: str) -> None:
        self.seeking(path)
        self._reads.pop(path, None)
        self._reads[path] = time.monotonic_ns()
        if len(self._reads) > _READS_KEPT:
            del self._reads[next(iter(self._reads))]

    def writing(self, path: str) -> None:
        if not os.path.lexists(path):
            self._add_made(path)
        elif os.path.isfile(path) and (self.is_failing or self._reads.get(path, 0) > self._marks[0]):
            self._check_no_flag(path)
            self._add_with_copy(Act.REWRITTEN, path)

    def updating(self, path: str) -> None:
        """It is read and changed in place, maybe in every step. One copy serves until the next mark."""
        recent = takewhile(lambda entry: entry.time > self._marks[-1], reversed(self._entries))
        if not any(entry.path == path and entry.act in (Act.MADE, Act.REWRITTEN) for entry in recent):
            self.reading(path)
            self.writing(path)

    def stored(self, act: Act, path: str, change: str) -> None:
        change = change if self._held + len(change) <= MOST_BYTES else ""
        last = self._entries[-1] if self._entries else None
        if change or last is None or last.time < self._marks[-1] or last[1:4] != (act, path, ""):
            self._held += len(change)
            self._add(Entry(time.monotonic_ns(), act, path, change, size=len(change)))

    def rolling(self, path: str, start: int, *, is_new: bool) -> None:
        self._add(Entry(time.monotonic_ns(), Act.ROLLED, path, size=start, is_new=is_new))

    def making(self, path: str) -> bool:
        """A folder or a link. Returns whether an earlier attempt has done that."""
        if os.path.lexists(path):
            return self._was_done(path)
        self.seeking(path)  # The call fails if it is there.
        self._add_made(path)
        return False

    def removing(self, path: str) -> bool:
        """Returns whether an earlier attempt has done that."""
        if not os.path.lexists(path):
            return self._was_done(path)
        if undo.is_folder(path):
            self._add(Entry(time.monotonic_ns(), Act.REMOVED_FOLDER, path))
        else:
            self._add_with_copy(Act.REMOVED, path)
        return False

    def moving(self, source: str, target: str) -> None:
        if os.path.lexists(source) and source != target:
            self._check_no_flag(source)
            if target in self._reads:
                self._check_no_flag(target)
            if os.path.lexists(target):
                self.removing(target)
            self._add(Entry(time.monotonic_ns(), Act.MOVED, source, target))

    def grew(self, path: str, start: int, end: int, *, is_new: bool) -> None:
        self._add(Entry(time.monotonic_ns(), Act.GREW, path, size=start, end=end, is_new=is_new))

    def appended(self, path: str, piece: Piece) -> None:
        self._add(
            Entry(time.monotonic_ns(), Act.APPENDED, path, proof=piece.proof, size=piece.start, end=piece.end)
        )

    def step_begins(self) -> None:
        self.is_failing = False
        self._last_step = []
        if self._running and (over := {entry for entry, is_over in self._running.items() if is_over()}):
            self._running = {entry: each for entry, each in self._running.items() if entry not in over}
            self._keep([entry for entry in self._entries if entry not in over])
        if self._entries and self._entries[-1].act != Act.STEP:
            self._add(Entry(time.monotonic_ns(), Act.STEP, ""))

    def _is_flag(self, entry: Entry, made: set[str], listed: set[str]) -> bool:
        if entry.is_no_flag or os.path.dirname(entry.path) in made:
            return False
        if entry.act == Act.MADE and not entry.was_sought and os.path.dirname(entry.path) in listed:
            return False
        most = FLAG_BYTES if self._last_step and entry.time >= self._last_step[-1].time else 0
        is_last = not any(each.was_sought and each.time > entry.time for each in self._last_step)
        if not is_last and (entry.was_sought or entry.act == Act.REMOVED):
            most = 0
        if entry.act == Act.REMOVED:
            return bool(most) and entry.size <= most and not os.path.lexists(entry.path)
        if entry.act != Act.MADE or not os.path.exists(entry.path) or os.path.islink(entry.path):
            return False
        if os.path.isdir(entry.path):
            return bool(most) and not os.listdir(entry.path)
        return os.path.getsize(entry.path) <= most

    def trust_flags(self) -> None:
        """The steps that made them are behind us."""
        self._flags.clear()
        self.mistake = ""

    def _was_done(self, path: str) -> bool:
        was_done = path in self._done
        self._done.discard(path)
        return was_done

    # Snapshots.

    def mark(self) -> Mark:
        self._marks.append(time.monotonic_ns())
        self._listed.clear()
        while self.unfinished:
            origin, is_over = self.unfinished.pop()
            entry = Entry(self._marks[-1], Act.UNFINISHED, origin, end=len(self.unfinished))
            self._running[entry] = is_over
            self._add(entry)
        is_full = len(self._marks) == _MARKS_KEPT
        if is_full and self._entries and self._entries[0].time < self._marks[0]:
            self._keep([entry for entry in self._entries if entry.time > self._marks[0]])
        return self.name, self._marks[-1]

    def rewind(self, mark: Mark, open_paths: set[str], undo_stored: UndoStored) -> list[Entry]:
        """Undo what was done since `mark`, if that is this journal's. Returns what was done to logs."""
        name, then = mark
        if name != self.name:
            then = time.monotonic_ns()
            self._keep([])
        for entry in self._entries:
            if entry.act == Act.UNFINISHED and entry.time == then and entry not in self._running:
                raise LostFileError(
                    f"the work that {entry.path} handed to a thread or a pool had outlasted the wait for it "
                    "at the last snapshot, and was lost with its process. Wait for it in the step, inside "
                    "job.pause. If no result depends on it, mark its thread, pool or queue with cr.transient."
                )
        since = [entry for entry in self._entries if entry.time > then]
        made = {entry.path for entry in since if entry.act == Act.MADE}
        listed = {entry.path for entry in since if entry.act == Act.LISTED}
        flags = [entry for entry in since if self._is_flag(entry, made, listed)]
        self._flags = {entry.path for entry in flags if entry.act == Act.MADE and entry.was_sought}
        self._listed.clear()
        since = sorted(set(since).difference(flags))
        self._last_step = []
        is_lossy = any(entry.is_lost and entry.act == Act.REMOVED for entry in since)
        for entry in since:
            if entry.is_lost and entry.read_at > then and (is_lossy or entry.path not in made):
                raise LostFileError(
                    f"the steps since the last snapshot read {entry.path} and then changed it, and it was "
                    f"too large to keep a copy of (the limit is {MOST_BYTES >> 20} MB in all). Write each "
                    "version under a name of its own, or keep it in a variable."
                )
        if is_lossy:
            undo.check_may_stay(since, listed)
        stored = undo.stored_in(since)
        rolled = set() if is_lossy else {entry.path for entry in since if entry.act == Act.ROLLED}
        if not is_lossy:
            set_up_files.remove_again({entry.path for entry in since if undo.can_come_back(entry)})
        for entry in reversed(since):
            with suppress(OSError):
                if entry.path in rolled and entry.act in (Act.MOVED, Act.REMOVED):
                    undo.make_way(entry)
                if not is_lossy:
                    undo.revert(entry, open_paths)
                elif entry.act in (Act.REWRITTEN, Act.REMOVED) and entry.read_at > then:
                    shutil.copyfile(entry.other, entry.path)
        for (act, path), changes in stored.items():
            undo_stored(act, path, changes)
        self._done |= {entry.path for entry in since if undo.stays_done(entry)}
        self._done |= {entry.path for entry in flags if entry.act == Act.REMOVED}
        self._keep([entry for entry in self._entries if entry.time <= then])
        self._reads = {path: at for path, at in self._reads.items() if at <= then}
        self._marks = deque([*(each for each in self._marks if each < then), then], _MARKS_KEPT)
        wanted = {Act.GREW, Act.APPENDED, Act.REWRITTEN, *([Act.ROLLED] if rolled else [])}
        return [entry for entry in since if entry.act in wanted]


_journals: list[Journal] = []
"""This process's, from its first snapshot on."""
os.register_at_fork(after_in_child=_journals.clear)


def _of_rank(rank: int) -> Journal | None:
    if SCRATCH not in os.environ:
        return None
    folder = os.path.join(os.environ[SCRATCH], f"journal-{rank}")
    if not _journals or not _journals[0].name.endswith(folder):
        _journals[:] = [Journal(folder)]
    return _journals[0]


def mark(rank: int) -> Mark:
    """Call it for each snapshot."""
    with undiverted():
        journal = _of_rank(rank)
        return ("", 0) if journal is None else journal.mark()


def rewind(rank: int, to: Mark, open_paths: set[str], undo_stored: UndoStored) -> list[Entry]:
    """See `Journal.rewind`. It may raise `LostFileError`."""
    with undiverted():
        journal = _of_rank(rank)
        return [] if journal is None else journal.rewind(to, open_paths, undo_stored)


def note_unfinished(work: list[Work]) -> None:
    """The next snapshot is taken in spite of it."""
    for journal in _journals:
        journal.unfinished = work


def step_begins() -> None:
    with undiverted():
        for journal in _journals:
            journal.step_begins()


def note_failure() -> None:
    """An exception has left the loop."""
    for journal in _journals:
        journal.is_failing = True


def mistake(*, is_repeated: bool) -> str:
    """Ask after each step. See `Journal.mistake`."""
    if _journals and not is_repeated:
        _journals[0].trust_flags()
    return _journals[0].mistake if _journals else ""


def of_main_thread() -> Journal | None:
    is_main = _journals and threading.current_thread() is threading.main_thread()
    return _journals[0] if is_main and not is_undiverted() else None


def active() -> Journal | None:
    """The journal, if this is the main thread and what it does is real."""
    return journal if (journal := of_main_thread()) is not None and current() is None else None


@contextmanager
def for_library(*, is_on: bool) -> Iterator[None]:
    """What the main thread does inside is noted, whoever calls."""
    if not is_on or (journal := active()) is None:
        yield
        return
    journal.is_for_library = True
    try:
        yield
    finally:
        journal.is_for_library = False


def for_caller() -> Journal | None:
    """Likewise, and only if the script itself makes this call."""
    journal = active()
    return journal if journal is None or journal.is_for_library or is_plain_call() else None
