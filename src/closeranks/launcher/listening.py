"""Listening TCP sockets."""

import os
import socket

from closeranks.launcher.config import LaunchError


class ListenError(LaunchError):
    def __init__(self, address: str, port: int, cause: Exception) -> None:
        self.errno = getattr(cause, "errno", None) or 0
        why = os.strerror(self.errno) if self.errno > 0 else cause
        super().__init__(f"cannot listen on {joined(address, port)}: {why}")


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listen(address: str, port: int = 0) -> socket.socket:
    """Port 0 stands for any free one. Raises `ListenError`."""
    try:
        return socket.create_server((address, port), family=family_of(address), backlog=4096)
    except (OSError, UnicodeError, TypeError) as error:
        raise ListenError(address, port, error) from None
