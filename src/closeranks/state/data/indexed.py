"""Reads a map-style DataLoader. It finds a place by skipping indices, so the depth hardly matters."""

import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from typing import Any

import numpy as np

from closeranks._compat.loaders import index_attribute
from closeranks.state.data.parts import Parts
from closeranks.state.data.position import Anchor, Order
from closeranks.state.data.reader import PassInputs, Reader, SideRng

_SHUFFLE_AT_ONCE = ("torch.utils.data.", "accelerate.data_loader", "closeranks.")
"""The modules whose samplers use the global RNG only as a pass begins."""


class _Indices:
    """Stands in for a sampler for one pass. After `kept` items it passes over `skipped` more.

    The first `lead` are those that the loader asks for until it has given its first batch.
    """

    def __init__(self, sampler: Any, side_rng: SideRng | None, lead: int, kept: int, skipped: int) -> None:
        self._sampler = sampler
        self._side_rng = side_rng
        self._lead = lead
        self._kept = kept
        self._skipped = skipped
        self._count = 0
        self._checksum = 0

    @property
    def order(self) -> Order | None:
        """A sampler that has a `side_rng` is the user's, and may read what the script changes."""
        return None if self._side_rng is None else Order(self._lead, self._checksum)

    def __iter__(self) -> Iterator[Any]:
        self._items = iter(self._sampler) if self._side_rng is None else map(self._noted, self._sampler)
        return self._run()

    def _noted(self, item: Any) -> Any:
        with suppress(TypeError, ValueError):
            if not (indices := np.asarray(item)).dtype.hasobject:
                self._checksum = zlib.crc32(indices.tobytes(), self._checksum)
        return item

    def _rng(self) -> AbstractContextManager[None]:
        return (
            nullcontext() if self._side_rng is None or self._count < self._lead else self._side_rng.active()
        )

    def _run(self) -> Iterator[Any]:
        while True:
            with self._rng():
                found = list(islice(self._items, 1))
            self._count += 1
            if self._count == self._kept:
                in_lead = min(self._skipped, max(self._lead - self._count, 0))
                self._skip(in_lead)
                self._skip(self._skipped - in_lead)
            if not found:
                return
            yield found[0]

    def _skip(self, count: int) -> None:
        if count:
            with self._rng():
                deque(islice(self._items, count), maxlen=0)
            self._count += count


class IndexedReader(Reader):
    """Workers take batches in turn, so an anchor is the start of a round, with every worker's RNG state."""

    can_resume = True

    def __init__(self, inputs: PassInputs) -> None:
        super().__init__(inputs)
        self._collates_late = False
        self._round = max(self.worker_count, 1)
        self._indices: _Indices | None = None
        self.first_checksum: int | None = None
        """Of the pass's first batch, as a `resume` found it."""

    @property
    def order(self) -> Order | None:
        return None if self._indices is None else self._indices.order

    def open(self) -> None:
        self._open(Anchor(self._round))

    def resume(self, anchor: Anchor) -> None:
        """The pass's first round is loaded too, so that the sampler and the data set begin as they did."""
        self._open(anchor)
        first, *_ = [self.load() for _ in range(self._round)]
        self.first_checksum = first and first.checksum_value()
        if not self.worker_count:
            self._side_rng.state = anchor.side_rng
        self.drawn = anchor.drawn
        self._anchors = deque([anchor])

    def _open(self, anchor: Anchor) -> None:
        settings = self._settings(self.inputs.start.workers, anchor.workers)
        name = index_attribute(self.data)
        lead = self.worker_count * self.data.prefetch_factor + 1 if self.worker_count else 1
        self._indices = settings[name] = _Indices(
            settings.get(name, getattr(self.data, name)),
            None if has_fixed_order(self.data) else self._side_rng,
            lead,
            kept=self._round,
            skipped=anchor.drawn - self._round,
        )
        self._iterate(settings)

    def _rng_for_load(self) -> AbstractContextManager[None]:
        is_aside = self.inputs.start.is_format1 and not self.worker_count
        return super()._rng_for_load() if is_aside else nullcontext()

    def before_load(self) -> None:
        if self.drawn and not self.worker_count:
            self._add_anchor(Anchor(self.drawn, self._side_rng.state))

    def _begin_round(self) -> None:
        self._add_anchor(Anchor(self.drawn, workers=dict(self.workers)))


def has_fixed_order(loader: Any) -> bool:
    """Whether its samplers are known to settle the order as the pass begins."""
    return all(_iterates_as_known(part) for part in Parts(loader).all[1:] if part is not loader.dataset)


def _iterates_as_known(sampler: Any) -> bool:
    return str(getattr(getattr(type(sampler), "__iter__", None), "__module__", "")).startswith(
        _SHUFFLE_AT_ONCE
    )
