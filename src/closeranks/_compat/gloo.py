"""Making a bare Gloo backend, and finding its sockets."""

import os
import socket
import struct
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

_Address = tuple[bytes, int]


def new_gloo(store: dist.Store, rank: int, size: int, patience: timedelta, timeout: timedelta) -> Any:
    """Connect within `patience`. Operations then have `timeout`."""
    gloo = dist.ProcessGroupGloo(store, rank, size, patience)
    gloo.set_timeout(timeout)
    return gloo


def _listener(published: bytes) -> _Address:
    """Gloo publishes a host name and then a `sockaddr`, each after its length."""
    (name_length,) = struct.unpack_from("N", published)
    address = published[2 * struct.calcsize("N") + name_length :]
    (family,), (port,) = struct.unpack_from("H", address), struct.unpack_from("!H", address, 2)
    return address[4:8] if family == socket.AF_INET else address[8:24], port


def _address(family: int, name: tuple[Any, ...]) -> _Address:
    return socket.inet_pton(family, name[0].partition("%")[0]), name[1]


class GlooSockets:
    """The connections of one Gloo backend: those that end at one of its members' listeners."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        keys = [f"0/{member}" for member in range(size)]
        # With Gloo's lazy connections some members may not have published yet. Then nothing is shut early.
        published = store.multi_get(keys) if size > 1 and store.check(keys) else []
        self._listeners = {_listener(value) for value in published}

    def shut_down(self) -> None:
        """Fail every pending operation, which neither `abort` nor `shutdown` does."""
        for entry in Path("/proc/self/fd").iterdir():
            with suppress(OSError):  # Descriptors come and go meanwhile.
                if str(entry.readlink()).startswith("socket:"):
                    self._shut_if_ours(int(entry.name))

    def _shut_if_ours(self, fd: int) -> None:
        duplicate = os.dup(fd)  # So that what is examined is what is shut, even if the number is reused.
        try:
            # Asking for a non-blocking object leaves the flags, which the original shares, untouched.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            connection = socket.socket(socket.AF_INET, kind, 0, duplicate)
        except OSError:
            os.close(duplicate)
            raise
        with connection:
            family = connection.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)
            if family in (socket.AF_INET, socket.AF_INET6):
                ends = {
                    _address(family, connection.getsockname()),
                    _address(family, connection.getpeername()),
                }
                if ends & self._listeners:
                    connection.shutdown(socket.SHUT_RDWR)
