"""Small messages: notifications that peers send, and one bulletin that peers watch."""

import threading
from typing import NamedTuple

from .errors import Cancelled, Refused

MAX_UNREAD = 4096


class Notification(NamedTuple):
    """``peer`` is the id that the sending endpoint gave for itself."""

    peer: str
    payload: bytes


class Mailbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._unread: list[Notification] = []
        self._bulletin: tuple[int, bytes, int | None] = 0, b"", None
        self._closed = False

    def deliver(self, notification: Notification) -> None:
        with self._changed:
            if len(self._unread) >= MAX_UNREAD:
                raise Refused(f"{MAX_UNREAD} notifications are unread")
            self._unread.append(notification)
            self._changed.notify_all()

    def take(self, timeout: float | None) -> list[Notification]:
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._closed, timeout)
            if self._closed:
                raise Cancelled("the endpoint is closed")
            taken, self._unread = self._unread, []
            return taken

    def post(self, payload: bytes, region: int | None) -> None:
        with self._changed:
            self._bulletin = self._bulletin[0] + 1, payload, region
            self._changed.notify_all()

    def watch(self, seen: int, wait: float) -> tuple[int, bytes, int | None]:
        """The bulletin's number, its content, and the region that it announces."""
        with self._changed:
            self._changed.wait_for(lambda: self._bulletin[0] != seen or self._closed, wait)
            return self._bulletin

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
