"""One process's place in the transport."""

import os
import secrets
import socket
import threading
from typing import Any, Self

from . import frames
from .addresses import Address, this_machine
from .errors import Cancelled
from .mailbox import Mailbox, Notification
from .memory import as_buffer
from .peer import Peer
from .regions import Region, RegionTable
from .server import Server
from .work import check_timeout


def _token_bytes(token: str | bytes) -> bytes:
    if not token:
        raise ValueError("the token is empty; make one with secrets.token_hex()")
    return token.encode() if isinstance(token, str) else token


class Endpoint:
    """Serves registered memory to peers that have ``token``, and connects to other endpoints.

    It listens on ``host``. Peers are told ``advertise``, by default ``host``, or this machine's name if
    ``host`` is a wildcard. With ``listen=False`` it only connects. ``timeout`` is how many seconds a
    peer may stay silent in the middle of a request. All methods are safe to call from any thread. A
    forked child cannot use its parent's endpoint.
    """

    def __init__(
        self,
        *,
        token: str | bytes,
        host: str = "127.0.0.1",
        port: int = 0,
        advertise: str | None = None,
        listen: bool = True,
        timeout: float = 30.0,
    ) -> None:
        check_timeout(timeout)
        self.peer_id = secrets.token_hex(16)
        self._token, self._timeout = _token_bytes(token), timeout
        self._table = RegionTable(self.peer_id)
        self._mailbox = Mailbox()
        self._lock = threading.Lock()
        self._peers: list[Peer] = []
        self._closed = False
        self._pid = os.getpid()
        self._server = (
            Server(self._table, self._mailbox, self._token, host, port, timeout) if listen else None
        )
        self._host = advertise or (socket.gethostname() if host in ("", "0.0.0.0", "::") else host)

    @property
    def address(self) -> Address:
        if self._server is None:
            raise ValueError("an endpoint made with listen=False has no address")
        return Address(peer_id=self.peer_id, machine=this_machine(), host=self._host, port=self._server.port)

    def register(self, memory: Any, *, writable: bool = False, pin_timeout: float = 60.0) -> Region:
        """Let peers read ``memory``, and write it if ``writable``. Nothing is copied.

        It can be a SharedMemory, a ``cuda.DeviceMemory``, a contiguous CPU or CUDA tensor, or anything
        with the buffer protocol. Do not resize it while it is registered. A peer's pin on it lasts
        ``pin_timeout`` seconds.
        """
        buffer = as_buffer(memory)
        if writable and not buffer.writable:
            raise ValueError("cannot register read-only memory as writable")
        with self._lock:
            self._check_open()
            return self._table.add(buffer, writable=writable, pin_timeout=pin_timeout)

    def connect(self, address: Address, *, token: str | bytes | None = None, tcp: bool = False) -> Peer:
        """A new connection, made in the background when its first work needs it.

        ``token`` is the peer's, if it differs from this endpoint's. ``tcp`` rules out shared memory.
        """
        token = self._token if token is None else _token_bytes(token)
        peer = Peer(address, self.peer_id, token, tcp=tcp, timeout=self._timeout)
        with self._lock:
            if self._closed:
                peer.close()
            self._check_open()
            self._peers = [*(other for other in self._peers if not other.closed), peer]
        return peer

    def notifications(self, timeout: float | None = None) -> list[Notification]:
        """Take all unread notifications, waiting up to ``timeout`` seconds for the first."""
        check_timeout(timeout)
        return self._mailbox.take(timeout)

    def post(self, payload: bytes, *, announcing: Region | None = None) -> None:
        """Replace the bulletin that peers get from ``Peer.watch``. It never waits for a peer.

        A peer that gets it pins ``announcing`` for a moment, so that it has time to ask for a real pin.
        """
        if len(payload) > frames.MAX_BODY - 64:
            raise ValueError(f"a bulletin has at most {frames.MAX_BODY - 64} bytes, not {len(payload)}")
        self._mailbox.post(payload, None if announcing is None else announcing.descriptor.region)

    def close(self) -> None:
        """Cancel all work, stop serving, and unregister all memory."""
        with self._lock:
            if self._closed or self._pid != os.getpid():
                return
            self._closed = True
        self._mailbox.close()
        for peer in self._peers:
            peer.close()
        if self._server is not None:
            self._server.close()
        self._table.clear()

    def _check_open(self) -> None:
        if self._closed:
            raise Cancelled("the endpoint is closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
