"""Reads one pass of any iterable. It can find a place only by reading up to it; its subclasses do better."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from closeranks._compat.loaders import (
    index_attribute,
    is_stock_loader,
    is_torchdata_loader,
    iterate_with,
    pin_memory,
    stop_persistent_workers,
    stop_workers,
    stream_under,
)
from closeranks.state.data.attributes import Attributes
from closeranks.state.data.batches import Checksum, copy_of
from closeranks.state.data.position import Anchor, Order, PassStart, ReplayError, WorkerState
from closeranks.state.data.shares import Share
from closeranks.state.data.stream_variables import variables_of
from closeranks.state.data.workers import FromWorker, WorkerHooks, as_if_persistent
from closeranks.state.rng import RngState, reseed_from


class SideRng:
    """Global RNG state of a pass's own. See Note [Whose random numbers]."""

    def __init__(self, start: PassStart, device: torch.device) -> None:
        self.state: RngState | None = None
        """None until it is first used."""
        self._start = start
        self._device = device
        self._is_active = False

    @contextmanager
    def active(self) -> Iterator[None]:
        if self._is_active:
            yield
            return
        scripts = RngState.capture(self._device)
        if self.state is None:
            assert self._start.rng is not None
            reseed_from(self._start.rng, self._start.number, self._device)
        else:
            self.state.restore(self._device)
        self._is_active = True
        try:
            yield
        finally:
            self._is_active = False
            self.state = RngState.capture(self._device)
            scripts.restore(self._device)


class Loaded(NamedTuple):
    """A batch, or the samples for one. `Reader.finish` makes it what a step gets."""

    value: Any
    checksum: Checksum | int
    nbytes: int

    @property
    def is_on_device(self) -> bool:
        """Whether `checksum_value` would wait for one."""
        return isinstance(self.checksum, Checksum) and self.checksum.is_on_device

    def checksum_value(self) -> int:
        return self.checksum if isinstance(self.checksum, int) else self.checksum.value()


@dataclass(frozen=True)
class PassInputs:
    data: Any
    start: PassStart
    attributes: Attributes
    device: torch.device
    share: Share | None
    held: int
    """How many of the last batches must be drawn again to get back to a place."""


def _as_it_is(samples: Any) -> Any:
    return samples


class Reader:
    """The cursor makes one for each pass, and for each attempt to get back into a pass.

    It calls `open` or `resume` under the RNG state of the pass's start, and then `load` for each batch.
    """

    can_resume = False

    def __init__(self, inputs: PassInputs) -> None:
        self.inputs = inputs
        self.drawn = 0
        self.workers: dict[int, WorkerState] = {}
        """Each one's state after the last batch that came from it."""
        data = self.data = inputs.data
        self.is_stock = is_stock_loader(data)
        self.worker_count: int = data.num_workers if self.is_stock or is_torchdata_loader(data) else 0
        self._side_rng = SideRng(inputs.start, inputs.device)
        self._anchors: deque[Anchor] = deque()
        self._iterator: Iterator[Any] = iter(())
        self._last_worker = -1
        self._collates_late = self.is_stock and not self.worker_count and not inputs.start.is_format1

    @property
    def order(self) -> Order | None:
        return None

    def variables(self) -> dict[str, int]:
        """Of a stream in this process. Only one that has been read from the start of its pass has them."""
        return variables_of(stream_under(self._iterator), Attributes(self.data).objects)

    def open(self) -> None:
        self._iterate(self._settings(self.inputs.start.workers, {}))

    def resume(self, anchor: Anchor) -> None:
        """Make the batch after `anchor` the next."""
        raise NotImplementedError

    def close(self) -> None:
        stop_workers(self._iterator)
        if not self.is_stock:
            stop_persistent_workers(self.data)
        self._iterator = iter(())

    def _settings(
        self,
        at_start: dict[int, WorkerState],
        after_first: dict[int, WorkerState],
        *,
        saves_dataset: bool = False,
    ) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if self.inputs.share is not None:
            settings[index_attribute(self.data)] = self.inputs.share
        if self.worker_count:
            self.workers = at_start | after_first
            settings |= WorkerHooks(self.data, at_start, after_first, saves_dataset=saves_dataset).settings()
            settings |= as_if_persistent(self.inputs.start) if self.is_stock else {}
        elif self._collates_late:
            settings |= {"collate_fn": _as_it_is, "pin_memory": False}
        return settings

    def _iterate(self, settings: dict[str, Any]) -> None:
        if not self.is_stock:
            stop_persistent_workers(self.data)
        self._iterator = iterate_with(self.data, **settings) if settings else iter(self.data)

    def _rng_for_load(self) -> AbstractContextManager[None]:
        return self._side_rng.active() if self.drawn else nullcontext()

    def load(self) -> Loaded | None:
        """None at the end of the pass."""
        try:
            with self._rng_for_load():
                value = next(self._iterator)
        except StopIteration:
            return None
        if isinstance(value, FromWorker):
            if value.problem:
                raise ReplayError(value.problem)
            if value.worker <= self._last_worker:
                self._begin_round()
            self._last_worker = value.worker
            self.workers[value.worker] = value.state
            loaded = Loaded(value.batch, value.checksum, value.nbytes)
        else:
            checksum = Checksum(value)
            loaded = Loaded(value, checksum, checksum.nbytes)
        self.drawn += 1
        return loaded

    def skip(self, count: int) -> None:
        """Pass over batches after the first, with no checksums. Not for a reader that takes anchors."""
        with self._side_rng.active():
            self.drawn += sum(1 for _ in islice(self._iterator, count))

    def before_load(self) -> None:
        """A chance to add an anchor."""

    def _begin_round(self) -> None:
        """The batch that has just come is the first of a round, in which each worker gives one."""

    def finish(self, value: Any) -> Any:
        """What a step gets. It shares no memory with the data set, since the step may change it."""
        if self.worker_count:
            return value
        if self._collates_late:
            value = self.data.collate_fn(value)
        if not (self.is_stock and self.data.collate_fn is default_collate):
            value = copy_of(value)
        if self._collates_late and self.data.pin_memory and torch.accelerator.is_available():
            value = pin_memory(value)
        return value

    def _add_anchor(self, anchor: Anchor) -> None:
        if self._anchors and self._anchors[-1].drawn == anchor.drawn:
            self._anchors.pop()
        self._anchors.append(anchor)
        while len(self._anchors) > 1 and self._anchors[1].drawn <= self.drawn - self.inputs.held:
            self._anchors.popleft()

    def anchor(self) -> Anchor | None:
        """The newest from which the batches that are held would be drawn again."""
        latest = self.drawn - self.inputs.held
        return next((anchor for anchor in reversed(self._anchors) if anchor.drawn <= latest), None)
