"""The files that a set-up clears away, as by `shutil.rmtree(out)`. If the job then resumes, they come back.

That goes for those that are newer than the last run's set-up. A flag stays removed, since a script may clear
one, such as `STOP`, on purpose.
"""

import atexit
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from functools import cache

from closeranks.files.callers import is_plain_call
from closeranks.files.diversion import is_scripts_call, undiverted
from closeranks.files.overlay import SCRATCH, absolute
from closeranks.files.undo import FLAG_BYTES, MOST_BYTES

_MOST_FILES = 100_000
_FLAG_SUFFIXES = ("", ".flag", ".lock", ".pid")
_copies: dict[str, tuple[int, str]] = {}
"""By path, when it was last written, and its copy if there was room for one."""
_held = 0
_is_over = False
_began = time.time_ns()
"""What is newer is this set-up's own."""


def is_watching() -> bool:
    return not _is_over


@cache
def _folder() -> str:
    folder = tempfile.mkdtemp(prefix="closeranks-removed-", dir=os.environ.get(SCRATCH))
    atexit.register(forget)
    return folder


def note(name: object, dir_fd: int | None) -> None:
    """That file is about to be removed."""
    if not is_scripts_call() or not is_plain_call():
        return
    with undiverted(), suppress(OSError):
        if (path := absolute(name, dir_fd)) is None:
            return
        status = os.lstat(path)
        is_older = stat.S_ISREG(status.st_mode) and status.st_mtime_ns < _began
        if is_older and not _is_flag(path, status.st_size):
            _copies[path] = status.st_mtime_ns, _keep(path, status.st_size)


def _is_flag(path: str, size: int) -> bool:
    return not size or (size <= FLAG_BYTES and os.path.splitext(path)[1] in _FLAG_SUFFIXES)


def _keep(path: str, size: int) -> str:
    """A larger one would keep the room that the script may be making."""
    global _held
    if _held + size > MOST_BYTES or len(_copies) >= _MOST_FILES:
        return ""
    _held += size
    with suppress(OSError):
        return str(shutil.copy(path, os.path.join(_folder(), str(len(_copies)))))
    return ""


def put_back(since: int) -> list[str]:
    """Those that were written after `since` and have not been made anew. Returns the ones that are lost."""
    with undiverted():
        newer = {path: copy for path, (at, copy) in _copies.copy().items() if at > since}
        missing = {path: copy for path, copy in newer.items() if not os.path.lexists(path)}
        for path, copy in missing.items():
            if copy:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copy(copy, path)
    return [path for path, copy in missing.items() if not copy]


def forget() -> None:
    global _is_over
    _is_over = True
    if any(copy for _, copy in _copies.copy().values()):
        with undiverted():
            shutil.rmtree(_folder(), ignore_errors=True)
    _copies.clear()


def _after_fork() -> None:
    global _began
    _began = time.time_ns()
    _copies.clear()


os.register_at_fork(after_in_child=_after_fork)
