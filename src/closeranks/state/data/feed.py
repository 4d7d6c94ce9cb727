"""Gives each step its batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from closeranks.state.data import format1, loop_length
from closeranks.state.data.cursor import END, Cursor
from closeranks.state.data.origins import Origin
from closeranks.state.data.parts import has_state
from closeranks.state.data.position import LoopLength, PassStart, Position, ReplayError, SavedPosition
from closeranks.state.data.search import seek
from closeranks.state.data.shares import Sharding

OnResize = Literal["exact", "next_pass"]
OnUneven = Literal["stop", "cycle"]


class Draw(NamedTuple):
    batches: Sequence[Any]
    epoch: int
    """The pass that the first batch comes from."""


class Feed:
    """One loop's `data=`.

    The loop calls `draw` as each step begins. At a step boundary, a snapshot or a checkpoint reads
    `position`, and a recovery or a resume calls `go_to` with one.
    """

    steps: int | None = None
    """How many the loop has, if a change of size has made that other than the script says."""
    _length: LoopLength | None = None
    _batches_left: int | None = None

    def __init__(
        self,
        data: Any,
        microbatches: int,
        device: torch.device,
        *,
        is_first_loop: bool = True,
        global_batch: int | None = None,
        on_resize: OnResize = "exact",
        on_uneven: OnUneven = "stop",
        sets_epochs: bool = True,
    ) -> None:
        if not hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
            raise TypeError(f"data= must be iterable, and a {type(data).__name__} is not")
        if isinstance(data, Iterator) and not has_state(data):
            raise TypeError(
                f"data= is a {type(data).__name__}, which can be read only once, so it cannot be replayed "
                "after a fault. Pass a DataLoader, or any object whose __iter__ starts a pass afresh."
            )
        if on_resize not in ("exact", "next_pass"):
            raise ValueError(f"on_resize must be 'exact' or 'next_pass', not {on_resize!r}")
        if on_uneven not in ("stop", "cycle"):
            raise ValueError(f"on_uneven must be 'stop' or 'cycle', not {on_uneven!r}")
        self.data = data
        self.device = device
        self.on_resize = on_resize
        self.global_batch = global_batch
        self._on_uneven = on_uneven
        self.cursor = self._make_cursor(is_first_loop=is_first_loop, sets_epochs=sets_epochs)
        self.microbatches = microbatches if global_batch is None else self._microbatches_for(global_batch)
        self._next_step: int | None = 0
        """None while a draw is under way, and so after one that was cut short."""

    def _make_cursor(self, **options: Any) -> Cursor:
        return Cursor(self.data, self.device, Sharding.of(self.data, self.global_batch), **options)

    def _microbatches_for(self, global_batch: int) -> int:
        sharding = self.cursor.sharding
        if sharding is None:
            raise ValueError(
                "global_batch= needs data= to be a map-style DataLoader under a DistributedSampler"
            )
        if global_batch % sharding.round_size:
            raise ValueError(
                f"global_batch={global_batch} is not a multiple of {sharding.layout.replicas} "
                f"data-parallel ranks times the loader's batch size of {sharding.layout.batch_size}"
            )
        return global_batch // sharding.round_size

    def expect(self, steps: int) -> None:
        """Call this before the loop, with the number of steps that the script asks for."""
        if self.cursor.sharding is not None and self.global_batch is None:
            self._length = loop_length.in_passes(steps, len(self.data), self.microbatches)

    def announce(self, say: Callable[[str], None], *, is_worth_a_notice: bool) -> None:
        """Give it a way to tell the user things. A loader that can only be read again says so now."""
        self.cursor.say = say
        if is_worth_a_notice and self.cursor.must_reread:
            say(
                "data= cannot save its place, so a replacement or a resumed job reads the pass again from "
                "its start. That is not needed for a map-style DataLoader, nor for a stream whose state_dict "
                "holds its place."
            )

    def keep_origins(self, origin_for: Callable[[int], Origin]) -> None:
        """Each of its cursors has a number."""
        self.cursor.keep_origin(origin_for(0))

    @property
    def cursors(self) -> list[Cursor]:
        """Those that give the steps their batches."""
        return [self.cursor]

    @property
    def root(self) -> Any:
        """Where the search for state starts in the data."""
        return self.data

    @property
    def can_resize(self) -> bool:
        cursor = self.cursor
        return (
            self.on_resize == "next_pass" or cursor.sharding is not None or cursor.global_holder is not None
        )

    def takes_over(self, value: Any) -> bool:
        """Call this with each entry of `state=`. Returns whether the feed alone must save and restore it."""
        if self.cursor.parts.index(value) is not None:
            self.cursor.in_state.append(value)
        return self.owns(value)

    def owns(self, value: Any) -> bool:
        """Whether nothing else may call this object's `state_dict` or `load_state_dict`."""
        return value is self.data or (value is not None and value is self.cursor.holder)

    def generator_states(self) -> list[bytes]:
        """Of the generators that the loader, its samplers and its data set were given."""
        return self.cursor.parts.generator_states()

    def restore_generators(self, states: list[bytes]) -> None:
        self.cursor.parts.restore_generators(states)

    def draw(self, step: int) -> Draw:
        assert step == self._next_step, f"step {step} was drawn with no go_to"
        self._next_step = None
        draw = self._draw()
        self._next_step = step + 1
        return draw

    def _draw(self) -> Draw:
        batches = [self._next_batch()]
        epoch = self.cursor.start.number
        while len(batches) < self.microbatches and not self._ends_step_early():
            batches.append(self._next_batch())
        return Draw(batches, epoch)

    def _ends_step_early(self) -> bool:
        """With a global batch no step takes from two passes, since the size would decide where."""
        if self._batches_left == 0:
            return True
        share = self.cursor.share
        return self.global_batch is not None and share is not None and self.cursor.drawn == len(share)

    def _next_batch(self) -> Any:
        while (batch := self.next_in_pass()) is END:
            self._check_not_empty()
            self.next_pass()
        if self._batches_left:
            self._batches_left -= 1
        return batch

    def next_in_pass(self) -> Any:
        """One batch, or END."""
        return self.cursor.draw()

    def begin_at(self, start: PassStart) -> None:
        """Before a pass, make it the one that another feed's `next_pass` has led to."""
        self.cursor.start = start

    def next_pass(self) -> None:
        self.cursor.next_pass()

    def _check_not_empty(self) -> None:
        start = self.cursor.start
        if not self.cursor.drawn and not start.offset and start.global_state is None:
            raise ValueError(
                f"data= gave no batch in pass {start.number}. It must be repeatable, and not empty."
            )

    @property
    def agreement(self) -> int | None:
        """What must be equal on all ranks that have one: the pass of the last batch."""
        return None if self._on_uneven == "cycle" else self.cursor.start.number

    @staticmethod
    def disagreement(step: int) -> str:
        return (
            f"data= ended on some ranks before the others: in step {step} they are in different passes. Give "
            "every rank the same number of batches, or pass on_uneven='cycle' to job.steps, so that each "
            "rank starts its data again when that ends."
        )

    @property
    def position(self) -> Position:
        """It may wait for the device."""
        position = self.cursor.position()
        position.loop_length = self._length
        return position

    def go_to(
        self,
        step: int,
        position: SavedPosition,
        steered: bytes | None = None,
        restore: Callable[[], None] = lambda: None,
    ) -> None:
        """Make `step` the next to be drawn. `restore` puts back all other small state, and comes last.

        `steered` is what a checkpoint of format 1 holds for the loader's entry in `state=`.
        """
        self._next_step = None
        if position is None:
            position = Position(PassStart(0))
        elif isinstance(position, bytes):
            position = format1.upgrade(position, self.cursor.parts, steered)
        sharding = self.cursor.sharding
        if sharding and position.global_place and position.global_place.order != sharding.name:
            restore()  # The code between two loops may have picked the samples, by weights not yet loaded.
            sharding = self.cursor.sharding = Sharding.of(self.data, self.global_batch)
        if sharding and position.global_place and position.global_place.layout != sharding.layout:
            position = self.at_global_place(position)
        self._find_end(step, position)
        self._seek(position, restore)
        self._next_step = step

    def _find_end(self, step: int, position: Position) -> None:
        sharding = self.cursor.sharding
        if self._length is None or sharding is None:
            return
        length = self._length = loop_length.continued(self._length, position.loop_length)
        self.steps = self._batches_left = None
        if length.counts_passes:
            self._batches_left = loop_length.batches_left(length.passes, position, sharding, len(self.data))
            self.steps = step - (-self._batches_left // self.microbatches)
        if self.steps not in (None, length.steps):
            self.cursor.say(
                f"The loop's steps follow the loader's length, which has changed. To use each sample once in "
                f"each pass, it has {self.steps:,} steps and not {length.steps:,}."
            )

    def _seek(self, position: Position, restore: Callable[[], None]) -> None:
        seek(self.cursor, position, restore)

    def at_global_place(self, saved: Position) -> Position:
        """This rank's position, from that of any rank of a job that divided the data in another way."""
        start = saved.start
        place = saved.global_place
        sharding = self.cursor.sharding
        if place is not None and sharding is not None and place.order != sharding.name:
            raise ReplayError(f"data= has changed: it was {place.order}, and now it is {sharding.name}.")
        offset = place.used if place is not None else 0
        again = PassStart(start.number, start.epochs, offset, saved.global_state)
        return Position(again, settings=saved.settings, loop_length=saved.loop_length)

    def close(self) -> None:
        """The loop has ended. If it took every batch, the loader runs to its end, as in a plain `for`."""
        cursor = self.cursor
        try:
            length = len(cursor.share or cursor.data)
        except TypeError:
            length = 0
        if self._next_step is not None and 0 < length == cursor.drawn:
            cursor.draw()
        self.abandon()

    def abandon(self) -> None:
        """Leave the pass where it is, and stop its workers."""
        self.cursor.close()
