"""Feeds from a loader that Accelerate has prepared.

Such a loader draws a batch ahead, so as to know the last one, and may make collectives as it draws. So the
cursor reads the DataLoader inside it, which needs no other rank, and Accelerate's own code runs on top.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from msgspec.structs import replace

from closeranks._compat import accelerate
from closeranks.state import codec
from closeranks.state.data.cursor import END, Cursor
from closeranks.state.data.feed import Draw, Feed
from closeranks.state.data.position import AccelerateState, PassStart, Position
from closeranks.state.data.search import seek
from closeranks.tensors.trees import map_leaves


def make_feed(data: Any, microbatches: int, device: torch.device, **options: Any) -> Feed:
    if isinstance(data, Feed):
        return data
    kind = PreparedFeed if accelerate.is_prepared_loader(data) else Feed
    return kind(data, microbatches, device, **options)


class PreparedFeed(Feed):
    """`loader.end_of_dataloader` follows the batch that the script has, as `accelerator.accumulate` needs."""

    def __init__(self, data: Any, microbatches: int, device: torch.device, **options: Any) -> None:
        super().__init__(data, microbatches, device, **options)
        self._state = AccelerateState(data.iteration)
        self._twin: Any = None
        self._batches: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        """What had been drawn ahead at the place that was gone back to."""
        self._padding: Any = None

    def _make_cursor(self, **options: Any) -> Cursor:
        held = max(accelerate.batches_per_round(self.data), 1)
        return Cursor(
            self.data.base_dataloader, self.device, None, **options | {"sets_epochs": False}, held=held
        )

    def _draw(self) -> Draw:
        first = self._next_batch()
        return Draw(_Window(self, first), self.cursor.start.number)

    def ends_window(self) -> bool:
        return self._state.is_at_end and bool(self.data.gradient_state.sync_with_dataloader)

    def take(self) -> tuple[Any, bool]:
        """The next batch, and whether it is the last of its pass."""
        return self._next_batch(), self._state.is_at_end

    def show(self, *, is_last: bool) -> None:
        self.data.end_of_dataloader = is_last

    def _check_not_empty(self) -> None:
        if not self._state.given:
            super()._check_not_empty()
            raise ValueError("data= gave too few batches for one on each rank")

    def next_in_pass(self) -> Any:
        state = self._state
        if state.is_at_end:
            return END
        if self._batches is None:
            self._batches = self._begin()
        batch = next(self._batches, END)
        if batch is END:
            state.is_at_end = True
            return END
        state.given = (state.given or self.data.skip_batches) + 1
        state.is_at_end = self.data.end_of_dataloader = self._twin.end_of_dataloader
        if accelerate.is_dispatcher(self.data) and state.is_at_end:
            self.data.remainder = self._twin.remainder
        if self.data.use_stateful_dataloader:
            self.data.dl_state_dict = self._twin.dl_state_dict
        return batch

    def _begin(self) -> Iterator[Any]:
        is_resumed = self._state.given > 0
        if not is_resumed:
            self.data.begin()
        self._twin = accelerate.stand_in(self.data, partial(self._read, is_resumed), is_resumed=is_resumed)
        if accelerate.is_dispatcher(self.data) and not self.data._drop_last:
            self._twin.slice_fn = self._cut_padding
        batches: Iterator[Any] = iter(self._twin)
        return batches

    def _read(self, is_resumed: bool) -> Iterator[Any]:
        if accelerate.batches_per_round(self.data):
            ahead = self._ahead
            self._ahead = []
            return chain(ahead, self._from_cursor())
        # The other ranks of a dispatcher read nothing, but they begin the pass, which draws a seed.
        return iter(() if is_resumed else self.cursor.data)

    def _from_cursor(self) -> Iterator[Any]:
        while (batch := self.cursor.draw()) is not END:
            yield batch

    def _cut_padding(self, *arguments: Any, **keywords: Any) -> Any:
        """A dispatcher's first slice is what it pads with, which must be from the start of the pass."""
        self._twin.slice_fn = self.data.slice_fn
        if self._padding is None:
            self._padding = self.data.slice_fn(*arguments, **keywords)
        return self._padding

    def begin_at(self, start: PassStart) -> None:
        super().begin_at(start)
        self.data.iteration = start.number

    def next_pass(self) -> None:
        self._end_pass()
        self.cursor.next_pass()

    def _end_pass(self) -> None:
        if self._state.is_at_end:
            self.data.iteration += 1
        self.data.end()
        self._state = AccelerateState(self.data.iteration)
        self._twin = self._batches = self._padding = None
        self._ahead = []

    @property
    def position(self) -> Position:
        state = self._state
        if state.padding is None and self._padding is not None:
            state.padding = codec.to_bytes(map_leaves(lambda _, leaf: leaf, self._padding))
        position = self.cursor.position()
        position.global_state = None  # It would count the batches that were drawn ahead.
        position.accelerate = replace(
            state,
            iteration=self.data.iteration,
            remainder=self.data.remainder,
            syncs_gradients=self.data.gradient_state.sync_gradients,
        )
        return position

    @property
    def can_resize(self) -> bool:
        return self.on_resize == "next_pass"

    def _seek(self, position: Position, restore: Callable[[], None]) -> None:
        state = self._state = replace(position.accelerate or AccelerateState(position.start.number))
        self._twin = self._batches = None
        self._padding = state.padding and codec.from_bytes(state.padding, self.device)
        batches = seek(self.cursor, position, restore)
        ahead = position.drawn - state.given * accelerate.batches_per_round(self.data)
        self._ahead = batches[-ahead:] if ahead > 0 else []
        accelerate.leave_all_loaders(self.data)
        if state.given:
            self.data.begin()
        self.data.iteration = state.iteration
        self.data.end_of_dataloader = state.is_at_end
        self.data.remainder = state.remainder
        self.data.gradient_state.sync_gradients = state.syncs_gradients
        restore()

    def close(self) -> None:
        self.abandon()

    def abandon(self) -> None:
        self._end_pass()
        self.cursor.close()


class _Window(Sequence[Any]):
    """A step's batches. Each is drawn as the script comes to it, which is when a plain loop would draw it."""

    def __init__(self, feed: PreparedFeed, first: Any) -> None:
        self._feed = feed
        self._drawn = [(first, feed.data.end_of_dataloader)]
        self._is_whole = False
        self._note_if_whole()

    def _note_if_whole(self) -> None:
        self._is_whole = len(self._drawn) == self._feed.microbatches or self._feed.ends_window()

    def _draw_up_to(self, count: int) -> None:
        while len(self._drawn) < count and not self._is_whole:
            shown = self._feed.data.end_of_dataloader
            self._drawn.append(self._feed.take())
            self._feed.show(is_last=shown)
            self._note_if_whole()

    def __len__(self) -> int:
        self._draw_up_to(self._feed.microbatches)
        return len(self._drawn)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [batch for batch, _ in self._drawn[: len(self)][index]]
        self._draw_up_to(index + 1 if index >= 0 else self._feed.microbatches)
        batch, is_last = self._drawn[index]
        self._feed.show(is_last=is_last)
        return batch
