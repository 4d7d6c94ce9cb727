"""What the journal notes of a change to a file, and how each such change is undone."""

import os
import shutil
from enum import StrEnum, auto
from typing import NamedTuple

MOST_BYTES = 256 << 20
"""Of all the copies that one rank keeps."""
FLAG_BYTES = 256


class Act(StrEnum):
    MADE = auto()
    REWRITTEN = auto()
    REMOVED = auto()
    REMOVED_FOLDER = auto()
    MOVED = auto()
    GREW = auto()
    """A log that no snapshot knows of yet."""
    APPENDED = auto()
    """A `shared_logs.Piece`, from `size` to `end`."""
    LISTED = auto()
    TOUCHED = auto()
    """Made through a bare descriptor, as by `Path.touch`. It is never undone."""
    ROLLED = auto()
    """A log is about to be renamed, and begun anew."""
    ROWS = auto()
    SHELVED = auto()
    """A change inside an SQLite file or a shelf. `other` describes it, unless it cannot be undone."""
    UNFINISHED = auto()
    """Background work, at the mark of the same time. `path` is where it began. It goes when that ends."""
    STEP = auto()


class Entry(NamedTuple):
    time: int
    act: str
    path: str
    other: str = ""
    """The copy of what was there, if there was room for one, or where it was moved to."""
    read_at: int = 0
    size: int = 0
    """Before."""
    end: int = 0
    is_new: bool = False
    is_linked: bool = False
    """Whether `other` is the file itself, under a second name."""
    was_sought: bool = False
    """Whether the script had asked if it was there."""
    is_no_flag: bool = False
    proof: str = ""

    @property
    def is_lost(self) -> bool:
        return self.act in (Act.REWRITTEN, Act.REMOVED) and not self.other


class LostFileError(Exception):
    """The steps would read a file that cannot be put back."""


def stored_in(since: list[Entry]) -> dict[tuple[str, str], list[str]]:
    stored: dict[tuple[str, str], list[str]] = {}
    for entry in since:
        if entry.act in (Act.ROWS, Act.SHELVED):
            if not entry.other:
                raise LostFileError(
                    f"the steps since the last snapshot changed {entry.path} in a way that cannot be undone: "
                    f"by over {MOST_BYTES >> 20} MB, by a rename or a dropped column, or in a virtual table. "
                    "Do that before or after the loop. If no result depends on it, mark it with cr.transient."
                )
            stored.setdefault((entry.act, entry.path), []).append(entry.other)
    return stored


def can_come_back(entry: Entry) -> bool:
    return entry.act == Act.REMOVED or (entry.act == Act.MOVED and os.path.lexists(entry.other))


def make_way(entry: Entry) -> None:
    """For a log that has rolled over. All in its successor is of the steps that are undone."""
    if os.path.lexists(entry.other) and os.path.lexists(entry.path):
        os.unlink(entry.path)


def check_may_stay(since: list[Entry], listed: set[str]) -> None:
    """Raises `LostFileError` if the steps would go another way for finding what they did."""
    lost = next(entry.path for entry in since if entry.is_lost and entry.act == Act.REMOVED)
    made = set()
    for entry in since:
        folder = os.path.dirname(entry.path)
        if entry.act in (Act.MADE, Act.TOUCHED):
            made.add(entry.path)
        if entry.act == Act.MOVED and entry.path not in made:
            what = f"renamed {entry.path}"
        elif entry.act in (Act.MADE, Act.REMOVED, Act.REMOVED_FOLDER) and folder in listed:
            what = f"listed and changed {folder}"
        else:
            continue
        raise LostFileError(
            f"the steps since the last snapshot {what}, which cannot be undone: they removed {lost}, and it "
            f"was too large to keep (the limit is {MOST_BYTES >> 20} MB in all). Name each version after its "
            "step and remove the old one by that name, or use checkpoint_dir= and checkpoint_keep=."
        )


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def revert(entry: Entry, open_paths: set[str]) -> None:
    """It was noted before it was done, so it may not have been."""
    path = entry.path
    if entry.act == Act.MADE and path not in open_paths:
        (os.rmdir if is_folder(path) else os.unlink)(path)
    elif entry.act == Act.REWRITTEN and entry.other:
        shutil.copyfile(entry.other, path)
    elif os.path.lexists(path):
        return
    elif entry.is_linked:
        os.link(entry.other, path, follow_symlinks=False)
    elif entry.act == Act.REMOVED:
        shutil.copy2(entry.other, path, follow_symlinks=False)
    elif entry.act == Act.REMOVED_FOLDER:
        os.mkdir(path)
    elif entry.act == Act.MOVED:
        os.rename(entry.other, path)


def stays_done(entry: Entry) -> bool:
    if entry.act == Act.MADE:
        return os.path.lexists(entry.path)
    return entry.act in (Act.REMOVED, Act.REMOVED_FOLDER) and not os.path.lexists(entry.path)
