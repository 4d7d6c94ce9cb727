"""What the code between two loops reads out of tensors, as by `loss.item()` or `if accuracy > best:`.

A newcomer or a resumed job runs that code again before the weights are loaded. It is given the numbers that
were read at first, and so it stops early, picks its samples and sizes its next loop as the first run did.
"""

import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import msgspec
import numpy as np
from torch import Tensor, nn

from closeranks._util.patching import patched
from closeranks.program.readings import line_of
from closeranks.state.discovery.scope import is_scripts_code

MOST_BYTES = 16 << 20
"""Of all a job's stretches together, since every snapshot holds them."""
_STRETCH_BYTES = 1 << 20
_LINE_BYTES = 256 << 10
_METHODS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "allclose", "equal")
_FOR_LIBRARIES = "__array__"
"""This one counts whoever calls it for the script, as scikit-learn's metrics do."""
_Call = Callable[[], Any]
_Read = Callable[[str, Tensor, _Call], Any]


@contextmanager
def _intercepting(read: _Read) -> Iterator[None]:
    """Only calls that the script's own code makes, on this thread. `read` is told the line."""
    caller: tuple[int, int] | None = os.getpid(), threading.get_ident()

    def hook(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def method(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            frame = sys._getframe().f_back
            while name == _FOR_LIBRARIES and frame is not None and not is_scripts_code(frame):
                frame = frame.f_back
            is_ours = (
                type(tensor) in (Tensor, nn.Parameter) and (os.getpid(), threading.get_ident()) == caller
            )
            if not (is_ours and frame is not None and is_scripts_code(frame)):
                return real(tensor, *args, **kwargs)
            return read(f"{name} in {line_of(frame)}", tensor, partial(real, tensor, *args, **kwargs))

        method.__module__ = "torch"  # So that it pickles.
        method.__qualname__ = f"Tensor.{name}"
        return method

    with ExitStack() as hooks:
        for name in (*_METHODS, _FOR_LIBRARIES):
            hooks.enter_context(patched(Tensor, name, hook(name, getattr(Tensor, name))))
        try:
            yield
        finally:
            caller = None


def _encoded(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        value = {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    return msgspec.msgpack.encode(value)


@contextmanager
def recording(keep: Callable[[bytes], None], room: int) -> Iterator[None]:
    """A line that reads too much is left out whole, since a part of a sum would be of no use."""
    lines: dict[str, list[msgspec.Raw]] = {}
    sizes: Counter[str] = Counter()

    def read(line: str, tensor: Tensor, call: _Call) -> Any:
        value = call()
        count = tensor.numel() if isinstance(value, list | np.ndarray) else 1
        is_plain = not tensor.is_complex() and not (isinstance(value, np.ndarray) and value.dtype.hasobject)
        if not is_plain or sizes[line] + count > _LINE_BYTES:
            sizes[line] = _LINE_BYTES + 1
        else:
            lines.setdefault(line, []).append(msgspec.Raw(data := _encoded(value)))
            sizes[line] += len(data)
        return value

    with _intercepting(read):
        yield
    kept = {}
    room = min(room, _STRETCH_BYTES)
    for line in sorted(lines, key=sizes.__getitem__):
        room -= sizes[line] + len(line)
        if room >= 0 and sizes[line] <= _LINE_BYTES:
            kept[line] = lines[line]
    keep(msgspec.msgpack.encode(kept) if kept else b"")


@contextmanager
def answering(recorded: bytes) -> Iterator[None]:
    """Each line gets its own answers in their order, as far as they go."""
    lines = msgspec.msgpack.decode(recorded) if recorded else {}
    answers = {line: deque(values) for line, values in lines.items()}

    def read(line: str, tensor: Tensor, call: _Call) -> Any:
        if not answers.get(line):
            return call()
        if not isinstance(answers[line][0], dict):
            return answers[line].popleft()
        view = call()  # NumPy tries a keyword that torch refuses, and then asks again.
        value = answers[line].popleft()
        if _encoded(view) == msgspec.msgpack.encode(value):  # The script may write through it.
            return view
        return np.frombuffer(bytearray(value["data"]), value["dtype"]).reshape(value["shape"])

    with _intercepting(read):
        yield
