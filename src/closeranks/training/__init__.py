"""The job and its step loop.

job.py        cr.init and Job                     seat.py      the worker's side of the protocol
loop.py       the loop, without recovery          guarded.py   the loop in which a step is a transaction
step.py       what the user's code sees           habits.py    what a loop does around its commit
votes.py      the vote                            keeping.py   when snapshots are taken
recovery.py   from a fault to the next term       handover.py  large state, from a peer to a newcomer
shard.py      cr.shard                            saving.py    when checkpoints are written and read
"""

from closeranks.training.job import Job, init
from closeranks.training.replicate import replicate
from closeranks.training.shard import shard
from closeranks.training.step import Step

__all__ = ["Job", "Step", "init", "replicate", "shard"]
