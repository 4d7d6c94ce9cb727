"""The handle of a transfer that is under way."""

import asyncio
import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (math.isfinite(timeout) and timeout >= 0):
        raise ValueError(f"a timeout is a finite number of seconds, zero or more, not {timeout!r}")


class Work(Generic[T]):
    """Wait for it or await it. Its buffers are in use, and kept alive, until it is done."""

    def __init__(self, cancel: Callable[["Work[T]"], None]) -> None:
        self.future: Future[T] = Future()
        """For callbacks, which run on the peer's thread and must not wait for its other work."""
        self.future.set_running_or_notify_cancel()  # so that a cancelled `await` cannot settle it
        self._cancel = cancel

    def done(self) -> bool:
        return self.future.done()

    def wait(self, timeout: float | None = None) -> T:
        """Return the result or raise the failure. After a TimeoutError the transfer goes on."""
        check_timeout(timeout)
        try:
            return self.future.result(timeout)
        except TimeoutError:
            raise TimeoutError(f"the transfer is still under way after {timeout:g} s") from None

    def cancel(self) -> None:
        """Stop the transfer, from any thread. When this returns, its local buffers are free.

        Unless it had finished, ``wait`` then raises Cancelled. The peer may still apply the part of a
        write that was already sent. Cancelling work that has begun also ends the pins on that peer.
        """
        self._cancel(self)
        self.future.exception()

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the awaiting task ends the wait, not the transfer."""
        return asyncio.wrap_future(self.future).__await__()
