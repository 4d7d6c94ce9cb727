"""Checkpoints on disk, which plain DCP can read. Nothing here communicates.

documents.py   what is stored beside the tensors       folder.py       names, publishing and pruning
naming.py      the keys under which DCP finds state    writing.py      one rank's part
sealing.py     the indexes over all parts              reading.py      checked reads
loading.py     back into the same layout               resharding.py   into another layout
"""

from closeranks.state.checkpoints.folder import Folder
from closeranks.state.checkpoints.loading import load
from closeranks.state.checkpoints.reading import DamagedError
from closeranks.state.checkpoints.sealing import seal
from closeranks.state.checkpoints.writing import capture, write_part

__all__ = ["DamagedError", "Folder", "capture", "load", "seal", "write_part"]
