"""Work that the steps hand to a pool or a thread, such as a save.

A replacement does not do again what the steps before its snapshot began. So a snapshot is put off while such
work is unfinished, or waits for it. What outlasts that is noted in the journal, and if the process is lost
before it ends, the job stops. A thread that waits for work, or goes round for ever, is a service and no work.
"""

import ast
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from multiprocessing.pool import Pool
from queue import Queue
from traceback import walk_stack
from types import FrameType
from typing import Any

from closeranks.files import journal
from closeranks.state.discovery import syntax
from closeranks.state.discovery.scope import is_scripts_code, is_transient
from closeranks.state.discovery.syntax import module_of

WAIT_SECONDS = 30.0
PUT_OFF_SECONDS = 120.0
_BRIEF_SECONDS = 0.02
"""Work is given this long before it costs a snapshot."""
_ROUND_SECONDS = 1.0
"""A loop that has lasted this long is taken to be endless."""
_POLL_SECONDS = 0.001
_SAVERS = ("torch.serialization", "torch.distributed.checkpoint", "safetensors", "shutil", "zipfile", "numpy")
_HANDING_OVER = ("torch.distributed.checkpoint", "lightning.pytorch.plugins.io", "logging.handlers")
"""The libraries whose work counts as the script's."""
_PASSING_ON = ("concurrent.futures._base", "queue")
_SERVING = ("concurrent.futures.thread", "logging.handlers")
_WAITING = ("threading", "queue")


@dataclass(eq=False)
class _Work:
    origin: str
    is_over: Callable[["_Work"], bool]
    began: float = field(default_factory=time.monotonic)
    is_overdue: bool = False

    @property
    def age(self) -> float:
        return time.monotonic() - self.began


class Background:
    """The recoverable loop opens and closes it, and `Snapshots` asks it."""

    def __init__(self) -> None:
        self.has_had_work = False
        self._work: dict[Any, _Work] = {}
        """By its future, its thread or its queue."""
        self._is_open = False
        self._excused: Callable[[str], AbstractContextManager[object]] = nullcontext
        self._patience = WAIT_SECONDS
        self._put_off_after: int | None = None
        self._put_off_for: list[_Work] = []

    def open(self, excused: Callable[[str], AbstractContextManager[object]], timeout: float) -> None:
        """`timeout` is for how long the other ranks would wait."""
        _watch()
        self._is_open = True
        self._excused = excused
        self._patience = min(WAIT_SECONDS, timeout / 2)

    def close(self) -> None:
        self._is_open = False

    def note(self, key: Any, is_over: Callable[[_Work], bool], caller: FrameType) -> None:
        if not self._is_open or threading.current_thread() is not threading.main_thread():
            return
        frames = [frame for frame, _ in walk_stack(caller) if module_of(frame) not in _PASSING_ON]
        caller = frames[0]
        is_datas = any(module_of(frame).startswith("closeranks.state.data.") for frame in frames)
        if not is_datas and (is_scripts_code(caller) or module_of(caller).startswith(_HANDING_OVER)):
            self.has_had_work = True
            self._work.setdefault(key, _Work(f"{caller.f_code.co_filename}:{caller.f_lineno}", is_over))

    def _unfinished(self) -> list[_Work]:
        self._work = {key: work for key, work in self._work.items() if not work.is_over(work)}
        return list(self._work.values())

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(not work.is_overdue for work in self._unfinished()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def puts_off_snapshot(self) -> bool:
        """Ask on each step. It also lets go of what has finished."""
        return bool(self._work) and any(
            work in self._put_off_for and work.age < PUT_OFF_SECONDS for work in self._unfinished()
        )

    def finish(self) -> None:
        """Wait for the work, within bounds. Steps that are run again must not race with their own."""
        self._wait(_BRIEF_SECONDS)
        if any(not work.is_overdue for work in self._work.values()):
            with self._excused("waiting for background work"):
                self._wait(self._patience)
            for work in self._work.values():
                work.is_overdue = True

    def allows_snapshot(self, last: int | None, *, is_needed: bool, is_live: bool) -> bool:
        """It says no at most once after the snapshot of step `last`, so that steady work holds up none.

        With `is_live` there is one on every step, and to wait would leave nothing in the background.
        """
        if not self._work:
            return True
        self._wait(_BRIEF_SECONDS - min(work.age for work in self._work.values()))
        self._put_off_for = [work for work in self._work.values() if not work.is_overdue]
        if self._put_off_for and not is_needed and self._put_off_after != last:
            self._put_off_after = last
            return False
        self._put_off_for = []
        if not is_live and not any(work.is_overdue for work in self._work.values()):
            self.finish()
        journal.note_unfinished([(work.origin, partial(work.is_over, work)) for work in self._work.values()])
        return True


background = Background()
os.register_at_fork(after_in_child=background.close)


def _blocked_in(stack: list[FrameType]) -> str:
    """The method of a queue, an event or the like in which the thread's own code waits, if any."""
    outer = [frame for frame in stack if not module_of(frame).startswith((*_WAITING, "closeranks."))]
    inner = stack[: stack.index(outer[0])] if outer else stack
    if not inner or inner[0].f_code.co_name != "wait":
        return ""
    is_own = len(outer) <= 1 or is_scripts_code(outer[0]) or module_of(outer[0]) in _SERVING
    return inner[-1].f_code.co_name if is_own else ""


def _is_service(work: _Work, thread: threading.Thread, stack: list[FrameType]) -> bool:
    if _blocked_in(stack) or any(frame.f_code.co_name.endswith("_forever") for frame in stack):
        return True
    if work.age < _ROUND_SECONDS or any(module_of(frame).startswith(_SAVERS) for frame in stack):
        return False
    own = [frame for frame in stack if not module_of(frame).startswith(("threading", "concurrent."))]
    loops = (ast.While, ast.For) if thread.daemon else ast.While
    frames = [*filter(is_scripts_code, own), *own[-1:]]
    return any(isinstance(node, loops) for frame in frames for node in syntax.around(frame))


def _is_thread_over(thread: threading.Thread, work: _Work) -> bool:
    stack = syntax.stacks().get(thread)
    return stack is None or is_transient(thread) or _is_service(work, thread, stack)


def _is_future_over(future: "Future[Any]", work: _Work) -> bool:
    if future.done() or not future.running():
        return future.done()
    return any(
        _is_service(work, thread, stack)
        for thread, stack in syntax.stacks().items()
        for frame in stack
        if module_of(frame) == "concurrent.futures.thread" and frame.f_code.co_name == "run"
        if getattr(frame.f_locals.get("self"), "future", None) is future
    )


def is_served(queue: "Queue[Any]", takers: Iterable[threading.Thread]) -> bool:
    """Whether its threads have done all that they can. One that has taken the last item has yet to."""
    idle = ("get", "put", "wait") if queue.empty() else ("put",)
    stacks = syntax.stacks()
    return is_transient(queue) or all(_blocked_in(stacks[each]) in idle for each in takers if each in stacks)


def _noting(real: Callable[..., Any], is_over: Callable[[Any, _Work], bool]) -> Callable[..., Any]:
    @wraps(real)
    def call(pool: Any, /, *arguments: Any, **options: Any) -> Any:
        result = real(pool, *arguments, **options)
        if not is_transient(pool):
            background.note(result, partial(is_over, result), sys._getframe(1))
        return result

    return call


@cache
def _watch() -> None:
    """For the life of the process."""
    real_start = threading.Thread.start

    @wraps(real_start)
    def start(self: threading.Thread) -> None:
        real_start(self)
        if not isinstance(self, threading.Timer):
            background.note(self, partial(_is_thread_over, self), sys._getframe(1))

    threading.Thread.start = start  # type: ignore[method-assign]
    for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
        executor.submit = _noting(executor.submit, _is_future_over)  # type: ignore[method-assign]
    for name in ("apply_async", "map_async", "starmap_async"):
        setattr(Pool, name, _noting(getattr(Pool, name), lambda result, _: result.ready()))
