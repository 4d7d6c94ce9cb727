"""Checkpoints, which plain DCP can read. Only manager.py communicates.

schema.py        what is stored beside the tensors     convert.py    from and to a running job's classes
storage.py       one checkpoint's files                folder.py     names, publishing and pruning
keys.py          the keys under which DCP finds state  trees.py      outlines, without the script
description.py   what a writer needs of live objects   writer.py     one rank's part
indexes.py       the indexes over all parts            reader.py     checked reads
loader.py        back into the same layout             reshard.py    into another layout
manager.py       when the step loop saves and resumes  hold.py       one job at a time in a folder
settings.py      changed settings, on resuming         stopping.py   SIGTERM, and the exit status
file_copies.py   the script's files that a resume needs
"""

from closeranks.checkpoint.description import describe
from closeranks.checkpoint.errors import CheckpointError, DamagedError, UnreadableError
from closeranks.checkpoint.folder import Folder
from closeranks.checkpoint.indexes import seal
from closeranks.checkpoint.loader import load
from closeranks.checkpoint.reader import Reader
from closeranks.checkpoint.storage import DiskStorage, MemoryStorage
from closeranks.checkpoint.writer import capture, write_copy

__all__ = [
    "CheckpointError",
    "DamagedError",
    "DiskStorage",
    "Folder",
    "MemoryStorage",
    "Reader",
    "UnreadableError",
    "capture",
    "describe",
    "load",
    "seal",
    "write_copy",
]
