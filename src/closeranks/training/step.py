"""One attempt at one step."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from types import TracebackType
from typing import Any, Protocol, Self


class Stage(Enum):
    YIELDED = auto()
    INSIDE = auto()
    LEFT = auto()
    RAISED = auto()
    """The block was left by an exception that no fault explains."""


class Driver(Protocol):
    def commit(self, step: "Step") -> None: ...
    def leave(self, step: "Step", error: BaseException | None) -> bool:
        """Returns whether `error` is absorbed."""


class Step:
    """`with step:` bounds what may be repeated.

    If a fault comes before the commit, the block ends early or runs on with made-up values, and the loop
    yields the step again.
    """

    def __init__(
        self, driver: Driver, index: int, attempt: int, epoch: int, batches: list[Any] | None
    ) -> None:
        self.index = index
        self.attempt = attempt
        """How many times this step was begun before. Its outside effects may have happened as often."""
        self.epoch = epoch
        """The pass over `data=` that the first batch comes from."""
        self.committed = False
        """False after the block means that the step will be yielded again."""
        self._stage = Stage.YIELDED
        self._driver, self._batches = driver, batches

    @property
    def batches(self) -> list[Any]:
        """As many as `microbatches=`."""
        if self._batches is None:
            raise RuntimeError("this step has no batch, because job.steps was not given data=")
        return self._batches

    @property
    def batch(self) -> Any:
        if len(self.batches) > 1:
            raise RuntimeError(f"this step has {len(self.batches)} microbatches: use step.batches")
        return self.batches[0]

    def commit(self) -> None:
        """Vote now, unless that has happened. Call it before changing large state without an optimizer.

        If the vote fails this raises, and `with step:` absorbs that.
        """
        if self._stage is not Stage.INSIDE:
            raise RuntimeError(f"step {self.index} can commit only inside `with step:`")
        if not self.committed:
            self._driver.commit(self)

    def __enter__(self) -> Self:
        if self._stage is not Stage.YIELDED:
            raise RuntimeError(f"`with step:` was entered twice for step {self.index}")
        self._stage = Stage.INSIDE
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        stage = Stage.RAISED
        try:
            absorbed = self._driver.leave(self, error)
            stage = Stage.LEFT if error is None or absorbed else stage
        finally:
            self._stage = stage
        return absorbed

    def __repr__(self) -> str:
        return f"Step(index={self.index}, attempt={self.attempt}, epoch={self.epoch})"


class Steps:
    """What `job.steps` returns: an iterable that can be read once.

    The `for` statement alone holds the generator, so that `break` closes it at once, even while a variable
    or a progress bar still holds this.
    """

    def __init__(self, run: Callable[[], Iterator[Step]], count: int | None) -> None:
        self._run: Callable[[], Iterator[Step]] | None = run
        self._count = count
        self._stepped: Iterator[Step] | None = None

    def __iter__(self) -> Iterator[Step]:
        run, self._run = self._run, None
        if run is not None:
            return run()
        if self._stepped is None:
            raise RuntimeError("the steps were iterated a second time, but a job has one loop")
        return self._stepped

    def __next__(self) -> Step:
        self._stepped = self._stepped or iter(self)
        return next(self._stepped)

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("job.steps was given no n, so it has no length")
        return self._count
