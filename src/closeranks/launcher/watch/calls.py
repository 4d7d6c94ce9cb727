"""What the HTTP server and its agent say to each other, over a socket pair."""

import asyncio
import struct
from typing import TypeVar

import msgspec
from msgspec import Struct

from closeranks.launcher.watch import documents

_LENGTH = struct.Struct("!I")
_T = TypeVar("_T")

REQUESTS: dict[str, type[documents.Request]] = {
    "evictions": documents.EvictRank,
    "exclusions": documents.ExcludeHost,
    "spares": documents.SetSpares,
    "policy": documents.SetPolicy,
    "stop": documents.Stop,
}


class Greeting(Struct):
    token: str
    folder: bytes


class Call(Struct):
    name: str
    body: bytes = b""


class Reply(Struct):
    status: int
    body: bytes


def send(writer: asyncio.StreamWriter, message: Struct) -> None:
    data = msgspec.msgpack.encode(message)
    writer.write(_LENGTH.pack(len(data)) + data)


async def receive(reader: asyncio.StreamReader, kind: type[_T]) -> _T:
    """Raises `EOFError` once the other end has gone."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return msgspec.msgpack.decode(await reader.readexactly(length), type=kind)
