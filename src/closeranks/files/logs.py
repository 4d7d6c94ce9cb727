"""Files that grow as the steps go by. When steps are run again, their lines must not be there twice.

A file is cut back only with proof that nobody else writes to it: its size is exactly what the script's main
thread has written. For the others, see `shared_logs`.
"""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass

from closeranks.files.diversion import undiverted

_TAIL = 256
_MOST_LOGS = 1000
"""A script that appends to a new file in each step must not make snapshots ever slower."""

Marks = dict[str, tuple[int, int] | None]
"""For each log, its size and a checksum of its last bytes; or None if it has other writers."""


@dataclass
class Log:
    start: int
    """The size at which this process found it."""
    is_new: bool = False
    written: int = 0
    is_appended: bool = False
    """Else it is a log only as long as the handle that truncated it stays open."""
    is_marked: bool = False
    """Until a snapshot knows of it, only the journal can tell a replacement where it began."""
    has_one_writer: bool = False
    """By other proof: the script has gone back in it, as to widen a header, or its name holds this pid."""
    is_shared: bool = False


_logs: dict[str, Log] = {}


def track(path: str, size: int, *, is_appended: bool, is_new: bool) -> Log:
    """The script has opened `path`, which is now `size` bytes long."""
    log = _logs.pop(path, None)
    if log is None or not (is_appended and log.is_appended) or is_new:
        log = Log(size, is_new and is_appended)
    log.is_appended = is_appended
    _logs[path] = log
    if len(_logs) > _MOST_LOGS:
        del _logs[next(iter(_logs))]
    return log


def forget(path: str) -> None:
    _logs.pop(path, None)


def _tail_checksum(path: str, size: int) -> int:
    with open(path, "rb") as file:
        file.seek(max(0, size - _TAIL))
        return zlib.crc32(file.read(min(size, _TAIL)))


def _is_ours_alone(path: str, log: Log) -> bool:
    if log.is_shared:
        return False
    return os.path.isfile(path) and (log.has_one_writer or os.path.getsize(path) == log.start + log.written)


def if_ours_alone(path: str) -> Log | None:
    log = _logs.get(path)
    return log if log is not None and _is_ours_alone(path, log) else None


def roll_back(path: str, start: int, *, is_new: bool) -> Log:
    """`path` is again the file that this rank alone had written from `start`, before it rolled over."""
    with undiverted():
        _logs[path] = Log(start, is_new, os.path.getsize(path) - start, is_appended=True)
    return _logs[path]


def mark(open_paths: set[str]) -> Marks:
    """The handles must have been flushed."""
    marks: Marks = {}
    with undiverted():
        for path, log in list(_logs.items()):
            if log.is_appended or path in open_paths:
                marks[path] = None
                log.is_marked = True
                with suppress(OSError):
                    if _is_ours_alone(path, log):
                        size = os.path.getsize(path)
                        marks[path] = size, _tail_checksum(path, size)
    return marks


def inherit(path: str, start: int, end: int, *, is_new: bool) -> None:
    """The rank's last process had written this much of a log that it found at `start`.

    With an `end` of -1 no other process could have written to it.
    """
    with undiverted(), suppress(OSError):
        if path not in _logs and end in (-1, size := os.path.getsize(path)):
            _logs[path] = Log(start, is_new, size - start, is_appended=True)


def note_rewritten(path: str) -> None:
    if (log := _logs.get(path)) is not None and not log.is_appended:
        log.has_one_writer = True


def note_shared(path: str) -> None:
    _logs.setdefault(path, Log(0, is_appended=True)).is_shared = True


def start_of_repeat(path: str, marks: Marks) -> int | None:
    """Where `rewind` would cut it, if anywhere."""
    log = _logs.get(path)
    if log is not None and not _is_ours_alone(path, log):
        return None
    if (found := marks.get(path)) is not None:
        return found[0]
    return None if log is None or path in marks else log.start


def rewind(marks: Marks) -> set[str]:
    """Returns the paths that are now as they were at `marks`, which may be a predecessor's."""
    rewound = set()
    with undiverted():
        for path, log in list(_logs.items()):
            with suppress(OSError):
                if path not in marks and log.is_appended and _is_ours_alone(path, log):
                    os.truncate(path, log.start)
                    log.written = 0
                    log.is_marked = False
                    rewound.add(path)
        for path, found in marks.items():
            with suppress(OSError):
                if found is not None and _cut_back(path, *found):
                    rewound.add(path)
    return rewound


def _cut_back(path: str, size: int, checksum: int) -> bool:
    log = _logs.get(path)
    if log is not None and not _is_ours_alone(path, log):
        return False
    if os.path.getsize(path) < size or _tail_checksum(path, size) != checksum:
        return False
    os.truncate(path, size)
    log = _logs.setdefault(path, Log(size, is_appended=True))
    log.start = min(log.start, size)
    log.written = size - log.start
    return True


def remove_empty(paths: set[str]) -> None:
    """A script that writes a header only into a new file must find none, if it found none the first time."""
    with undiverted():
        for path in paths:
            if _logs[path].is_new and not os.path.getsize(path):
                os.unlink(path)
                del _logs[path]
