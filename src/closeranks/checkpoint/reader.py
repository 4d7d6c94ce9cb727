"""Reads from a checkpoint, each checked before it is used.

Only a missing file, or bytes that were read and are wrong, count as damage. Any other error says nothing
about the checkpoint, and would strike the older ones too.
"""

import hashlib
import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import msgspec
import torch
from torch import Tensor

from closeranks.checkpoint import schema
from closeranks.checkpoint.errors import DamagedError, UnreadableError
from closeranks.checkpoint.schema import Catalog, FileCopy, Header, Manifest, Part, Place
from closeranks.checkpoint.storage import Storage
from closeranks.checkpoint.writer import digest_of

T = TypeVar("T")
BLOCK_BYTES = 16 << 20
RETRY_SECONDS = (0.1, 0.5, 2.0)
"""The waits before a failed read is tried again."""


class Reader:
    """One checkpoint, of any version. `step` is the one that its name claims, if it has a name."""

    def __init__(self, storage: Storage, step: int | None = None) -> None:
        self.storage = storage
        self._parts: dict[int, Part] = {}
        data = _read(storage, schema.MANIFEST)
        with _checking(storage, schema.MANIFEST):
            header = msgspec.json.decode(data, type=Header)
        if header.format == schema.FORMAT and header.version > schema.VERSION:
            raise ValueError(
                f"the checkpoint {storage} has format {header.version}, and this closeranks reads up to "
                f"{schema.VERSION}. Upgrade closeranks."
            )
        with _checking(storage, schema.MANIFEST):
            self.manifest = manifest = msgspec.json.decode(data, type=Manifest)
            listed = {schema.part_name(rank) for rank in manifest.ranks}
            if not listed or not listed <= manifest.checksums.keys():
                raise ValueError("it lists parts that were never written")
            if manifest.version > 1 and manifest.ranks != list(range(manifest.world_size)):
                raise ValueError("it does not list every rank")
            if step not in (None, manifest.step):
                raise ValueError(f"it is that of step {manifest.step}")
        self.catalog = msgspec.msgpack.decode(self._checked(schema.CATALOG), type=Catalog)

    def _checked(self, name: str) -> bytes:
        data = _read(self.storage, name)
        with _checking(self.storage, name):
            if schema.checksum(data) != self.manifest.checksums[name]:
                raise ValueError("its checksum is wrong")
        return data

    def check_files(self) -> None:
        """That none is missing or cut short, and that DCP's metadata is sound. One rank does this for all."""
        self._checked(schema.DCP_METADATA)
        for name, size in self.manifest.sizes.items():
            if (found := _patiently(self.storage, name, partial(self.storage.size, name))) != size:
                raise _damaged(self.storage, name, f"it has {found} bytes, not {size}")

    def part(self, rank: int) -> Part:
        if rank not in self._parts:
            data = self._checked(schema.part_name(rank))
            self._parts = {rank: schema.decode_part(data, self.manifest.version)}
        return self._parts[rank]

    def tensor(self, digest: str) -> Tensor:
        return read_tensor(self.storage, self.catalog.places[digest], digest)

    def blocks(self, copy: FileCopy) -> Iterator[bytes]:
        """Of one of the script's files. They are sound only once the last has been taken."""
        hashed = hashlib.sha256()
        for offset in range(0, copy.size, BLOCK_BYTES):
            hashed.update(block := _read(self.storage, copy.name, offset, BLOCK_BYTES))
            yield block
        if hashed.hexdigest() != copy.digest:
            raise _damaged(self.storage, copy.name, "its checksum is wrong")


def read_tensor(storage: Storage, place: Place, digest: str) -> Tensor:
    data = _read(storage, *place)
    with _checking(storage, place[0]):
        tensor: Tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if digest_of(tensor) != digest:
            raise ValueError("a tensor's checksum is wrong")
    return tensor


def _read(storage: Storage, name: str, offset: int = 0, length: int | None = None) -> bytes:
    return _patiently(storage, name, partial(storage.read, name, offset, length))


def _patiently(storage: Storage, name: str, access: Callable[[], T]) -> T:
    waits = list(RETRY_SECONDS)
    while True:
        try:
            return access()
        except FileNotFoundError as error:
            raise _damaged(storage, name, "it is missing") from error
        except OSError as error:
            if not waits:
                raise UnreadableError(
                    f"the checkpoint {storage} cannot be read ({name}: {error.strerror or error}). It is "
                    "left as it is: run the job again once the file system works."
                ) from error
            time.sleep(waits.pop(0))


@contextmanager
def _checking(storage: Storage, name: str) -> Iterator[None]:
    """Around work on bytes that are in memory."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise
        raise _damaged(storage, name, str(error).split("\n")[0][:120]) from error


def _damaged(storage: Storage, name: str, reason: str) -> DamagedError:
    return DamagedError(f"checkpoint {storage} is damaged ({name}: {reason})")
