"""Reads files in child processes.

An unpickler that refuses every class runs no code, but a few damaged bytes can still make it ask for
gigabytes, overflow its stack or hash for ever. In a child with limits, that costs one file and a warning.
Children also use every core, and give each dump's memory back.
"""

import gc
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec

from closeranks.diagnosis.readers import limits
from closeranks.diagnosis.readers.items import AnyItem, Item, Refused, open_files, printable, read_item
from closeranks.diagnosis.readers.unpack import Leaf, PastLimitError

_MAX_CHILDREN = 8
_FILES_PER_CHILD = 16
_MEMORY_FLOOR, _MEMORY_PER_BYTE = 256 * limits.MB, 30
_SECONDS_FLOOR, _SECONDS_PER_BYTE = 2.0, 1.0 / limits.MB


class _Reading(Item):
    """The child is about to read this file."""


class _Finished(Item):
    """The child is done with one path."""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(AnyItem | _Reading | _Finished).decode


class _LimitedLeaf(Leaf):
    """Once its bytes are read, sets limits in proportion to them. They hold until the next file."""

    def read(self) -> bytes:
        data = super().read()
        _limit_memory(_MEMORY_FLOOR + _MEMORY_PER_BYTE * len(data))
        signal.setitimer(signal.ITIMER_PROF, _SECONDS_FLOOR + _SECONDS_PER_BYTE * len(data))
        return data


def _limit_memory(more: int) -> None:
    if sys.platform != "linux":
        return
    used = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    soft = used + more if hard == resource.RLIM_INFINITY else min(used + more, hard)
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _serve(pipe: Connection, paths: Sequence[Path], skip: int, logs: bool) -> None:
    """A child's life. It passes over the first `skip` files in the first path."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPROF, signal.SIGSEGV, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.disable()  # A dump is a tree, and collecting during a load would double its cost.
    for path in paths:
        try:
            _limit_memory(4 * limits.DUMP_BYTES)
            for index, leaf in enumerate(open_files(path)):
                if index < skip:
                    continue
                pipe.send_bytes(_encode(_Reading(printable(leaf.name))))
                if isinstance(leaf, Leaf):
                    item = read_item(_LimitedLeaf(leaf.name, leaf.head, leaf.stream), logs=logs)
                else:
                    item = leaf
                try:
                    message = _encode(item)
                except (TypeError, ValueError, OverflowError) as error:
                    message = _encode(Refused(item.name, f"it is damaged ({error})"))
                pipe.send_bytes(message)
                signal.setitimer(signal.ITIMER_PROF, 0)
                _limit_memory(4 * limits.DUMP_BYTES)
        except (PastLimitError, MemoryError) as error:
            why = str(error) or "unpacking it needs more memory than the limit"
            pipe.send_bytes(_encode(Refused(printable(str(path)), why)))
        pipe.send_bytes(_encode(_Finished("")))
        skip = 0


@dataclass
class _Child:
    process: BaseProcess
    paths: Sequence[Path]
    begun: int
    """Files begun in the current path."""
    finished: int = 0
    reading: str | None = None


def read_all(paths: Sequence[Path], *, logs: bool, advance: Callable[[], None]) -> Iterator[AnyItem]:
    """Everything in `paths`, in no fixed order. `advance` is called once for each path."""
    children: dict[Connection, _Child] = {}

    def start(share: Sequence[Path], skip: int = 0) -> None:
        if not share:
            return
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(theirs, share, skip, logs))
        with warnings.catch_warnings():  # The child takes no lock that another thread could have held.
            warnings.simplefilter("ignore", DeprecationWarning)
            process.start()
        theirs.close()
        children[ours] = _Child(process, share, skip)

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = min(_MAX_CHILDREN, cores, 1 + len(paths) // _FILES_PER_CHILD)
    try:
        for index in range(count):
            start(paths[index::count])
        while children:
            for pipe in wait(list(children)):
                assert isinstance(pipe, Connection)
                child = children[pipe]
                try:
                    message = _decode(pipe.recv_bytes())
                except msgspec.DecodeError as error:
                    message = Refused(child.reading or "", f"it is damaged ({error})")
                except (EOFError, OSError):
                    _reap(pipe, children.pop(pipe))
                    if rest := child.paths[child.finished :]:
                        why = "it is damaged, or past the limits of nesting, memory or time"
                        yield Refused(child.reading or printable(str(rest[0])), why)
                        start(rest, child.begun) if child.reading else start(rest[1:])
                    continue
                if isinstance(message, _Reading):
                    child.reading, child.begun = message.name, child.begun + 1
                elif isinstance(message, _Finished):
                    child.finished, child.begun = child.finished + 1, 0
                    advance()
                else:
                    child.reading = None
                    yield message
    finally:
        for pipe, child in children.items():
            _reap(pipe, child)


def _reap(pipe: Connection, child: _Child) -> None:
    pipe.close()
    child.process.kill()
    child.process.join()
