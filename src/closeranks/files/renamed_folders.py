"""Folders that a later run of the set-up names otherwise: after the time, the pid, or the next free number.

The script will look in the new one for what its steps have put into the old. So the files are copied there.
A link would let the job overwrite the old ones. That also goes for a folder that a set-up moves aside.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress

from closeranks.files import handles
from closeranks.files.diversion import undiverted

_MOST = 256
_made: list[bytes] = []
_moved: list[tuple[bytes, bytes]] = []


def note_made(path: bytes) -> None:
    if len(_made) < _MOST and path not in _made:
        _made.append(path)


def note_moved(source: bytes, target: bytes) -> None:
    if len(_moved) < _MOST and source not in _made and os.path.isdir(source):
        _moved.append((source, target))


def forget_missing() -> None:
    _made[:] = filter(os.path.isdir, _made)


def made() -> list[bytes]:
    return _made


def _pairs(earlier: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Old and new paths that differ only in their digits."""
    fresh = [path for path in _made if path not in earlier]
    for old in (path for path in earlier if fresh and path not in _made):
        stem = re.sub(rb"\d", b"", old)
        if new := next((path for path in fresh if re.sub(rb"\d", b"", path) == stem), None):
            fresh.remove(new)
            yield old, new


def _files(old: bytes, new: bytes) -> Iterator[tuple[bytes, bytes]]:
    """It makes the folders."""
    for folder, _, names in os.walk(old):
        os.makedirs(target := new + folder.removeprefix(old), exist_ok=True)
        yield from ((os.path.join(folder, name), os.path.join(target, name)) for name in names)


def _copy_if_missing(source: bytes, target: bytes) -> None:
    """Other ranks may be doing the same, and the first to create the file writes it."""
    with suppress(FileExistsError):
        if os.path.islink(source):
            os.symlink(os.readlink(source), target)
        elif os.path.isfile(source):
            os.close(os.open(target, os.O_CREAT | os.O_EXCL, 0o666))
            shutil.copy2(os.fsdecode(source), os.fsdecode(target))


def fill_after_resume(earlier: list[bytes]) -> None:
    """With the files that they lack. Raises `OSError`."""
    with undiverted():
        set_aside = [(target, source) for source, target in _moved if source in earlier]
        for old, new in (*set_aside, *_pairs(earlier)):
            for source, target in _files(old, new):
                _copy_if_missing(source, target)


def fill_in_newcomer(earlier: list[bytes], since: int) -> None:
    """Files that its own set-up has made also take what the steps wrote after `since`."""
    with undiverted():
        for old, new in _pairs(earlier):
            for source, target in _files(old, new):
                if os.path.isfile(source) and os.path.isfile(target) and os.stat(source).st_mtime_ns > since:
                    shutil.copyfile(source, target)
                    handles.go_to_ends({os.fsdecode(target)})
                else:
                    _copy_if_missing(source, target)
