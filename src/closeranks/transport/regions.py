"""An endpoint's registered memory, and who is using it."""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from .addresses import Descriptor
from .errors import Refused, Stale
from .memory import Buffer, Shareable, SharedMemory
from .spans import Spans


class User(Protocol):
    """A connection that is moving a region's bytes."""

    def cut(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Lease:
    """A peer's pin on a region. A peer that has ``mapped`` it reads without the owner's help."""

    region: "Region"
    expires: float
    mapped: bool


class Access(NamedTuple):
    """The memory behind a request, as (address, length) rows."""

    rows: Spans
    device: int | None
    """A CUDA device, if any of the memory is on one."""
    file: SharedMemory | None
    """The shared memory that holds all of it, if one does."""


class Region:
    """Registered memory. The endpoint keeps it alive until it is unregistered."""

    def __init__(self, table: "RegionTable", number: int, buffer: Buffer, writable: bool, pin_timeout: float):
        owner = buffer.owner
        whole = isinstance(owner, Shareable) and owner.address == buffer.address and owner.fd is not None
        self.descriptor = Descriptor(
            peer_id=table.peer_id,
            region=number,
            offset=0,
            nbytes=buffer.nbytes,
            cuda=buffer.device is not None,
            shareable=whole,
        )
        self._table = table
        self._writable = writable
        self._pin_timeout = pin_timeout
        self._leases: set[Lease] = set()
        self._abandoned = False

    def unregister(self) -> None:
        """Make the descriptor stale. Transfers in flight fail, and none writes after this returns."""
        self._table.remove(self, unless_pinned=False)

    def retire(self) -> bool:
        """Unregister, unless a peer holds a pin that has not expired. Says whether it did."""
        return self._table.remove(self, unless_pinned=True)

    @property
    def exposed(self) -> bool:
        """Whether a peer may still be reading through a mapping of its own.

        Such a peer is promised bytes that do not change. Drop exposed memory; do not reuse it.
        """
        with self._table.changed:
            return self._abandoned or any(lease.mapped for lease in self._leases)


class RegionTable:
    """Checks every request against what is registered. Safe to use from any thread."""

    def __init__(self, peer_id: str) -> None:
        self.peer_id = peer_id
        self.changed = threading.Condition()
        self._entries: dict[int, tuple[Region, Buffer]] = {}
        self._users: dict[User, set[int]] = {}
        self._numbers = itertools.count(1)
        self._exported: weakref.WeakKeyDictionary[Shareable, int] = weakref.WeakKeyDictionary()

    def add(self, buffer: Buffer, *, writable: bool, pin_timeout: float) -> Region:
        with self.changed:
            number = next(self._numbers)
            region = Region(self, number, buffer, writable, pin_timeout)
            self._entries[number] = region, buffer
            return region

    def remove(self, region: Region, *, unless_pinned: bool) -> bool:
        with self.changed:
            if unless_pinned and any(lease.expires > time.monotonic() for lease in region._leases):
                return False
            number = region.descriptor.region
            self._entries.pop(number, None)
            for user in self._users_of(number):
                user.cut()
            self.changed.wait_for(lambda: not self._users_of(number))
            return True

    def _users_of(self, number: int) -> list[User]:
        return [user for user, numbers in self._users.items() if number in numbers]

    def clear(self) -> None:
        with self.changed:
            for region, _ in list(self._entries.values()):
                region.unregister()

    def _entry(self, number: int) -> tuple[Region, Buffer]:
        if number not in self._entries:
            raise Stale(f"stale descriptor: region {number} is not registered")
        return self._entries[number]

    def device_of(self, number: int) -> int | None:
        with self.changed:
            return self._entry(number)[1].device

    @contextmanager
    def using(self, rows: Spans, user: User, *, write: bool) -> Iterator[Access]:
        """Check (region, offset, length) rows, and give their memory for the length of the block."""
        unique, index = np.unique(rows[:, 0], return_inverse=True)
        numbers = unique.tolist()
        offsets, lengths = rows[:, 1], rows[:, 2]
        with self.changed:
            entries = [self._entry(number) for number in numbers]
            if write and not all(region._writable for region, _ in entries):
                raise Refused("the memory was not registered as writable")
            bases = np.array([buffer.address for _, buffer in entries], np.int64)[index]
            sizes = np.array([buffer.nbytes for _, buffer in entries], np.int64)[index]
            outside = (offsets < 0) | (lengths < 0) | (offsets > sizes) | (lengths > sizes - offsets)
            if outside.any():
                row = int(outside.argmax())
                raise Refused(
                    f"offset {offsets[row]} and length {lengths[row]} are out of bounds "
                    f"for region {rows[row, 0]}, which has {sizes[row]} bytes"
                )
            self._users[user] = set(numbers)
        try:
            device = next((buffer.device for _, buffer in entries if buffer.device is not None), None)
            owner = entries[0][1].owner if len(entries) == 1 else None
            file = owner if isinstance(owner, SharedMemory) else None
            yield Access(np.column_stack((bases + offsets, lengths)), device, file)
        finally:
            with self.changed:
                del self._users[user]
                self.changed.notify_all()

    def lease(self, number: int, *, mapped: bool, limit: float = math.inf) -> tuple[Lease, Shareable | None]:
        """Pin a region, and return its memory too if the peer wants to map it and can."""
        with self.changed:
            region, buffer = self._entry(number)
            mapped = mapped and region.descriptor.shareable
            lease = Lease(region, time.monotonic() + min(region._pin_timeout, limit), mapped)
            region._leases.add(lease)
            return lease, buffer.owner if mapped else None

    def end_lease(self, lease: Lease, *, released: bool) -> bool:
        """End a pin, and say whether its region is still registered.

        A lost connection does not prove that the peer has stopped reading; only a release does.
        """
        with self.changed:
            lease.region._leases.discard(lease)
            lease.region._abandoned |= lease.mapped and not released
            return lease.region.descriptor.region in self._entries

    def export_number(self, memory: Shareable) -> int:
        """A number that outlasts one registration, so that peers can keep their mappings."""
        with self.changed:
            if memory not in self._exported:
                self._exported[memory] = next(self._numbers)
            return self._exported[memory]

    def dropped(self, numbers: list[int]) -> list[int]:
        """Those of the export numbers whose memory this process no longer has."""
        with self.changed:
            alive = set(self._exported.values())
        return [number for number in numbers if number not in alive]
