"""Waiting, and work in the background, on the agent's event loop."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

_running: set[asyncio.Task[None]] = set()


async def until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task whose failure reaches the loop's exception handler at once."""

    def on_done(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        if not task.cancelled():
            task.result()

    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(on_done)
    return task
