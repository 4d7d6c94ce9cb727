"""What a running stream holds in its generators and iterators, such as a shuffle buffer.

No snapshot can store that. Reading the pass again makes it anew, but from the data as it is by then, and the
last batch need not show the difference. These checksums do.
"""

import os
import socket
import time
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Container, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from multiprocessing.pool import Pool
from operator import length_hint
from queue import Queue, SimpleQueue
from threading import Thread
from types import GeneratorType
from typing import Any

import msgspec
import numpy as np
import xxhash
from torch import Tensor

from closeranks._compat.internals import LoaderIterator, batches_drawn
from closeranks._compat.loaders import stream_under
from closeranks.state.data.batches import Checksum
from closeranks.state.discovery.iterators import is_opaque, parts_of, sources_of

_LARGEST = 256 << 20
"""A larger array is a corpus, and may be mapped from a file."""
_MOST_ITERATORS = 1000
_LONGEST_PASS = 365 * 86400
_BACKGROUND = (Thread, Executor, Future, Queue, SimpleQueue, Pool, AbstractEventLoop)
"""Beside one of these, timing decides how far the sources have been read."""


def _held_by(iterator: Any, where: str) -> dict[str, Any]:
    if isinstance(iterator, GeneratorType):
        if iterator.gi_frame is None or iterator.gi_running:
            return {}
        named = {f"`{name}` in": each for name, each in iterator.gi_frame.f_locals.items()}
        loops = {f"loop {number} of": each for number, each in enumerate(sources_of(iterator), 1)}
        return {f"{name} {iterator.__qualname__}": each for name, each in (named | loops).items()}
    if isinstance(iterator, LoaderIterator):  # How far its workers have got is a matter of timing.
        return {f"the place of {where}": batches_drawn(iterator), where: stream_under(iterator)}
    if is_opaque(type(iterator)):
        parts = [length_hint(iterator), *parts_of(iterator)]
        return {f"part {number} of {where}": each for number, each in enumerate(parts)}
    attributes = getattr(iterator, "__dict__", {})
    return {f"`{type(iterator).__qualname__}.{name}`": each for name, each in attributes.items()}


def _is_of_this_run(value: Any) -> bool:
    if type(value) is float:
        return abs(value - time.time()) < _LONGEST_PASS
    return type(value) in (int, str) and value in (os.getpid(), socket.gethostname())


def variables_of(stream: Iterator[Any], found: Container[int]) -> dict[str, int]:
    """A checksum for each, by name. `found` has the ids of the data's own objects, which a restore sets."""
    iterators = [(stream, "the stream")]
    met = {id(stream)}

    def plain(value: Any) -> Any:
        if isinstance(value, Iterator):
            if id(value) not in met and id(value) not in found and len(met) < _MOST_ITERATORS:
                met.add(id(value))
                iterators.append((value, name))
        elif isinstance(value, Tensor | np.ndarray | np.generic):
            is_corpus = isinstance(value, np.memmap) or value.nbytes > _LARGEST
            return list(value.shape) if is_corpus else Checksum(value).value()
        elif isinstance(value, deque):
            return list(value)
        return None

    encoder = msgspec.msgpack.Encoder(enc_hook=plain)
    checksums = {}
    for number, (iterator, where) in enumerate(iterators):
        held = _held_by(iterator, where)
        if any(issubclass(type(value), _BACKGROUND) for value in held.values()):
            continue
        if isinstance(iterator, GeneratorType) and iterator.__qualname__.startswith("tqdm"):  # By the clock.
            held = {name: value for name, value in held.items() if isinstance(value, Iterator)}
        for name, value in held.items():
            with suppress(OverflowError, RuntimeError, ReferenceError, TypeError, ValueError):
                encoded = b"" if id(value) in found or _is_of_this_run(value) else encoder.encode(value)
                checksums[f"{number} {name}"] = xxhash.xxh3_64_intdigest(encoded) >> 1
    return checksums
