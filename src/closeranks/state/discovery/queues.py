"""What a queue is to the loop, which follows from the threads and processes that use it.

One that no other thread uses is a container. One that a thread fills of its own accord, and that the loop
waits on, is an iterator whose place is in that thread. Any other is plumbing.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from multiprocessing import connection
from multiprocessing import queues as process_queues
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import Empty, Queue, SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from closeranks._compat import cpython
from closeranks.state.discovery import prefetchers, syntax, threads
from closeranks.state.discovery.background import background, is_served
from closeranks.state.discovery.scope import is_scripts_code

_ENDING_SECONDS = 0.2
"""A thread that has handed over its last item is gone by then."""
ADVICE = (
    "a queue that another thread or process fills and the loop takes from, and its place cannot be restored. "
    "Give what that reads to job.steps as data=. If no result depends on it, mark it with cr.transient."
)
OF_PROCESSES = process_queues.Queue, process_queues.SimpleQueue, Connection


@dataclass
class _Use:
    is_shared: bool = False
    has_requests: bool = False
    """Whether the main thread has put something in."""
    is_filled_ahead: bool = False
    taken: int = 0
    """How often the main thread has waited for an item."""
    filler: threading.Thread | None = None
    """The last thread to put something in unasked, of those that the loop has started."""
    is_filled_often: bool = False
    takers: set[threading.Thread] = field(default_factory=set)
    """The other threads that wait for its items."""


_uses: "WeakKeyDictionary[Queue[Any], _Use]" = WeakKeyDictionary()
_serving: "WeakSet[threading.Thread]" = WeakSet()
"""Threads that work on what the main thread hands them."""
_shared: "WeakSet[SimpleQueue[Any]]" = WeakSet()
_early: "list[WeakSet[threading.Thread]]" = []
"""The threads that there were when the last loop began."""
_handed: "WeakKeyDictionary[Any, _Use]" = WeakKeyDictionary()
"""The queues that the set-up gave to a process. Those of one process have one entry between them."""
_other_ends: "WeakKeyDictionary[Any, Callable[[], Any]]" = WeakKeyDictionary()


def _use_of(queue: Queue[Any]) -> _Use:
    """The calling thread uses it."""
    use = (_uses.get(queue) or _uses.setdefault(queue, _Use())) if is_queue(type(queue)) else _Use()
    if threading.current_thread() is not threading.main_thread():
        use.is_shared = True
    return use


def _between_processes(real: Callable[..., Any], *, is_get: bool) -> Callable[..., Any]:
    @wraps(real)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        if _early and self in _handed and is_scripts_code(sys._getframe(1)):
            use = _handed[self]
            use.has_requests |= not is_get
            may_block = is_get and bool(arguments[0] if arguments else options.get("block", True))
            use.taken += may_block and not prefetchers.is_draining(sys._getframe(1))
        return real(self, *arguments, **options)

    return call


def _watch_processes() -> None:
    real_start = BaseProcess.start
    real_pipe = connection.Pipe

    @wraps(real_start)
    def start(self: Any) -> None:
        held = arguments = [*self._args, *self._kwargs.values(), *vars(self).values()]
        if not _early:
            ends = [_other_ends.get(each, lambda: None)() for each in held if isinstance(each, Connection)]
            use = _Use(has_requests=None in ends)
            held = [*(each for each in held if not isinstance(each, Connection)), *ends]
            _handed.update({each: use for each in held if isinstance(each, OF_PROCESSES)})
        may_serve = any(type(each).__module__.startswith("multiprocessing.") for each in arguments)
        real_start(self)
        if not (may_serve or self.daemon):
            background.note(self, lambda _: self._closed or not self.is_alive(), sys._getframe(1))

    @wraps(real_pipe)
    def pipe(*arguments: Any, **options: Any) -> Any:
        one, other = real_pipe(*arguments, **options)
        _other_ends.update({one: ref(other), other: ref(one)})
        return one, other

    BaseProcess.start = start  # type: ignore[method-assign]
    connection.Pipe = pipe
    for kind in OF_PROCESSES:
        for name in ("get", "recv", "put", "put_nowait", "send", "send_bytes"):
            if hasattr(kind, name):
                setattr(kind, name, _between_processes(getattr(kind, name), is_get=name in ("get", "recv")))


def place_between_processes(queue: Any) -> int:
    """A process that the loop hands work is plumbing."""
    use = _handed.get(queue, _Use())
    return 0 if use.has_requests else use.taken


@cache
def watch() -> None:
    """For the life of the process."""
    real_put = Queue.put
    real_get = Queue.get

    @wraps(real_put)
    def put(self: Queue[Any], item: Any, block: bool = True, timeout: float | None = None) -> None:
        use = _use_of(self)
        thread = threading.current_thread()
        if thread is threading.main_thread():
            use.has_requests = True
        elif thread not in _serving and not thread.name.startswith("ThreadPoolExecutor"):
            use.is_filled_ahead |= not _early or thread in _early[0]
            use.is_filled_often = use.filler is thread
            use.filler = thread
        real_put(self, item, block, timeout)
        if use.takers:
            background.note(self, lambda _: is_served(self, use.takers), sys._getframe(1))

    @wraps(real_get)
    def get(self: Queue[Any], block: bool = True, timeout: float | None = None) -> Any:
        use = _use_of(self)
        thread = threading.current_thread()
        is_main = thread is threading.main_thread()
        if block and not is_main and thread not in use.takers:
            use.takers = {thread, *filter(threading.Thread.is_alive, use.takers)}
        item = real_get(self, block, timeout)
        if is_main:
            use.taken += bool(block) and not prefetchers.is_draining(sys._getframe(1))
        elif use.has_requests:
            _serving.add(thread)
        return item

    for thread, stack in syntax.stacks().items():
        for frame in stack:
            if frame.f_code is real_get.__code__ and is_queue(type(queue := frame.f_locals["self"])):
                _uses.setdefault(queue, _Use()).takers.add(thread)
    Queue.put = put  # type: ignore[method-assign]
    Queue.get = get  # type: ignore[method-assign]
    _watch_processes()


def set_up_begins() -> None:
    _early.clear()


def loop_begins() -> None:
    _early[:] = [WeakSet(threading.enumerate())]


def is_queue(kind: type) -> bool:
    return issubclass(kind, Queue) and kind.__hash__ is not None


def is_container(queue: Any) -> bool:
    """A thread may have been waiting on it since before `watch`."""
    is_awaited = queue.not_empty._waiters or queue.not_full._waiters
    return not (is_awaited or _uses.get(queue, _Use()).is_shared) and hasattr(queue, "queue")


def has_taker(queue: Any) -> bool:
    return is_queue(type(queue)) and any(each.is_alive() for each in _uses.get(queue, _Use()).takers)


def items_of(queue: Any) -> list[Any]:
    return list(queue.queue) if is_container(queue) else []


def fill(queue: Any, items: list[Any]) -> None:
    with queue.mutex:
        if is_container(queue):
            queue.unfinished_tasks = max(queue.unfinished_tasks + len(items) - len(queue.queue), len(items))
            queue.queue.clear()
            queue.queue.extend(items)


def place_of(queue: Queue[Any]) -> int:
    """A thread that a step has started is a prefetcher if it, or what it has made, outlasts the step."""
    use = _uses.get(queue, _Use())
    if use.taken and use.is_filled_often and use.filler is not None and not use.is_filled_ahead:
        use.filler.join(_ENDING_SECONDS)
        use.is_filled_ahead = use.filler.is_alive() or not queue.empty()
    return use.taken if use.is_filled_ahead else 0


def _is_simple_container(queue: SimpleQueue[Any]) -> bool:
    """Its calls cannot be watched, so it is plumbing once there is a thread that might use it."""
    if queue not in _shared and threads.may_run_for_script():
        _shared.add(queue)
    return queue not in _shared


def items_of_simple(queue: SimpleQueue[Any]) -> list[Any]:
    return cpython.queued_in(queue) if _is_simple_container(queue) else []


def fill_simple(queue: SimpleQueue[Any], items: list[Any]) -> None:
    if _is_simple_container(queue):
        with suppress(Empty):
            while True:
                queue.get_nowait()
        for item in items:
            queue.put(item)


def held_by(thread: threading.Thread) -> dict[str, Any]:
    return {name: value for name, value in list(vars(thread).items()) if isinstance(value, Queue)}
