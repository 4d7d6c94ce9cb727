"""What goes back with a snapshot and is no part of the state."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from closeranks._compat import kernels
from closeranks.files import handles, journal, outputs, renamed_folders, set_up_files
from closeranks.files.diversion import undiverted
from closeranks.files.outputs import Outputs
from closeranks.files.overlay import SCRATCH
from closeranks.files.undo import LostFileError
from closeranks.state import UnrestorableError


class Surroundings(msgspec.Struct, array_like=True, frozen=True):
    logs: dict[bytes, tuple[int, int] | None] = {}
    """How far the script's logs had come."""
    shapes: bytes = b""
    """What Dynamo had seen, which decides how it compiles."""
    files: journal.Mark = ("", 0)
    gone: list[bytes] = []
    """Of the files that the set-up had written."""
    outputs: Outputs = msgspec.field(default_factory=Outputs)

    @classmethod
    def capture(cls, rank: int) -> "Surroundings":
        logs = {os.fsencode(path): mark for path, mark in handles.mark_logs().items()}
        gone = list(map(os.fsencode, set_up_files.gone()))
        return cls(logs, kernels.shape_history(), journal.mark(rank), gone, outputs.listed())

    def rewind_files(self, rank: int) -> None:
        set_up_files.remove_again(set(map(os.fsdecode, self.gone)))
        try:
            handles.rewind(rank, self.files, {os.fsdecode(path): mark for path, mark in self.logs.items()})
        except LostFileError as error:
            raise UnrestorableError(f"the job cannot go back: {error}") from None
        renamed_folders.fill_in_newcomer(self.outputs.folders, self.outputs.since)
        outputs.inherit(self.outputs)

    def restore(self, rank: int) -> None:
        self.rewind_files(rank)
        kernels.go_back_to(self.shapes)


def _file_of(rank: int) -> Path:
    return Path(os.environ[SCRATCH], f"loop-end-{rank}")


def keep_at_loop_end(rank: int, step: int) -> None:
    """A loop's last checkpoint has no snapshot beside it, and a fault after the loop goes back to it."""
    data = msgspec.msgpack.encode((step, Surroundings.capture(rank)))
    with undiverted(), suppress(KeyError, OSError):  # As for the undo log, a full disk stops no job.
        _file_of(rank).write_bytes(data)


def restore_loop_end(rank: int, step: int) -> None:
    """If this host has those of `step`."""
    try:
        with undiverted():
            kept, surroundings = msgspec.msgpack.decode(
                _file_of(rank).read_bytes(), type=tuple[int, Surroundings]
            )
    except (KeyError, OSError, msgspec.DecodeError):
        return
    if kept == step:
        surroundings.restore(rank)
