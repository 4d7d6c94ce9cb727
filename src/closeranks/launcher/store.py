"""The process that serves the job's TCPStore."""

import os
import signal
import socket
from collections.abc import Callable

from closeranks.launcher.children import Children
from closeranks.launcher.config import LaunchError

_STORE_SERVER = "closeranks.launcher.store_server"


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=4096)
    except OSError as error:
        raise LaunchError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None


class Store:
    """`on_exit` gets the status of one that ends by itself."""

    def __init__(self, children: Children, address: str, on_exit: Callable[[int], None]) -> None:
        self.port = 0
        """0 while none runs."""
        self._children, self._address, self._on_exit = children, address, on_exit
        self._pid = 0

    def start(self, listener: socket.socket | None = None) -> int:
        """Start one, in place of any earlier one. Clients may connect at once. Returns the port."""

        def on_exit(status: int) -> None:
            if pid == self._pid:
                self.port = 0
                self._on_exit(status)

        self._children.signal(self._pid, signal.SIGKILL)
        with listener or listen(self._address, 0) as listener:
            self.port = int(listener.getsockname()[1])
            streams = (listener.fileno(), 1, 2)
            pid = self._pid = self._children.run_module(_STORE_SERVER, [], {}, streams, on_exit)
        return self.port

    def close(self) -> None:
        """It is ended with the agent's other children."""
        self._pid = 0
