"""A flight recorder that outlives its process: a fixed ring in memory that the agent owns.

The agent makes one `Ring` for each worker and passes the descriptor on:

    ring = Ring()
    subprocess.Popen(command, pass_fds=[ring.fd], ...)

The worker's backend writes to it. `Recorder()` with no descriptor has a private ring of its own:

    recorder = Recorder(fd)
    recorder.identify(rank=2, world_size=8)         # when seated; host and pid default to this process's
    recorder.enter_term(0)                          # sequence numbers restart
    recorder.enter_step(203, attempt=0)
    dp = recorder.declare_group("3", "dp", [0, 2, 4, 6], comm_lib="nccl", comm_lib_version="2.28.9")
    token = recorder.begin(dp, "all_reduce", [tensor], [tensor], reduction="sum")
    recorder.finish(token)                          # or .fail(token); from any thread
    token = recorder.begin(dp, "send", [tensor], peer=4)      # `peer` and `root` are global ranks
    token = recorder.begin(votes, COMMIT)           # the vote, on a group of its own

The agent reads it while the worker runs and after it is gone, and keeps it in the run folder:

    recording = ring.read(last=256)                 # a `Recording`, which msgspec encodes
    recording = ring.read(since=recording.settled)  # only what is new or was unfinished
    recording.ending = Ending(returncode=-9)        # what the agent knows, for a diagnosis
    ring.copy().save(run_dir, ending=Ending(returncode=-9), stacks=text)

`Ring.copy` only copies the memory. `RingCopy.save` may block on a slow file system, so call it from a
thread. `load` reads a saved ring, and `to_torch_dump` converts a recording for `torchfrtrace`.
"""

from closeranks.recorder.export import to_torch_dump
from closeranks.recorder.files import RingCopy, load
from closeranks.recorder.layout import RingError
from closeranks.recorder.records import (
    COMMIT,
    Ending,
    Group,
    Identity,
    Outcome,
    Record,
    Recording,
    Site,
)
from closeranks.recorder.ring import Ring
from closeranks.recorder.writer import Recorder

__all__ = [
    "COMMIT",
    "Ending",
    "Group",
    "Identity",
    "Outcome",
    "Record",
    "Recorder",
    "Recording",
    "Ring",
    "RingCopy",
    "RingError",
    "Site",
    "load",
    "to_torch_dump",
]
