"""Reads a loader or a stream that has a `state_dict`. It finds a place by loading a recent state.

`load_state_dict` may act at once or at the next `__iter__`, and the state may or may not hold the place. Only
drawing a known batch again tells which, so an anchor is always from before the last batch.
"""

import time
from typing import Any

from closeranks._compat.loaders import is_hugging_face_stream
from closeranks.state import codec
from closeranks.state.data.position import Anchor, WorkerState
from closeranks.state.data.reader import Loaded, PassInputs, Reader

_PACE = 200
"""Taking anchors costs at most one part in so many of the time."""


class StatefulReader(Reader):
    """The state is in this process. `holder` is the loader, or the data set of a loader with no workers."""

    can_resume = True

    def __init__(self, inputs: PassInputs, holder: Any, *, anchors_every_batch: bool) -> None:
        super().__init__(inputs)
        self._holder = holder
        self._anchors_every_batch = anchors_every_batch
        self._next_anchor_at = 0.0
        self._is_resumed = False
        self._pending: bytes | None = None
        """The state that was loaded. The holder may not report it until it has been drawn from."""

    def state(self) -> bytes:
        return self._pending or codec.to_bytes(self._holder.state_dict())

    def variables(self) -> dict[str, int]:
        return {} if self._is_resumed else super().variables()

    def here(self, state: bytes) -> Anchor:
        return Anchor(
            self.drawn, self._side_rng.state, self.inputs.attributes.generators(), state, dict(self.workers)
        )

    def resume(self, anchor: Anchor) -> None:
        assert anchor.state is not None
        self._holder.load_state_dict(codec.from_bytes(anchor.state, self.inputs.device))
        self._pending = anchor.state
        self._is_resumed = True
        self._iterate(self._settings(anchor.workers, {}))
        self.inputs.attributes.restore_generators(anchor.generators)
        self._side_rng.state = anchor.side_rng
        self.drawn = anchor.drawn
        self._add_anchor(anchor)

    def before_load(self) -> None:
        began = time.monotonic()
        if self.drawn and (self._anchors_every_batch or began >= self._next_anchor_at):
            try:
                self._add_anchor(self.here(self.state()))
            except codec.UnsavableError:
                self._next_anchor_at = float("inf")
            else:
                self._next_anchor_at = began + _PACE * (time.monotonic() - began)

    def load(self) -> Loaded | None:
        loaded = super().load()
        if self._pending is not None and is_hugging_face_stream(self._holder):
            # It would begin every later pass of the same epoch from that state too.
            before = next(iter(self.inputs.start.states.values()), codec.to_bytes(None))
            self._holder.load_state_dict(codec.from_bytes(before, self.inputs.device))
        self._pending = None
        return loaded


class WorkerStreamReader(Reader):
    """Each of a DataLoader's workers has a copy of the stream, and sends its state with each batch."""

    can_resume = True

    def open(self) -> None:
        self._open(self.inputs.start.workers)

    def resume(self, anchor: Anchor) -> None:
        self._open(anchor.workers)
        self.drawn = anchor.drawn
        self._add_anchor(anchor)

    def _open(self, workers: dict[int, WorkerState]) -> None:
        self._iterate(self._settings(workers, {}, saves_dataset=True))

    def _begin_round(self) -> None:
        self._add_anchor(Anchor(self.drawn, workers=dict(self.workers)))
