"""What the trainers' adapters share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from closeranks._compat.versions import require_version
from closeranks.backend.registry import current_registry
from closeranks.backend.setup_replay import Interceptor, Replay
from closeranks.state.data.cursor import END, Cursor
from closeranks.state.data.feed import Draw, Feed
from closeranks.state.data.origins import Origin
from closeranks.state.data.position import PassStart, Position, SavedPosition
from closeranks.state.data.prepared import make_feed
from closeranks.state.discovery import transient
from closeranks.training.job import Job, current_job
from closeranks.training.resize import is_elastic

__all__ = [
    "EvaluationLoader",
    "TrainerFeed",
    "as_in_first_run",
    "first_run_only",
    "is_replayed",
    "job_for",
    "replaced",
    "require_version",
]

_T = TypeVar("_T")
_ABSENT = object()


def job_for(trainer: str) -> Job:
    job = current_job()
    if job is None:
        raise RuntimeError(
            f"call cr.init() at the top of the script, before making {trainer} or its arguments"
        )
    if is_elastic():
        raise RuntimeError(
            f"--nnodes has a range of sizes, but {trainer} would change its global batch with the size. Pass "
            "a fixed --nnodes; further hosts become spares."
        )
    return job


def is_replayed() -> bool:
    """Whether this stretch of the set-up follows a record, and so gets its state from a snapshot.

    `job.is_replacement` does not say that: a replacement runs the set-up of a later trainer for real.
    """
    registry = current_registry()
    return registry is not None and isinstance(registry.set_up, Replay)


def as_in_first_run(job: Job, value: _T) -> _T:
    """Rank 0's value, on every rank. In the set-up, a replacement gets what the first run got."""
    values = [value]
    dist.broadcast_object_list(values, src=0, group=job.groups.world, device=job.device)
    return values[0]


class _Unrecorded(Interceptor):
    def intercept(self, *_: Any) -> bool:
        return False


@contextmanager
def first_run_only() -> Iterator[None]:
    """For a part of the set-up that is skipped if it `is_replayed`, such as loading. It is not recorded."""
    registry = current_registry()
    if registry is None or (recording := registry.set_up) is None:
        yield
        return
    registry.set_up = _Unrecorded()
    registry.set_up.identity = recording.identity
    try:
        yield
    finally:
        registry.set_up = recording


@contextmanager
def replaced(owner: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    """Shadow methods on one object. Unlike an override, this also comes before those of a user's subclass."""
    before = {name: vars(owner).get(name, _ABSENT) for name in methods}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name, method in before.items():
            if method is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = method


class TrainerFeed(Feed):
    """`data=` for a trainer that draws its own batches, by `next_in_pass`, and calls `set_epoch` itself.

    The first passes read `loaders` in turn, and all later ones read the last.
    """

    def __init__(self, loaders: Sequence[Any], device: torch.device) -> None:
        self._feeds = [make_feed(loader, 1, device, sets_epochs=False) for loader in loaders]
        self._use(0)
        self.device = device
        self.on_resize = "exact"
        self._on_uneven = "stop"
        transient(self)

    @property
    def root(self) -> Any:
        return [feed.data for feed in self._feeds]

    def _use(self, index: int) -> None:
        self._index = index
        self._feed = self._feeds[index]
        self.data = self._feed.data
        self.cursor = self._feed.cursor

    def announce(self, say: Callable[[str], None], *, is_worth_a_notice: bool) -> None:
        for feed in self._feeds:
            feed.announce(say, is_worth_a_notice=is_worth_a_notice and feed is self._feeds[-1])

    def keep_origins(self, origin_for: Callable[[int], Origin]) -> None:
        for feed in self._feeds:  # Only one is read at a time.
            feed.keep_origins(origin_for)

    @property
    def cursors(self) -> list[Cursor]:
        return [feed.cursor for feed in self._feeds]

    def owns(self, value: Any) -> bool:
        return any(feed.owns(value) for feed in self._feeds)

    def draw(self, step: int) -> Draw:
        return Draw([], self.cursor.start.number)

    def next_in_pass(self) -> Any:
        return self._feed.next_in_pass()

    def next_pass(self) -> None:
        self._feed.next_pass()
        if self._index + 1 < len(self._feeds):
            start = PassStart(self.cursor.start.number)
            self._use(self._index + 1)
            self._feed.begin_at(start)

    @property
    def position(self) -> Position:
        position = self._feed.position
        position.loader_index = self._index
        return position

    @property
    def can_resize(self) -> bool:
        return False

    def go_to(
        self,
        step: int,
        position: SavedPosition,
        steered: bytes | None = None,
        restore: Callable[[], None] = lambda: None,
    ) -> None:
        index = position.loader_index if isinstance(position, Position) else 0
        if index != self._index:
            self._feed.abandon()
        self._use(index)
        self._feed.go_to(step, position, steered, restore)

    def close(self) -> None:
        self._feed.abandon()


class EvaluationLoader:
    """Stands in for a loader with persistent workers, whose RNG state carries over from one pass to the next.

    That is kept in `saved[name]`, which must be protected state.
    """

    def __init__(self, loader: Any, device: torch.device, saved: dict[str, bytes], name: str) -> None:
        self._loader = loader
        self._device = device
        self._saved = saved
        self._name = name

    def __iter__(self) -> Iterator[Any]:
        saved = self._saved.get(self._name)
        start = PassStart(0) if saved is None else msgspec.msgpack.decode(saved, type=PassStart)
        feed = make_feed(self._loader, 1, self._device, sets_epochs=False)
        feed.begin_at(start)
        try:
            while (batch := feed.next_in_pass()) is not END:
                yield batch
            feed.next_pass()
            self._saved[self._name] = msgspec.msgpack.encode(feed.cursor.start)
        finally:
            feed.abandon()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
