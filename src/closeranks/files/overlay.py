"""A private view of the file system: reads fall through to the real one, and changes go to scratch files."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count

SCRATCH = "CLOSERANKS_SCRATCH"
"""A folder that the agent removes, so that a worker that is killed leaves nothing."""
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def absolute(path: object, dir_fd: int | None = None) -> str | None:
    """With links resolved in all but the last part. None for a descriptor, and for the kernel's files."""
    if not isinstance(path, str | bytes | os.PathLike) or not (name := os.fsdecode(path)):
        return None
    if dir_fd is not None:
        name = os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), name)
    folder, last = os.path.split(os.path.abspath(name))
    found = os.path.join(os.path.realpath(folder), last)
    is_kernels = found.startswith(("/proc/", "/sys/", "/dev/")) and not found.startswith("/dev/shm/")
    return None if is_kernels else found


def is_writing(flags: int) -> bool:
    return bool(flags & _WRITING)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _upwards(path: str) -> Iterator[str]:
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


class Overlay:
    """Maps the paths that have been changed to where their contents are. All paths are absolute.

    A backing path is private if this overlay made it, and only private ones are ever changed. `may_be_real`
    says of a path that does not exist whether to make it in the real file system.
    """

    def __init__(self, may_be_real: Callable[[str], bool]) -> None:
        self._may_be_real = may_be_real
        self._backing: dict[str, str | None] = {}
        """None for what has been removed. An entry covers all below it that has no entry of its own."""
        self._private: set[str] = set()
        self._scratch: str | None = None
        self._numbers = count()
        self.unprotected: list[tuple[float, float]] = []
        """A file that last changed within one of these spans of time counts as private."""
        self.makes_folders = False
        """For code that has run before, when another rank had made a folder that is gone by now."""

    def __bool__(self) -> bool:
        return bool(self._backing)

    def locate(self, path: str) -> str:
        """Where to read `path`. The answer need not exist."""
        for above in _upwards(path):
            if above in self._backing:
                if (backing := self._backing[above]) is None:
                    raise _error(errno.ENOENT, path)
                return backing + path[len(above) :]
        return path

    def _find(self, path: str) -> str | None:
        with suppress(FileNotFoundError):
            if os.path.lexists(backing := self.locate(path)):
                return backing
        return None

    def _existing(self, path: str) -> str:
        if (backing := self._find(path)) is None:
            raise _error(errno.ENOENT, path)
        return backing

    def is_private(self, backing: str) -> bool:
        if any(above in self._private for above in _upwards(backing)):
            return True
        is_file = self.unprotected and os.path.isfile(backing) and not os.path.islink(backing)
        if is_file and any(began <= os.path.getctime(backing) < ended for began, ended in self.unprotected):
            self._private.add(backing)
        return backing in self._private

    def is_foreign(self, path: str) -> bool:
        """Whether it exists, and must not be changed."""
        backing = self._find(path)
        return backing is not None and not self.is_private(backing)

    def names_in(self, path: str) -> list[str]:
        names = set(os.listdir(self.locate(path)))
        names.update(os.path.basename(known) for known in self._backing if os.path.dirname(known) == path)
        return sorted(name for name in names if self._find(os.path.join(path, name)))

    def folders(self) -> list[str]:
        """Those that it has made or moved."""
        return [path for path, backing in self._backing.items() if backing and os.path.isdir(backing)]

    def changed_listing(self, path: str) -> list[str] | None:
        """None if the folder is as it really is, which a data set of a million files should be."""
        is_changed = self.locate(path) != path or any(
            os.path.dirname(known) == path for known in self._backing
        )
        return self.names_in(path) if is_changed else None

    def _place_for(self, path: str) -> str:
        """A private place that is free, for what is to appear at `path`."""
        parent = os.path.dirname(path)
        if self.makes_folders and self._find(parent) is None:
            os.mkdir(self.for_creating(parent))
        if not os.path.isdir(self._existing(parent)):
            raise _error(errno.ENOTDIR, path)
        is_free = os.path.isdir(parent) and not os.path.lexists(path)
        if is_free and (self.is_private(parent) or self._may_be_real(path)):
            self._private.add(path)
            return path
        if self._scratch is None:
            self._scratch = tempfile.mkdtemp(prefix="closeranks-overlay-", dir=os.environ.get(SCRATCH))
            self._private.add(self._scratch)
        folder = os.path.join(self._scratch, str(next(self._numbers)))
        os.mkdir(folder)
        return os.path.join(folder, os.path.basename(path))  # torch.save writes the name into the file.

    def _set(self, path: str, backing: str | None) -> None:
        for known in [known for known in self._backing if known.startswith(path + "/")]:
            del self._backing[known]
        self._backing[path] = backing

    def for_writing(self, path: str, flags: int) -> str:
        """Where to open `path` with these flags of `os.open`."""
        found = self._find(path)
        if found is not None and flags & os.O_EXCL and flags & os.O_CREAT:
            raise _error(errno.EEXIST, path)
        if found is None and not flags & os.O_CREAT:
            raise _error(errno.ENOENT, path)
        if found is not None and os.path.islink(found):
            with suppress(FileNotFoundError):
                os.stat(found)  # Raises for a loop of links.
            target = os.path.join(os.path.dirname(path), os.readlink(found))
            return self.for_writing(os.path.normpath(target), flags)
        if found is not None and (self.is_private(found) or not os.path.isfile(found)):
            return found
        place = self._place_for(path)
        if found is not None:
            with open(place, "xb"):
                if not flags & os.O_TRUNC:
                    shutil.copyfile(found, place)
        self._backing[path] = place
        return place

    def for_creating(self, path: str) -> str:
        """Where to make a folder or a link."""
        if self._find(path) is not None:
            raise _error(errno.EEXIST, path)
        place = self._place_for(path)
        self._set(path, place)
        return place

    def remove_file(self, path: str) -> None:
        backing = self._existing(path)
        if os.path.isdir(backing) and not os.path.islink(backing):
            raise _error(errno.EISDIR, path)
        self.remove_tree(path)

    def remove_folder(self, path: str) -> None:
        if self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)
        self.remove_tree(path)

    def remove_tree(self, path: str) -> None:
        backing = self._existing(path)
        below = [found for known, found in self._backing.items() if found and known.startswith(path + "/")]
        for doomed in filter(self.is_private, [*below, backing]):
            if os.path.isdir(doomed) and not os.path.islink(doomed):
                shutil.rmtree(doomed)
            elif os.path.lexists(doomed):
                os.unlink(doomed)
            self._private.discard(doomed)
        self._set(path, None)

    def rename(self, source: str, target: str) -> None:
        """Nothing foreign is copied, since a folder of checkpoints can be very large."""
        backing = self._existing(source)
        if source == target:
            return
        if (replaced := self._find(target)) is not None:
            is_folder = os.path.isdir(backing) and not os.path.islink(backing)
            if is_folder and not os.path.isdir(replaced):
                raise _error(errno.ENOTDIR, target)
            (self.remove_folder if is_folder else self.remove_file)(target)
        below = {known: found for known, found in self._backing.items() if known.startswith(source + "/")}
        if not os.path.isdir(self._existing(os.path.dirname(target))):
            raise _error(errno.ENOTDIR, target)
        moved = backing
        if self.is_private(backing):
            moved = shutil.move(backing, self._place_for(target))
            self._private.discard(backing)
        self._set(source, None)
        self._set(target, moved)
        for known, found in below.items():
            if found is not None and found.startswith(backing + "/"):
                found = moved + found[len(backing) :]
            self._backing[target + known[len(source) :]] = found

    def discard(self) -> None:
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch = None
        self._backing.clear()
        self._private.clear()
