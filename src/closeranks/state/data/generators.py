"""The states of the random generators that data holds, as bytes."""

import random
import struct
from typing import Any

import msgspec
import numpy as np
import torch

from closeranks.backend.devices import CPU
from closeranks.state import codec
from closeranks.state.rng import state_bytes, state_tensor

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_TWISTER = struct.Struct("625I")


def is_seeded(value: Any) -> bool:
    return value is not None and isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return state_bytes(generator.get_state())
    if isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return _TWISTER.pack(*words) + msgspec.msgpack.encode(gauss)
    if isinstance(generator, np.random.Generator):
        return codec.to_bytes(generator.bit_generator.state)
    return codec.to_bytes(generator.get_state(legacy=False))


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state_tensor(state))
    elif isinstance(generator, random.Random):
        gauss = msgspec.msgpack.decode(state[_TWISTER.size :])
        generator.setstate((random.Random.VERSION, _TWISTER.unpack_from(state), gauss))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = codec.from_bytes(state, CPU)
    else:
        generator.set_state(codec.from_bytes(state, CPU))
