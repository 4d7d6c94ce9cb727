"""The states of Python's and NumPy's global generators, which are both Mersenne twisters.

Their own functions take up to a tenth of a millisecond, and a step needs them six times. So a twister's
memory is read and written directly, wherever it was seen to agree with those functions.
"""

import ctypes
import random
import struct
import sys
from typing import Any

import numpy as np

_KEY_BYTES = 624 * 4
_WORDS = struct.Struct("625I")
_POSITION = struct.Struct("i")

NumPyState = tuple[bytes, int, int, float]
"""The key, the position in it, and a spare normal variate: whether there is one, and its value."""


def _memory(address: int) -> memoryview:
    return memoryview((ctypes.c_char * _WORDS.size).from_address(address)).cast("B")


class PythonTwister:
    """Its state is the key and then the position. CPython keeps them the other way round."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._memory: memoryview | None = None
        start = object.__basicsize__
        if sys.implementation.name == "cpython" and random.Random.__basicsize__ >= start + _WORDS.size:
            expected = self.capture()
            self._memory = _memory(id(self._generator) + start)
            if self.capture() != expected:
                self._memory = None

    def capture(self) -> tuple[bytes, float | None]:
        """With the spare normal variate."""
        if self._memory is None:
            _, words, gauss = random.getstate()
            return _WORDS.pack(*words), gauss
        data = self._memory.tobytes()
        return data[4:] + data[:4], self._generator.gauss_next

    def restore(self, words: bytes, gauss: float | None) -> None:
        if self._memory is None or not 0 <= _POSITION.unpack_from(words, _KEY_BYTES)[0] <= 624:
            random.setstate((random.Random.VERSION, _WORDS.unpack(words), gauss))
        else:
            self._memory[:], self._generator.gauss_next = words[_KEY_BYTES:] + words[:_KEY_BYTES], gauss


class NumPyTwister:
    """The spare variate is not in the twister, so its memory serves only while there is known to be none."""

    def __init__(self) -> None:
        self._known: NumPyState | None = None
        self._known_bytes = b""
        self._twister: Any = None
        self._memory = memoryview(b"")

    def _is_as_known(self) -> bool:
        """Whether nothing was drawn since it was last seen, with no spare."""
        twister = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if twister is not self._twister:
            is_twister = type(twister) is np.random.MT19937
            self._twister, self._known = twister, None
            self._memory = _memory(twister.ctypes.state_address) if is_twister else memoryview(b"")
        return self._known is not None and not self._known[2] and self._memory.tobytes() == self._known_bytes

    def _note(self, state: NumPyState) -> None:
        self._known, self._known_bytes = state, state[0] + _POSITION.pack(state[1])

    def capture(self) -> NumPyState:
        if not self._is_as_known():
            state: Any = np.random.get_state()
            self._note((state[1].tobytes(), state[2], state[3], state[4]))
        assert self._known is not None
        return self._known

    def restore(self, state: NumPyState) -> None:
        is_direct = self._is_as_known() and not state[2]
        self._note(state)
        if is_direct:
            self._memory[:] = self._known_bytes
        else:
            np.random.set_state(("MT19937", np.frombuffer(state[0], np.uint32), *state[1:]))
