"""The process's own random generators: Python's, NumPy's, and torch's for the CPU and the device."""

import ctypes
import hashlib
import random
import struct
from typing import Any

import msgspec
import numpy as np
import torch

from closeranks._compat.dtensor_generator import is_synchronised, set_synchronised

_WORDS = struct.Struct("625I")
_TWISTER = struct.Struct("2496si")
_NumPyState = tuple[bytes, int, int, float]
"""The key, the position in it, and a spare normal variate: whether there is one, and its value."""


class _NumPy:
    """NumPy's `get_state` and `set_state` take a tenth of a millisecond each, several times a step.

    So the twister's memory is used directly, for as long as the generator is known to hold no spare variate.
    """

    def __init__(self) -> None:
        self._known: _NumPyState | None = None

    def _address(self) -> int | None:
        """Of the twister, if it is as it was last seen, with no spare."""
        twister, known = np.random.get_bit_generator(), self._known  # type: ignore[attr-defined]
        if known is None or known[2] or type(twister) is not np.random.MT19937:
            return None
        address: int = twister.ctypes.state_address
        return address if _TWISTER.unpack(ctypes.string_at(address, _TWISTER.size)) == known[:2] else None

    def capture(self) -> _NumPyState:
        if self._known is None or self._address() is None:
            state: Any = np.random.get_state()
            self._known = state[1].tobytes(), state[2], state[3], state[4]
        return self._known

    def restore(self, state: _NumPyState) -> None:
        address = self._address()
        if address is None or state[2]:
            np.random.set_state(("MT19937", np.frombuffer(state[0], np.uint32), *state[1:]))
        else:
            ctypes.memmove(address, _TWISTER.pack(*state[:2]), _TWISTER.size)
        self._known = state


_numpy = _NumPy()


class Generators(msgspec.Struct, array_like=True, frozen=True):
    python: bytes
    python_gauss: float | None
    numpy: _NumPyState
    cpu: bytes
    device: bytes
    is_synchronised: bool = False
    """Whether DTensor has made its one broadcast of the device's generator."""

    @classmethod
    def capture(cls, device: torch.device) -> "Generators":
        _, words, gauss = random.getstate()
        on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        return cls(
            _WORDS.pack(*words),
            gauss,
            _numpy.capture(),
            state_bytes(torch.get_rng_state()),
            b"" if on_device is None else state_bytes(on_device),
            is_synchronised(),
        )

    def restore(self, device: torch.device) -> None:
        random.setstate((random.Random.VERSION, _WORDS.unpack(self.python), self.python_gauss))
        _numpy.restore(self.numpy)
        torch.set_rng_state(state_tensor(self.cpu))
        if self.device and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(state_tensor(self.device), device)
            set_synchronised(self.is_synchronised, device)


def state_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def state_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def seed_from(state: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(state, digest_size=4).digest())


def reseed_from(generators: Generators, epoch: int, device: torch.device) -> None:
    """Start streams that are unrelated to those of `generators`, and follow from them and `epoch`.

    Each is seeded from its own kind, since a script often seeds only the ones that it uses.
    """
    salt = str(epoch).encode()
    random.seed(seed_from(generators.python + salt))
    np.random.seed(seed_from(generators.numpy[0] + b"%d/" % generators.numpy[1] + salt))
    torch.default_generator.manual_seed(seed_from(generators.cpu + salt))
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed_from(generators.device + salt))
