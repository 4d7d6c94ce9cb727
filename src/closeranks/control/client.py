"""A worker's connection to its agent."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from closeranks._util.threads import start_thread
from closeranks.control import environment
from closeranks.control.channel import Channel
from closeranks.control.messages import (
    Borrow,
    Downward,
    Hello,
    Lent,
    Raised,
    Refused,
    Upward,
    Welcome,
    WriteStacks,
)

_TRACEBACK_KEPT = 20_000
_CAUSE_SECONDS = 3.0
_T = TypeVar("_T")


def stacks_signal() -> int:
    """On this signal a worker writes its Python stacks, even if a thread keeps the GIL.

    That can crash a worker in which Python is running, so it is only for one that ignores `WriteStacks`.
    """
    return signal.SIGRTMIN + 7


def _write_stacks(file: int) -> None:
    if not os.fstat(file).st_size:  # Or the signal came first, and caught the thread that kept the GIL.
        faulthandler.dump_traceback(file, all_threads=True)


class Client:
    """A thread receives the agent's messages, and keeps the latest of each type.

    The handlers that `on` registers run on that thread. The process ends when its agent does.
    """

    def __init__(self, agent: str, key: str) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        connection.connect("\0" + agent)
        self.pid = os.getpid()
        self.effects: tuple[type[BaseException], ...] = ()
        """The errors that another rank's failure causes here."""
        self._is_muted = False
        self._channel: Channel[Downward] = Channel(connection, Downward)
        self._changed = threading.Condition()
        self._latest: dict[type, Any] = {}
        self._lent: dict[str, int] = {}
        self._handlers: dict[type, Callable[[Any], None]] = {}
        self.send(Hello(key))
        while not (greeting := self._channel.receive()):
            pass
        welcome, descriptors = greeting[0]
        if not isinstance(welcome, Welcome):
            raise RuntimeError("the agent does not know this process")
        self.ring, stacks = descriptors
        self.dump_folder = welcome.dump_folder
        if threading.current_thread() is threading.main_thread():
            # What faulthandler goes back to while Python exits. By default the signal would kill.
            signal.signal(stacks_signal(), signal.SIG_IGN)
        faulthandler.register(stacks_signal(), stacks, all_threads=True)
        self.on(WriteStacks, lambda _: _write_stacks(stacks))
        self._early = greeting[1:]
        start_thread("client", self._listen)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """The agent hears nothing of a rehearsal."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def send(self, message: Upward) -> None:
        if self._is_muted:
            return
        with suppress(ConnectionError):  # The listening thread ends the process.
            self._channel.send(message)

    def on(self, kind: type[_T], handler: Callable[[_T], None]) -> None:
        """Call `handler` with each message of this type, and now with the latest if one has come."""
        with self._changed:
            self._handlers[kind] = handler
            if kind in self._latest:
                handler(self._latest[kind])

    def latest(self, kind: type[_T]) -> _T | None:
        return self._latest.get(kind)

    def wait_for(self, find: Callable[[], _T | None]) -> _T:
        """Return the first thing other than None that `find` gives. It is tried after each message."""
        with self._changed:
            while (found := find()) is None:
                if refused := self.latest(Refused):
                    raise RuntimeError(refused.reason)
                self._changed.wait()
            return found

    def wait_briefly(self, find: Callable[[], object], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(find, seconds)

    def borrow(self, name: str, *, exclusive: bool = False) -> int:
        """The descriptor of the seat's memory of this name. The caller closes it."""
        self.send(Borrow(name, exclusive))
        return self.wait_for(lambda: self._lent.pop(name, None))

    def let_cause_come_first(self, error: BaseException) -> None:
        """The agent ends this process meanwhile if it hears of the cause, so that no bystander is named."""
        if isinstance(error, self.effects) and os.getpid() == self.pid:
            time.sleep(_CAUSE_SECONDS)

    def report(self, error: BaseException, *, is_second_run: bool) -> None:
        """Tell the agent of the exception that ends the script.

        One in a second run proves nothing of a fresh process: a library may refuse a name that the first run
        has registered.
        """
        frames = traceback.extract_tb(error.__traceback__)
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        summary = traceback.format_exception_only(error)[0].strip().splitlines()[0][:300]
        text = "".join(traceback.format_exception(error))[-_TRACEBACK_KEPT:]
        texts = (summary, f"{type(error).__name__} at {place}", text)
        if is_second_run:
            texts = (f"{summary}, as its script ran for a second time in one process", "", text)
        self.send(Raised(*(text.encode(errors="replace").decode() for text in texts)))

    def _listen(self) -> None:
        try:
            messages = self._early
            while True:
                for message, descriptors in messages:
                    self._take(message, descriptors)
                messages = self._channel.receive()
        except EOFError:
            pass
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        os._exit(1)

    def _take(self, message: Downward, descriptors: list[int]) -> None:
        with self._changed:
            # The handler comes first, so that whoever sees a message may count on its effects.
            if handler := self._handlers.get(type(message)):
                handler(message)
            if isinstance(message, Lent):
                self._lent[message.name] = descriptors[0]
            self._latest[type(message)] = message
            self._changed.notify_all()


_client: Client | None = None


def connect() -> Client | None:
    """This process's client, or None if it does not run under `closeranks run`."""
    global _client
    if (_client is None or _client.pid != os.getpid()) and environment.AGENT in os.environ:
        _client = Client(os.environ[environment.AGENT], os.environ[environment.KEY])
    return _client
