"""Optimizers that know their groups. Each wraps a stock optimizer, and is a ``torch.optim.Optimizer``.

What a step loop may rely on:

- Nothing persistent changes before ``step()`` is entered, and no gradient of ours outlives ``step()``.
- ``step()`` may issue collectives (the norm, the gather), and changes state after them.
- ``state_dict()`` does not communicate. It has the stock shape and holds live tensors: a master weight is
  ``state[i]["master"]``, a slice is a ``DTensor``, and the loss scale is in the first parameter group.
- ``load_state_dict()`` does not communicate, works on a fresh optimizer, and keeps every bit. Like torch's,
  it adopts the tensors that it is given. Restore through it, never by writing to ``optimizer.state``.
- ``state_is_sharded`` tells whether the state differs between data-parallel peers.
"""

from closeranks.optim.loss_scale import LossScale
from closeranks.optim.optimizers import (
    DistributedOptimizer,
    Fp32Optimizer,
    FullyShardedOptimizer,
    MixedPrecisionOptimizer,
)

__all__ = [
    "DistributedOptimizer",
    "Fp32Optimizer",
    "FullyShardedOptimizer",
    "LossScale",
    "MixedPrecisionOptimizer",
]
