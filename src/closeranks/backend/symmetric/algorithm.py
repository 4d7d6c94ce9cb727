"""The collectives, over addresses. Nothing here knows whether the memory is a host's or a device's.

Every rank owns two slots, and all ranks go through the same numbered rounds. In a round a rank fills a slot,
meets the others, and reads theirs. Rounds alternate between the slots, so a rank stages the next chunk while
slower ranks still read the last one. It cannot get further ahead: a rank comes to a meeting only after it
has read the round before, so once a meeting is over the other slot is free.

Sums are always taken in rank order, element by element, so chunk sizes do not change a bit of the result.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

_ALIGNMENT = 64


class Medium(Protocol):
    """Calls take effect in order: at once on a host, and in stream order on a device."""

    round: int
    """How many meetings there have been."""

    def meet(self) -> None:
        """Post the next round, and wait until every rank has."""

    def copy(self, target: int, source: int, nbytes: int) -> object: ...
    def combine(
        self, target: int, sources: Sequence[int], nbytes: int, dtype: torch.dtype, reduction: str
    ) -> None:
        """Reduce the sources in their order, by "sum", "max" and so on. The target may be one of them."""

    def part(self) -> None:
        """See to it that an input read in place is not reused under a reader."""


def _chunks(nbytes: int, step: int) -> Iterator[tuple[int, int]]:
    """An empty message has one chunk, so that the ranks still meet."""
    for start in range(0, nbytes or 1, step):
        yield start, min(step, nbytes - start)


class Algorithm:
    """`buffers` holds each rank's two slots. All-reduces up to `small` bytes take one round."""

    def __init__(self, medium: Medium, rank: int, buffers: Sequence[int], nbytes: int, small: int) -> None:
        self.rank, self.size = rank, len(buffers)
        self._medium = medium
        self._slot = nbytes // 2 // _ALIGNMENT * _ALIGNMENT
        self._share = self._slot // self.size // _ALIGNMENT * _ALIGNMENT
        self._small = min(small, self._slot)
        self._slots = (list(buffers), [buffer + self._slot for buffer in buffers])
        # Each rank starts with a different peer, so that they do not all read from one at once.
        self._others = [(rank + step) % self.size for step in range(1, self.size)]

    def broadcast(self, address: int, nbytes: int, root: int) -> None:
        medium = self._medium
        for start, length in _chunks(nbytes, self._slot):
            slot = self._slots[medium.round & 1][root]
            if self.rank == root:
                medium.copy(slot, address + start, length)
            medium.meet()
            if self.rank != root:
                medium.copy(address + start, slot, length)

    def all_gather(self, targets: Sequence[int], source: int, nbytes: int) -> None:
        medium, rank = self._medium, self.rank
        for start, length in _chunks(nbytes, self._slot):
            slots = self._slots[medium.round & 1]
            medium.copy(slots[rank], source + start, length)
            if targets[rank] != source:
                medium.copy(targets[rank] + start, slots[rank], length)
            medium.meet()
            for peer in self._others:
                medium.copy(targets[peer] + start, slots[peer], length)

    def reduce_scatter(
        self, target: int, sources: Sequence[int], nbytes: int, dtype: torch.dtype, reduction: str
    ) -> None:
        medium, rank, share = self._medium, self.rank, self._share
        for start, length in _chunks(nbytes, share):
            slots = self._slots[medium.round & 1]
            for peer in self._others:
                medium.copy(slots[rank] + peer * share, sources[peer] + start, length)
            medium.meet()
            terms = [slot + rank * share for slot in slots]
            terms[rank] = sources[rank] + start
            medium.combine(target + start, terms, length, dtype, reduction)

    def all_reduce(self, address: int, nbytes: int, dtype: torch.dtype, reduction: str) -> None:
        medium = self._medium
        if nbytes <= self._small:
            slots = self._slots[medium.round & 1]
            medium.copy(slots[self.rank], address, nbytes)
            medium.meet()
            medium.combine(address, slots, nbytes, dtype, reduction)
            return
        # Each rank reduces one share of a chunk. The result travels with the next chunk, in the part of the
        # slot that the rank need not stage, so a chunk takes one meeting. All shares have one size for that.
        shares = -(-nbytes // (self._share * self.size)) * self.size
        share = -(-nbytes // (shares * _ALIGNMENT)) * _ALIGNMENT
        for start, length in _chunks(nbytes, share * self.size):
            self._reduce_share(address + start, length, share, dtype, reduction)
            if start:
                self._fetch_shares(address + start - share * self.size, share * self.size, share)
        medium.meet()
        self._fetch_shares(address + start, length, share)

    def _reduce_share(
        self, address: int, nbytes: int, share: int, dtype: torch.dtype, reduction: str
    ) -> None:
        medium, rank = self._medium, self.rank
        low, high = min(rank * share, nbytes), min((rank + 1) * share, nbytes)
        slots, following = self._slots[medium.round & 1], self._slots[~medium.round & 1]
        medium.copy(slots[rank], address, low)
        medium.copy(slots[rank] + high, address + high, nbytes - high)
        medium.meet()
        terms = [slot + low for slot in slots]
        terms[rank] = address + low
        medium.combine(address + low, terms, high - low, dtype, reduction)
        medium.copy(following[rank] + low, address + low, high - low)

    def _fetch_shares(self, address: int, nbytes: int, share: int) -> None:
        """Take the peers' results from the slots of the meeting that has just ended."""
        slots = self._slots[~self._medium.round & 1]
        for peer in self._others:
            if (low := peer * share) < nbytes:
                self._medium.copy(address + low, slots[peer] + low, min(share, nbytes - low))

    def all_gather_in_place(self, target: int, inputs: Sequence[int], nbytes: int) -> None:
        """Without staging: `inputs` are the ranks' own tensors, as this rank has mapped them."""
        medium, rank = self._medium, self.rank
        if target + rank * nbytes != inputs[rank]:
            medium.copy(target + rank * nbytes, inputs[rank], nbytes)
        medium.meet()
        for peer in self._others:
            medium.copy(target + peer * nbytes, inputs[peer], nbytes)
        medium.part()

    def reduce_scatter_in_place(
        self, target: int, inputs: Sequence[int], nbytes: int, dtype: torch.dtype, reduction: str
    ) -> None:
        medium = self._medium
        medium.meet()
        for start, length in _chunks(nbytes, self._share):
            terms = [address + self.rank * nbytes + start for address in inputs]
            medium.combine(target + start, terms, length, dtype, reduction)
        medium.part()
