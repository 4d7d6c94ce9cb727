"""A checkpoint's copies of the script's own files, and their way back; `files.outputs` says which and why."""

import atexit
import hashlib
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

from closeranks.checkpoint.errors import reason_of
from closeranks.checkpoint.folder import Folder
from closeranks.checkpoint.reader import BLOCK_BYTES, Reader
from closeranks.checkpoint.schema import FileCopy, Files
from closeranks.checkpoint.storage import DiskStorage
from closeranks.files import outputs, removals
from closeranks.files.outputs import Outputs, Stamp

_ROOM_SHARE = 0.1
"""Of the disk's free space, at most, for one file."""
_digests: dict[bytes, tuple[Stamp | None, str]] = {}
"""A file that has not changed since the last checkpoint is not read again."""
_reported: set[bytes] = set()


def write(
    draft: DiskStorage,
    listed: Outputs,
    sizes: Mapping[bytes, int] = MappingProxyType({}),
    say: Callable[[str], None] = lambda text: None,
) -> Files:
    """The files as they are now, but for those that had only `sizes` at the checkpoint's step."""
    copies = []
    for path in listed.paths():
        copy = FileCopy(path, 0)
        try:
            size = _path(path).stat().st_size
            copy.size = min(size, sizes.get(path, size))
            _store(draft, copy)
        except FileNotFoundError:
            continue
        except OSError as error:  # The state matters more, so the save goes on.
            copy.digest = ""
            if path not in _reported:
                _reported.add(path)
                say(
                    f"A checkpoint could not take a copy of {os.fsdecode(path)}: {reason_of(error)}. If the "
                    "set-up of a resumed job writes it anew, the steps' work is lost, and the job stops."
                )
        copies.append(copy)
    temporary = [list(names) for names in listed.temporary]
    return Files(copies, listed.written, temporary, listed.since, listed.folders, listed.saved)


def _path(name: bytes) -> Path:
    return Path(os.fsdecode(name))


def _blocks(copy: FileCopy) -> Iterator[bytes]:
    with _path(copy.path).open("rb") as file:
        for offset in range(0, copy.size, BLOCK_BYTES):
            yield file.read(min(BLOCK_BYTES, copy.size - offset))


def _digest(blocks: Iterable[bytes], pass_on: Callable[[bytes], object] = len) -> str:
    hashed = hashlib.sha256()
    for block in blocks:
        hashed.update(block)
        pass_on(block)
    return hashed.hexdigest()


def _store(draft: DiskStorage, copy: FileCopy) -> None:
    folder = Folder(draft.path.parent)
    if copy.size > shutil.disk_usage(folder.path).free * _ROOM_SHARE:
        raise OSError("the disk has too little room")
    blocks: Iterable[bytes] = _blocks(copy)
    if copy.size <= BLOCK_BYTES:
        blocks = list(blocks)  # Once, since a thread may be rewriting it.
        copy.size = sum(map(len, blocks))
        copy.digest = _digest(blocks)
    else:
        copy.digest = _digest_of_large(copy)
        draft.path.mkdir(exist_ok=True)
        for step in folder.steps()[-1:]:
            with suppress(OSError):
                os.link(folder.path_of(step) / copy.name, draft.path / copy.name)
    try:
        with suppress(FileExistsError), draft.create(copy.name, exclusive=True) as file:
            if _digest(blocks, file.write) != copy.digest:
                raise OSError("it changed meanwhile")
    except OSError:
        (draft.path / copy.name).unlink(missing_ok=True)
        raise


def _digest_of_large(copy: FileCopy) -> str:
    stamp = outputs.stamp_of(copy.path)
    known, digest = _digests.get(copy.path, (None, ""))
    if stamp is None or known != stamp or _is_mapped(copy.path):
        digest = _digest(_blocks(copy))
        _digests[copy.path] = stamp, digest
    return digest


def _is_mapped(path: bytes) -> bool:
    """A write through a map need not change the file's time."""
    return os.path.realpath(path) + b"\n" in Path("/proc/self/maps").read_bytes()


def outputs_of(files: Files) -> Outputs:
    changed = [copy.path for copy in files.copies]
    return Outputs(files.written, changed, files.temporary, files.since, files.folders, files.saved)


def put_back(reader: Reader, files: Files) -> list[str]:
    """What this run's set-up has overwritten or removed. Returns the files that are lost."""
    earlier = outputs_of(files)
    targets = outputs.successors(earlier)
    wanted = [copy for copy in files.copies if copy.path in targets]
    kept = [copy for copy in wanted if copy.digest]
    for copy in kept:  # The reader checks each, before any file is touched.
        deque(reader.blocks(copy), maxlen=0)
    for copy in kept:
        path = _path(targets[copy.path])
        path.parent.mkdir(parents=True, exist_ok=True)
        # In place, for what holds it open; and never shorter, since other ranks may be doing the same.
        path.touch()
        with path.open("r+b") as file:
            file.writelines(reader.blocks(copy))
            file.truncate()
    for link in outputs.note_put_back(earlier, [targets[copy.path] for copy in kept]):
        atexit.register(_path(link).unlink, missing_ok=True)
    lost = [os.fsdecode(targets[copy.path]) for copy in wanted if not copy.digest]
    return lost + (removals.put_back(files.since) if files.since else [])
