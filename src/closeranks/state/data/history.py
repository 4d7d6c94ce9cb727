"""What happened to the attributes of `data=` during a pass."""

from collections import deque
from itertools import takewhile
from typing import Any

import torch

from closeranks.state.data.attributes import Attributes
from closeranks.state.data.position import DrawInputs, Position, Values
from closeranks.state.rng import RngState

_Inputs = tuple[RngState, Values, list[Any]]
_MOST_CHANGES = 4096
_MOST_BYTES = 8 << 20
"""Older ones are merged, so that a position stays small under a curriculum that changes on every step."""


def _size(changes: list[tuple[int, Values]]) -> int:
    return sum(len(value) for _, values in changes for value in values.values())


class History:
    """The cursor tells it of each draw. What changes between two draws is the script's doing."""

    def __init__(self, data: Any, device: torch.device, held: int, *, sees_contents: bool) -> None:
        self._sees_contents = sees_contents
        self._data = data
        self._device = device
        self._recent: deque[_Inputs] = deque(maxlen=held)
        self._originals: Values = {}
        """The earliest known values of all that the script has set."""
        self.begin_pass()

    def begin_pass(self) -> None:
        self.attributes = Attributes(self._data, sees_contents=self._sees_contents)
        self._at_start = self.attributes.values()
        self._glance = self.attributes.glance()
        self._changes: list[tuple[int, Values]] = []
        self._bytes = 0
        self._recent.clear()

    def note_changes(self, drawn: int) -> None:
        now = self.attributes.glance()
        if changed := self.attributes.values(self.attributes.changed(self._glance, now)):
            for path in changed.keys() - self._originals.keys():
                self._originals[path] = self._at_start.get(path, changed[path])
            self._changes.append((drawn, changed))
            self._bytes += _size(self._changes[-1:])
            if len(self._changes) > _MOST_CHANGES or self._bytes > _MOST_BYTES:
                older = self._changes[: len(self._changes) // 2 + 1]
                merged = {path: value for _, values in older for path, value in values.items()}
                self._changes[: len(older)] = [(older[-1][0], merged)]
                self._bytes = _size(self._changes)
        self._glance = now

    def changes_before(self, drawn: int) -> Values:
        """What the script has set since the last draw, if so many batches have been drawn."""
        latest = takewhile(lambda change: change[0] == drawn, reversed(self._changes))
        return {path: value for _, values in reversed(list(latest)) for path, value in values.items()}

    def inputs(self) -> _Inputs:
        return RngState.capture(self._device), self.attributes.generators(), self._glance

    def note_draw(self, inputs: _Inputs | None) -> None:
        """`inputs` are from before it, if it gave a batch that may have to be made again."""
        if inputs is not None:
            self._recent.append(inputs)
        now = self.attributes.glance()
        self.attributes.note_draw(self._glance, now)
        self._glance = now

    def apply(self, values: Values) -> None:
        self.attributes.restore(values)
        self._glance = self.attributes.glance()

    def apply_inputs(self, inputs: DrawInputs) -> None:
        inputs.rng.restore(self._device)
        self.attributes.restore_generators(inputs.generators)
        self.apply(inputs.attributes)

    def fill(self, position: Position) -> None:
        self.note_changes(position.drawn)
        attributes = self.attributes
        position.settings = attributes.values(self._originals)
        position.generators = attributes.generators()
        if not position.drawn:
            return
        now = attributes.values(self._at_start)
        position.start_attributes = {
            path: value
            for path, value in self._at_start.items()
            if now.get(path) != value and (path in self._originals or attributes.can_be_set(path))
        }
        position.changes = list(self._changes)
        position.inputs = [
            DrawInputs(rng, generators, attributes.earlier(glance, self._glance))
            for rng, generators, glance in self._recent
        ]

    def restore_boundary(self, position: Position) -> None:
        """The script's settings and the generators, as they were when the position was taken."""
        present = self.attributes.values(position.settings)
        self._originals = present | self._originals
        self.apply(self._originals | position.settings)
        self.attributes.restore_generators(position.generators)

    def continue_from(self, position: Position) -> None:
        self._changes = list(position.changes)
        self._bytes = _size(self._changes)
        self._glance = self.attributes.glance()
