"""The files that a set-up writes whole and the steps then change, such as a first `best.pt`.

A resumed job runs its set-up before it knows of a checkpoint, and so overwrites them. That is why checkpoints
hold a copy of each, and of what the steps have put into the set-up's temporary folders.
"""

import os
import re
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from operator import eq
from threading import current_thread, main_thread

import msgspec

from closeranks.files import handles, renamed_folders
from closeranks.files.callers import is_called_by, is_plain_call
from closeranks.files.diversion import is_rehearsing, is_scripts_call, undiverted

Stamp = tuple[int, int, int]

_MOST = 256
"""Each snapshot looks at the first so many of a set-up, and at the last."""
_WRITERS = ("h5py.", "logging.", "tempfile.")
_MOST_READS = 4096
_TEMPORARY_NAME = re.compile(r"tmp[a-z0-9_]{8}")
_TICK_NS = 20_000_000
"""A file's time is read from a coarser clock than Python's."""


class Outputs(msgspec.Struct, array_like=True, frozen=True):
    written: list[bytes] = []
    """By a set-up. It is left empty while none of them has changed."""
    changed: list[bytes] = []
    temporary: list[list[bytes]] = []
    """For each such folder or file, the names that it has had. That of this run is the last."""
    since: int = 0
    """What is newer in those is the steps'."""
    folders: list[bytes] = []
    """That the first set-up made."""
    saved: list[bytes] = []
    """The latest files that the script has written since then."""

    def paths(self) -> Iterator[bytes]:
        """Of the regular files that a checkpoint must hold."""
        yield from filter(os.path.isfile, self.changed)
        for *_, root in self.temporary:
            inside = (os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)
            for path in sorted({root, *inside} - {*self.changed}):
                if os.path.isfile(path) and os.lstat(path).st_mtime_ns > self.since:
                    yield path


_stamps: dict[bytes, Stamp | None] = {}
"""How each was when a loop opened."""
_changed: set[bytes] = set()
_temporary: list[list[bytes]] = []
_saved: OrderedDict[bytes, None] = OrderedDict()
_read: set[bytes] = set()
"""By the first set-up."""
_since = 0
_is_in_loop = False


def stamp_of(path: bytes) -> Stamp | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _of_script(path: object) -> bytes:
    """The whole path, if it is one and the script really uses it. Else it is empty."""
    if isinstance(path, str | bytes | os.PathLike) and is_scripts_call() and not is_rehearsing():
        return os.path.abspath(os.fsencode(path))
    return b""


def note(path: object, *, is_whole: bool, is_folder: bool) -> None:
    """Something is about to be written at `path`. Unless it `is_whole`, it adds to what is there."""
    if not (whole := _of_script(path)):
        return
    if _since and not is_folder:
        _note_saved(whole)
    if _stamps.get(whole) is not None:
        _changed.add(whole)
    elif _is_in_loop or current_thread() is not main_thread() or not is_plain_call(_WRITERS):
        return
    elif is_called_by("tempfile"):
        _temporary.append([whole])
    elif is_folder:
        if not _since:
            renamed_folders.note_made(whole)
    elif is_whole or not os.path.lexists(whole):
        _stamps[whole] = None
        if len(_stamps) > 2 * _MOST:
            del _stamps[next(islice(_stamps, _MOST, None))]


def _note_saved(path: bytes) -> None:
    _saved.pop(path, None)
    _saved[path] = None
    if len(_saved) > _MOST:
        _saved.popitem(last=False)


def note_read(path: object) -> None:
    if not _since and len(_read) < _MOST_READS and (whole := _of_script(path)) and whole not in _stamps:
        _read.add(whole)


def note_moved(source: object, target: object) -> None:
    if not _since and (old := _of_script(source)) and (new := _of_script(target)):
        renamed_folders.note_moved(old, new)


def is_fresh_temporary(folder: str) -> bool:
    """Whether some rank has made it by `mkdtemp` since the first loop opened, or is about to."""
    if not _TEMPORARY_NAME.fullmatch(os.path.basename(folder)):
        return False
    is_set_ups = any(names[-1] == os.fsencode(folder) for names in _temporary)
    return not os.path.isdir(folder) or (not is_set_ups and os.stat(folder).st_ctime_ns > _since)


def read_back(saved: list[bytes]) -> str:
    """One of these files of an earlier run's steps, if this run's set-up has read it."""
    return os.fsdecode(next((path for path in saved if path in _read), b""))


def note_taken_over(fresh: bytes, path: bytes) -> None:
    """A newcomer's temporary folder or file has given way to that of the first run."""
    if [fresh] in _temporary:
        _temporary[_temporary.index([fresh])] = [path]


@contextmanager
def in_loop() -> Iterator[None]:
    global _is_in_loop, _since
    if is_rehearsing():
        yield
        return
    handles.flush_all()
    with undiverted():
        renamed_folders.forget_missing()
        _temporary[:] = [names for names in _temporary if os.path.exists(names[-1])]
        for path in [path for path in _stamps if not os.path.isfile(path) and path not in _changed]:
            del _stamps[path]
        _stamps.update({path: stamp_of(path) for path, stamp in _stamps.items() if stamp is None})
    _since = _since or time.time_ns() - _TICK_NS
    _is_in_loop = True
    try:
        yield
    finally:
        _is_in_loop = False


def listed() -> Outputs:
    """The handles must have been flushed."""
    with undiverted():
        _changed.update(path for path in _stamps.keys() - _changed if stamp_of(path) != _stamps[path])
    written = list(_stamps) if _changed else []
    return Outputs(written, sorted(_changed), _temporary, _since, renamed_folders.made(), list(_saved))


def inherit(earlier: Outputs) -> None:
    """From the process that had this seat before."""
    global _since
    _changed.update(_stamps.keys() & earlier.changed)
    for path in earlier.saved:
        _note_saved(path)
    _since = min(_since, earlier.since or _since)
    for names in _temporary:
        names[:] = next((old for old in earlier.temporary if old[-1] == names[-1]), names)


def successors(earlier: Outputs) -> dict[bytes, bytes]:
    """For those of an earlier run's changed files that this run's set-up has written anew, where it has."""
    fresh = _stamps.keys() - {*earlier.written}
    roots = {old[-1]: new[-1] for old, new in _paired(earlier)}
    found = {}
    for path in earlier.changed:
        root = next((root for root in roots if (path + b"/").startswith(root + b"/")), None)
        if root is not None:
            found[path] = roots[root] + path.removeprefix(root)
        elif path in _stamps:
            found[path] = path
        elif namesakes := [each for each in fresh if os.path.basename(each) == os.path.basename(path)]:
            # In a folder that is named after the time, or a project that has moved.
            found[path] = max(sorted(namesakes), key=lambda each: _common_end(each, path))
            fresh.remove(found[path])
    return found


def _common_end(one: bytes, other: bytes) -> int:
    return sum(map(eq, one.split(b"/")[::-1], other.split(b"/")[::-1]))


def _paired(earlier: Outputs) -> Iterator[tuple[list[bytes], list[bytes]]]:
    return zip(earlier.temporary, _temporary, strict=False)


def note_put_back(earlier: Outputs, paths: list[bytes]) -> list[bytes]:
    """Returns the links that it has made: the script's variables may hold a temporary folder's old names."""
    _changed.update(_stamps.keys() & paths)
    handles.go_to_ends({os.fsdecode(path) for path in paths})
    links = []
    for old, names in _paired(earlier):
        names[:-1] = [name for name in old if name != names[-1]]
        for name in names[:-1]:
            with undiverted(), suppress(OSError):
                os.symlink(names[-1], name)
                links.append(name)
    return links
