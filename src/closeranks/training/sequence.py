"""A script's loops, one after another.

Steps are numbered through all of them, wherever closeranks speaks of one; only `step.index` starts again. To
get to a later loop, a newcomer or a resumed job passes through the earlier ones without a step. Each leaves
the variables and the generators as it did when it ran, and the code between them runs with its writes
diverted, since the weights are not yet the right ones. What it reads of them is answered; see `tensor_reads`.
"""

import atexit
import sys
from contextlib import ExitStack

from msgspec.structs import replace

from closeranks.checkpoint.errors import LaterLoopError
from closeranks.checkpoint.stopping import fail_at_exit
from closeranks.files import handles, interception, outputs, trackers
from closeranks.files.diversion import Diversion, Purpose, diverting, owe_folders
from closeranks.state.protected import LoopEnd, ProtectedState
from closeranks.training import tensor_reads


class LoopSequence:
    """A `Job` holds one. Each `Loop` asks it where it begins, and tells it how it ended."""

    def __init__(self) -> None:
        self.ends: list[LoopEnd] = []
        """Of the loops that this process has run or passed."""
        self.has_resumed = False
        """Whether this process has skipped steps that an earlier one ran."""
        self._ahead: list[LoopEnd] = []
        self._stretch = ExitStack()

    @property
    def is_behind(self) -> bool:
        return len(self.ends) < len(self._ahead)

    def aim_at(self, ends: list[LoopEnd]) -> None:
        """The state to go on from is that of the loop after these."""
        self._ahead = ends
        self.has_resumed = True
        atexit.unregister(self._complain)
        atexit.register(self._complain)

    def reach_loop(self) -> None:
        self._stretch.close()
        if not self.is_behind:
            atexit.unregister(self._complain)

    def check_arrived(self) -> None:
        if self.is_behind:
            raise LaterLoopError(self._ahead)

    def note_end(self, state: ProtectedState, steps: int) -> None:
        self.ends = [*state.earlier_loops, state.loop_end(steps)]
        if state.finder is not None:
            room = tensor_reads.MOST_BYTES - sum(len(end.reads) for end in self.ends)
            self._stretch.enter_context(tensor_reads.recording(self._keep_reads, room))

    def _keep_reads(self, reads: bytes) -> None:
        self.ends[-1] = replace(self.ends[-1], reads=reads)

    def pass_loop(self, state: ProtectedState) -> None:
        self.ends = self._ahead[: len(self.ends) + 1]
        state.pass_loop(self.ends[-1])
        self._stretch.enter_context(trackers.muted())
        self._stretch.enter_context(tensor_reads.answering(self.ends[-1].reads))

    def divert_writes(self) -> None:
        """Until the next loop. The last stretch may fill a cache that this host lacks, but no other file:
        that could be a checkpoint of the wrong weights.

        Ranks that pass together may exchange files in a temporary folder.
        """
        interception.install()
        diversion = Diversion(
            Purpose.PASSING if self.is_behind else Purpose.SET_UP, is_provisional=lambda: True
        )
        diversion.overlay.makes_folders = True
        diversion.is_meeting_place = outputs.is_fresh_temporary
        self._stretch.enter_context(diverting(diversion))
        self._stretch.callback(owe_folders, diversion)
        self._stretch.callback(handles.reconnect_all, diversion)

    def _complain(self) -> None:
        if hasattr(sys, "last_value"):  # An exception has ended it, and is the better explanation.
            return
        print(
            f"closeranks: the job was to go on in the script's loop number {len(self._ahead) + 1}, but the "
            f"script ended after {len(self.ends)}. On the way there, the code between two loops runs again "
            "before the weights are loaded, and it has decided by them in a way that was not recorded, as by "
            "a library's call or a tensor's shape. Decide that inside a loop. Or the script resumes from a "
            "file of its own as well: leave that to checkpoint_dir=.",
            file=sys.stderr,
            flush=True,
        )
        fail_at_exit()
