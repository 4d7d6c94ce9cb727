"""Draws single batches from `data=`, pass after pass, and describes the place that it has reached."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Final

import numpy as np
import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset

from closeranks._compat.loaders import (
    has_begun_early,
    has_shuffle_buffer,
    is_stock_loader,
    state_before_pass,
)
from closeranks.state import codec
from closeranks.state.data import format1
from closeranks.state.data.batches import copy_of
from closeranks.state.data.early_start import EarlyStart
from closeranks.state.data.history import History
from closeranks.state.data.indexed import IndexedReader, has_fixed_order
from closeranks.state.data.ledger import Ledger
from closeranks.state.data.origins import Origin
from closeranks.state.data.parts import Parts, has_state
from closeranks.state.data.position import Anchor, GlobalPlace, PassStart, Position, ReplayError
from closeranks.state.data.reader import Loaded, PassInputs, Reader
from closeranks.state.data.shares import Sharding, Share
from closeranks.state.data.stateful import StatefulReader, WorkerStreamReader
from closeranks.state.data.training_state import Copies, TrainingState
from closeranks.state.rng import RngState

END: Final = object()
_KEPT_BYTES = 256 << 20
_KEPT_BATCHES = 4096
_LARGEST_KEPT = 8 << 20


class Cursor:
    """`Feed` calls `draw` for each batch, `position` for each snapshot, and `search.seek` to go back.

    `held` is for a caller that draws ahead: `seek` gives it that many of the last batches again. Without
    `sets_epochs` the caller calls `set_epoch`, before each pass.
    """

    def __init__(
        self,
        data: Any,
        device: torch.device,
        sharding: Sharding | None,
        *,
        is_first_loop: bool,
        sets_epochs: bool = True,
        held: int = 0,
    ) -> None:
        self.data = data
        self.device = device
        self.sharding = sharding
        self.parts = Parts(data)
        self.say: Callable[[str], None] = lambda text: None
        self.before_reopening: Callable[[], None] = lambda: None
        """For an adapter whose data must be made as new before it can go back."""
        self.origin: Origin | None = None
        self.may_begin_early = False
        """Whether a trainer may open the first pass before the loop, and so before there is an `origin`."""
        self._early_start: EarlyStart | None = None
        self._early_training: Copies | None = None
        self.ledger: Ledger | None = None
        self.is_reopened = False
        """Whether a search has led into this pass."""
        self.drawn = 0
        self.share: Share | None = None
        self.holder = _state_holder(data)
        """The object in this process whose `state_dict` may hold the place."""
        self.in_state: list[Any] = []
        """The parts that the script has put in `state=`."""
        self.start = PassStart(0, states=self._states([self.holder]))
        self._early_state = self.start.states.get(0) if has_begun_early(data) else None
        self.unproved: Position | None = None
        """A place of format 1 that nothing has been drawn from since. No other position could describe it."""
        self.has_ended = False
        """Whether this pass has been read to its end."""
        self._sets_epochs = sets_epochs
        self.draws_ahead = bool(held)
        self.held = max(held, 1)
        self._is_first_loop = is_first_loop
        self.history = History(data, device, self.held, sees_contents=self._reads_lazily)
        self.reader: Reader | None = None
        self._first: Loaded | None = None
        self.last: Loaded | None = None
        self.is_drawing = False
        self.kept: deque[Loaded] = deque()
        """The reader's last batches, where it could find them again only from the start of the pass."""
        self._kept_bytes = 0

    @property
    def must_reread(self) -> bool:
        """Whether finding a place is known to take as long as reading up to it."""
        data = self.data
        if isinstance(data, Sequence | torch.Tensor | np.ndarray):
            return False
        stream = data.dataset if isinstance(data, DataLoader) else data
        if is_stock_loader(data) and not isinstance(stream, IterableDataset):
            return False
        is_stateful = has_state(data) or (is_stock_loader(data) and has_state(stream))
        return not is_stateful or has_shuffle_buffer(stream)

    @property
    def _reads_lazily(self) -> bool:
        """Whether code in this process may keep what it read in earlier steps, as a generator does."""
        data = self.data
        if is_stock_loader(data) and not isinstance(data.dataset, IterableDataset):
            return not has_fixed_order(data)
        return not getattr(data, "num_workers", 0)

    @property
    def depends_on_start(self) -> bool:
        """Whether a pass goes on from the data as it was at its start, in workers or in a sampler's order."""
        data = self.data
        if is_stock_loader(data):
            return bool(data.num_workers) or not isinstance(data.dataset, IterableDataset)
        return isinstance(data, DataLoader) and bool(data.num_workers)

    @property
    def is_stream_here(self) -> bool:
        """Whether a generator or an iterator in this process may keep samples from earlier steps."""
        is_plain = isinstance(self.data, Sequence | torch.Tensor | np.ndarray)
        return self._reads_lazily and not self.depends_on_start and not is_plain

    @property
    def global_holder(self) -> Any:
        """The stream in this process that can say its place at any world size, if there is one."""
        has_workers = bool(getattr(self.data, "num_workers", 0))
        candidates = self.parts.all[: 1 if has_workers else 2]
        methods = ("global_state_dict", "load_global_state_dict")
        return next((part for part in candidates if all(hasattr(part, name) for name in methods)), None)

    def _states(self, parts: list[Any]) -> dict[int, bytes]:
        states = {}
        for index, part in enumerate(self.parts.all):
            if any(part is wanted for wanted in parts):
                try:
                    states[index] = codec.to_bytes(state_before_pass(part))
                except (codec.UnsavableError, AttributeError, NotImplementedError):
                    if part is self.data:
                        raise
        return states

    def load_states(self, states: dict[int, bytes]) -> None:
        for index, state in states.items():
            self.parts.all[index].load_state_dict(codec.from_bytes(state, self.device))
            if not index and state == self._early_state:
                self.data.state_dict()  # It makes its iterator, and draws a seed, as early as it did then.

    def draw(self) -> Any:
        """The next batch of this pass, or END. `next_pass` goes on from there."""
        if self.has_ended:
            return END
        self.is_drawing = True
        self.unproved = None
        self.history.note_changes(self.drawn)
        if self.reader is None:
            self._begin_pass()
        try:
            batch = self.advance(finishes=True)
            if batch is not END:
                self._enter_in_ledger()
        except ReplayError as error:
            if self.ledger is not None:
                self.ledger.stop(str(error))
            raise
        self.has_ended = batch is END
        self.is_drawing = False
        return batch

    def _enter_in_ledger(self) -> None:
        """Where a pass carries something from batch to batch. Other data follows from the restored state."""
        assert self.reader is not None and self.last is not None
        is_steered = self.is_stream_here or self.reader.order is not None
        if self.ledger is None or self.last.is_on_device:
            return
        if is_steered or self.history.attributes.has_workers:
            index = self.drawn - 1
            settings = self.history.changes_before(index) if is_steered else {}
            checksum = self.last.checksum_value()
            self.ledger.note(self.start, index, checksum, settings, compares=self.is_reopened)

    def keep_origin(self, origin: Origin) -> None:
        """Call this as the loop begins."""
        self.origin = origin
        origin.early = self._early_start
        if self._early_start is not None:
            self._early_start.settle()

    def next_pass(self) -> None:
        start = self.start
        number = start.number + 1
        epochs = None
        if start.is_format1:
            epochs = self.parts.same_epochs(number)
            if has_state(self.data):
                format1.reseed(self.parts, start)
        elif self._sets_epochs and start.epochs is not None:
            epochs = self.parts.next_epochs(start.epochs, number)
        workers = {}
        reader = self.reader
        if reader is not None and reader.is_stock and self.data.persistent_workers and not start.is_format1:
            workers = {n: replace(state, dataset=None) for n, state in reader.workers.items()}
        self.close()
        self.start = PassStart(number, epochs, workers=workers, is_format1=start.is_format1)

    def close(self) -> None:
        if self.reader is not None:
            self.reader.close()
        self.reader = self._first = self.last = self._early_training = None
        self.drawn = 0
        self.has_ended = False
        self.is_reopened = False
        self.kept.clear()
        self._kept_bytes = 0

    def _begin_pass(self) -> None:
        start = self.start
        epochs = start.epochs
        if not self._sets_epochs:
            epochs = self.parts.epochs()
        elif epochs is None:
            epochs = self.parts.first_epochs(is_first_loop=self._is_first_loop)
        self._set_epochs(epochs)
        self.history.begin_pass()
        self.history.attributes.restore_generators(start.generators)
        states = self._states([self.holder, *self.in_state]) | start.states
        self.start = replace(
            start,
            epochs=epochs,
            states=states,
            rng=RngState.capture(self.device),
            generators=self.history.attributes.generators(),
            loader_generators=self.parts.generator_states() if start.is_format1 else [],
        )
        self._note_origin()
        self._open(None)

    def _note_origin(self) -> None:
        if not self.depends_on_start and not self.is_stream_here:
            return
        if self.origin is not None:
            self.origin.note(self.history.attributes)
        elif self.may_begin_early:
            self._early_start = EarlyStart(self.data, self.history.attributes)
            self._early_training = TrainingState(self.history.attributes).copy()

    def _set_epochs(self, epochs: list[int | None]) -> None:
        if self._sets_epochs:
            self.parts.set_epochs(epochs)
        else:
            self.parts.restore_epochs(epochs)

    def _open(self, anchor: Anchor | None) -> None:
        start = self.start
        is_shared = self.sharding is not None and (start.offset or self.sharding.layout.global_batch)
        self.share = Share(self.sharding, start.offset) if self.sharding is not None and is_shared else None
        inputs = PassInputs(self.data, start, self.history.attributes, self.device, self.share, self.held)
        reader = self.reader = self._make_reader(inputs)
        if start.global_state is not None and anchor is None:
            self.global_holder.load_global_state_dict(codec.from_bytes(start.global_state, self.device))
        if anchor is None:
            reader.open()
        else:
            reader.resume(anchor)
        self.drawn = reader.drawn

    def _make_reader(self, inputs: PassInputs) -> Reader:
        data = self.data
        if self.must_reread:
            return Reader(inputs)
        if self.holder is not None:
            return StatefulReader(inputs, self.holder, anchors_every_batch=self._is_steerable)
        if not is_stock_loader(data):
            return Reader(inputs)
        return (
            WorkerStreamReader(inputs) if isinstance(data.dataset, IterableDataset) else IndexedReader(inputs)
        )

    @property
    def _is_steerable(self) -> bool:
        return not isinstance(self.holder, DataLoader) and any(part is self.holder for part in self.in_state)

    def advance(self, *, finishes: bool) -> Any:
        """Move past one batch. Unless it `finishes` the batch, that is not collated, and None is returned."""
        reader = self.reader
        assert reader is not None
        inputs = self.history.inputs() if finishes and not reader.worker_count else None
        if self.drawn < reader.drawn:
            loaded: Loaded | None = self.kept[self.drawn - reader.drawn]
            value = copy_of(self.kept[self.drawn - reader.drawn].value)
        else:
            reader.before_load()
            loaded = reader.load()
            value = loaded and loaded.value
            if loaded is not None and finishes and self._must_keep:
                self._keep(loaded)
        batch = END
        if loaded is not None:
            self.last = loaded._replace(value=None)
            if not self.drawn:
                self._first = self.last
            self.drawn += 1
            batch = reader.finish(value) if finishes else None
        self.history.note_draw(None if loaded is None else inputs)
        return batch

    @property
    def _must_keep(self) -> bool:
        """A loader that is asked for its state must really be at the place, so it is never left ahead."""
        return (
            type(self.reader) is Reader
            and not self.in_state
            and not has_state(self.data)
            and self.must_reread
        )

    def _keep(self, loaded: Loaded) -> None:
        kept = None
        if loaded.nbytes <= _LARGEST_KEPT:
            with suppress(TypeError):
                kept = loaded._replace(value=copy_of(loaded.value))
        if kept is None:
            self.kept.clear()
            self._kept_bytes = 0
            return
        self.kept.append(kept)
        self._kept_bytes += kept.nbytes
        while self._kept_bytes > _KEPT_BYTES or len(self.kept) > _KEPT_BATCHES:
            self._kept_bytes -= self.kept.popleft().nbytes

    def position(self) -> Position:
        if self.unproved is not None:
            return self.unproved
        if self._early_training is not None and self.origin is not None:  # In time for the first snapshot.
            self.origin.note(self.history.attributes, self._early_training)
            self._early_training = None
        position = Position(self.start, self.drawn, has_ended=self.has_ended, epochs=self.parts.epochs())
        self.history.fill(position)
        reader = self.reader
        if reader is not None and self.last is not None:
            position.checksum = self.last.checksum_value()
            position.first_checksum = self._first and self._first.checksum_value()
            position.anchor = reader.anchor()
            position.order = reader.order
            if self.is_stream_here:
                position.variables = reader.variables()
                ahead = range(self.drawn - reader.drawn, 0)
                position.ahead = [self.kept[index].checksum_value() for index in ahead]
            if isinstance(reader, StatefulReader) and self._is_steerable:
                position.state = reader.state()
        if (sharding := self.sharding) is not None:
            used = self.start.offset + self.drawn * sharding.round_size
            if self.share is not None and self.drawn:
                used = self.share.used(self.drawn)
            position.global_place = GlobalPlace(min(used, sharding.size), sharding.name, sharding.layout)
        elif (holder := self.global_holder) is not None:
            position.global_state = (
                codec.to_bytes(holder.global_state_dict()) if self.drawn else self.start.global_state
            )
        return position

    # For a search.

    def begin_again(self, wanted: Position, anchor: Anchor | None, prepare: Callable[[], None]) -> None:
        """Open the pass of `wanted` as it was opened the first time, and then go to `anchor`."""
        start = self.start = wanted.start
        assert start.rng is not None and start.epochs is not None
        self.close()
        self.before_reopening()
        prepare()
        self.history.apply(wanted.start_attributes)
        self._set_epochs(start.epochs)
        self.history.begin_pass()
        self.history.attributes.restore_generators(start.generators)
        if not start.is_format1:
            self.history.attributes.unmake_generators(wanted.generators.keys() - start.generators.keys())
        self.parts.restore_generators(start.loader_generators)
        start.rng.restore(self.device)
        self._open(anchor)
        if wanted.first_checksum is not None:
            self._first = Loaded(None, wanted.first_checksum, 0)

    def read_ahead(self, checksums: list[int]) -> bool:
        """Have the reader go on, and keep its batches for the steps. Returns whether they were these."""
        assert self.reader is not None
        for checksum in checksums:
            loaded = self.reader.load()
            if loaded is None or loaded.checksum_value() != checksum:
                return False
            self._keep(loaded)
        return len(self.kept) >= len(checksums)

    def wait_before_pass(self, start: PassStart) -> None:
        self.close()
        self.before_reopening()
        self.start = replace(start, rng=None)
        present = self._states([self.holder])
        self.load_states(
            {index: state for index, state in start.states.items() if present.get(index) != state}
        )


def _state_holder(data: Any) -> Any:
    if has_state(data):
        return data
    is_stream = is_stock_loader(data) and isinstance(data.dataset, IterableDataset)
    return data.dataset if is_stream and not data.num_workers and has_state(data.dataset) else None
