"""Lightning's fetchers and its CombinedLoader run as they are, on stand-ins that draw from feeds.

Note [When a pass begins]: Lightning calls `iter` on a loader well before it takes the first batch: in the
set-up, for the first epoch. A feed does both at once, so that it can do them again. To give the random
numbers in Lightning's order, a stand-in does in `iter` what the loader would have done there:

- With workers, that is all that the first batch depends on, so it draws that batch and holds it.
- Without, it is only the draw of a seed that nothing uses. The feed then opens the loader without one.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self

import torch

from closeranks._compat.loaders import draw_base_seed, is_stock_loader
from closeranks.integrations.adapter import replaced
from closeranks.state.data.cursor import END, Cursor
from closeranks.state.data.feed import Draw, Feed
from closeranks.state.data.origins import Origin
from closeranks.state.data.position import Anchor, PassStart, Position, SavedPosition
from closeranks.state.discovery import transient


def _draws_only_a_seed(loader: Any) -> bool:
    return is_stock_loader(loader) and not loader.num_workers


class _SeedlessCursor(Cursor):
    def _open(self, anchor: Anchor | None) -> None:
        attributes = vars(self.data)
        generator = attributes["generator"]
        attributes["generator"] = torch.Generator()
        try:
            super()._open(anchor)
        finally:
            attributes["generator"] = generator


class _LoaderFeed(Feed):
    def _make_cursor(self, **options: Any) -> Cursor:
        kind = _SeedlessCursor if _draws_only_a_seed(self.data) else Cursor
        return kind(self.data, self.device, None, **options)


class _StandIn:
    """For one loader, and its own iterator. Its attributes are found state. See Note [When a pass begins]."""

    def __init__(self, feed: Feed) -> None:
        self._feed = transient(feed)
        self._is_in_pass = False
        self._held: list[Any] = []

    def __len__(self) -> int:
        return len(self._feed.data)

    def end_pass(self) -> None:
        if self._is_in_pass:
            self._feed.next_pass()
        self.forget_pass()

    def forget_pass(self) -> None:
        self._is_in_pass = False
        self._held = []

    def __iter__(self) -> Self:
        self.end_pass()
        self._is_in_pass = True
        loader = self._feed.data
        if _draws_only_a_seed(loader):
            draw_base_seed(loader)
        elif getattr(loader, "num_workers", 0) and (batch := self._feed.next_in_pass()) is not END:
            self._held = [batch]
        return self

    def __next__(self) -> Any:
        batch = self._held.pop() if self._held else self._feed.next_in_pass()
        if batch is END:
            raise StopIteration
        return batch


class Loaders(Feed):
    """`data=` for one `fit`: the training loaders, and those for validation that keep their workers."""

    def __init__(self, device: torch.device, hooks: ExitStack) -> None:
        """`hooks` is unwound when `fit` ends."""
        self.device = device
        self._hooks = hooks
        self._feeds: list[Feed] = []
        self._training: list[Feed] = []
        self._validating: list[_StandIn] = []
        self._origin_for: Callable[[int], Origin] | None = None
        hooks.callback(self.close)
        transient(self)

    def keep_origins(self, origin_for: Callable[[int], Origin]) -> None:
        self._origin_for = origin_for
        for number, feed in enumerate(self._training):
            feed.cursor.keep_origin(origin_for(number))

    @property
    def cursors(self) -> list[Cursor]:
        return [feed.cursor for feed in self._training]

    def feed_training(self, combined: Any) -> None:
        count = len(self._feeds)
        self._substitute(combined, [self._stand_in(loader) for loader in combined.flattened])
        self._training = self._feeds[count:]
        for feed in self._training:
            feed.cursor.may_begin_early = True
        if self._origin_for is not None:
            self.keep_origins(self._origin_for)

    def feed_validation(self, combined: Any) -> None:
        """A pass begins and ends within one step, so only persistent workers leave anything to restore."""
        sources = [
            self._stand_in(loader) if getattr(loader, "persistent_workers", False) else loader
            for loader in combined.flattened
        ]
        self._validating = [source for source in sources if isinstance(source, _StandIn)]
        self._substitute(combined, sources)
        transient(combined, "_iterator")

    def end_validation(self) -> None:
        for stand_in in self._validating:
            stand_in.end_pass()

    def _stand_in(self, loader: Any) -> _StandIn:
        self._feeds.append(_LoaderFeed(loader, 1, self.device, sets_epochs=False))
        return _StandIn(self._feeds[-1])

    def _substitute(self, combined: Any, sources: list[Any]) -> None:
        """Only `iter` sees them. Callbacks, `set_epoch` and checkpoints still get the real loaders."""
        stock = type(combined)

        def iterate(combined: Any) -> Iterator[Any]:
            with replaced(combined, _flattened=sources):  # type: ignore[arg-type]
                return stock.__iter__(combined)  # type: ignore[no-any-return]

        combined.__class__ = type(stock.__name__, (stock,), {"__iter__": iterate, "__module__": __name__})
        self._hooks.callback(setattr, combined, "__class__", stock)

    # What the loop asks of a feed.

    @property
    def root(self) -> Any:
        return [feed.data for feed in self._feeds]

    @property
    def can_resize(self) -> bool:
        return False

    @property
    def agreement(self) -> None:
        """Lightning lets each rank cycle a shorter loader for itself."""
        return None

    def announce(self, say: Callable[[str], None], *, is_worth_a_notice: bool) -> None:
        for feed in self._feeds:
            feed.announce(say, is_worth_a_notice=is_worth_a_notice and feed in self._training)

    def takes_over(self, value: Any) -> bool:
        return self.owns(value)

    def owns(self, value: Any) -> bool:
        return any(feed.owns(value) for feed in self._feeds)

    def generator_states(self) -> list[bytes]:
        return [state for feed in self._feeds for state in feed.generator_states()]

    def restore_generators(self, states: list[bytes]) -> None:
        for feed in self._feeds:
            feed.restore_generators(states)
            states = states[len(feed.cursor.parts.generators()) :]

    def draw(self, step: int) -> Draw:
        return Draw([], 0)

    @property
    def position(self) -> Position:
        return Position(PassStart(0), loaders=[feed.position for feed in self._feeds])

    def go_to(
        self,
        step: int,
        position: SavedPosition,
        steered: bytes | None = None,
        restore: Callable[[], None] = lambda: None,
    ) -> None:
        assert isinstance(position, Position)
        for stand_in in self._validating:  # The search for state does not reach these.
            stand_in.forget_pass()
        for feed, own in zip(self._feeds, position.loaders, strict=True):
            feed.go_to(step, own, None, restore)
        restore()

    def close(self) -> None:
        for feed in self._feeds:
            feed.abandon()
