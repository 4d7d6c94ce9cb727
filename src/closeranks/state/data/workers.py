"""A DataLoader's worker processes: each batch brings its worker's RNG state, for a new worker to take."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import get_worker_info

from closeranks._compat.loaders import pin_memory
from closeranks.backend.devices import CPU
from closeranks.state import codec
from closeranks.state.data import stale_tensors
from closeranks.state.data.attributes import Attributes
from closeranks.state.data.batches import Checksum
from closeranks.state.data.position import PassStart, Values, WorkerState
from closeranks.state.rng import RngState, seed_from


@dataclass
class FromWorker:
    batch: Any
    checksum: int
    nbytes: int
    worker: int
    state: WorkerState
    problem: str
    """Why the batch is not the one that the pass's first workers would have made."""

    def pin_memory(self) -> "FromWorker":
        """The loader's pinning thread calls this."""
        return replace(self, batch=pin_memory(self.batch))


class WorkerHooks:
    """Wraps a loader's `worker_init_fn` and `collate_fn`. Each worker has a copy, and runs both.

    A worker takes its state from `at_start`. It takes the one in `after_first` once it has loaded a batch, by
    which time the data set has made any generators that it makes lazily.
    """

    def __init__(
        self,
        loader: Any,
        at_start: dict[int, WorkerState],
        after_first: dict[int, WorkerState],
        *,
        saves_dataset: bool,
    ) -> None:
        self._init: Callable[[int], None] | None = loader.worker_init_fn
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._at_start = at_start
        self._after_first = after_first
        self._saves_dataset = saves_dataset
        self._attributes: Attributes | None = None
        self._unmade: Values = {}
        """The states in `at_start` of generators that are made on first use."""

    def settings(self) -> dict[str, Any]:
        """For `iterate_with`. A loader that is free to reorder its batches may as well keep them in order."""
        return {"worker_init_fn": self.init, "collate_fn": self.collate, "in_order": True}

    def init(self, worker: int) -> None:
        stale_tensors.watch()
        if self._init is not None:
            self._init(worker)
        if (state := self._at_start.get(worker)) is not None:
            attributes = self._find()
            self._restore(state, attributes)
            made = attributes.generators()
            self._unmade = {path: value for path, value in state.generators.items() if path not in made}

    def _restore_unmade(self, samples: Any) -> None:
        """The data set has made its generators by now. The collate function makes its own in a trial."""
        before = self._find().generators()
        if not self._unmade.keys() <= before.keys():
            rng = RngState.capture(CPU)
            self._collate(deepcopy(samples))
            rng.restore(CPU)
        self._find().restore_generators(before | self._unmade)
        self._unmade = {}

    def collate(self, samples: Any) -> FromWorker:
        if self._unmade:
            self._restore_unmade(samples)
        batch = self._collate(samples)
        info: Any = get_worker_info()
        if self._attributes is None:
            self._attributes = self._find()
            if (state := self._after_first.get(info.id)) is not None:
                self._restore(state, self._attributes)
        checksum = Checksum(batch)
        dataset = None
        if self._saves_dataset:
            try:
                dataset = codec.to_bytes(info.dataset.state_dict())
            except codec.UnsavableError:
                self._saves_dataset = False
        state = WorkerState(RngState.capture(CPU), self._attributes.generators(), dataset)
        return FromWorker(batch, checksum.value(), checksum.nbytes, info.id, state, stale_tensors.problem())

    def _find(self) -> Attributes:
        info: Any = get_worker_info()
        return Attributes((info.dataset, self._collate))

    def _restore(self, state: WorkerState, attributes: Attributes) -> None:
        info: Any = get_worker_info()
        if state.dataset is not None:
            info.dataset.load_state_dict(codec.from_bytes(state.dataset, CPU))
        state.rng.restore(CPU)
        attributes.restore_generators(state.generators)


def as_if_persistent(start: PassStart) -> dict[str, Any]:
    """Settings for `iterate_with`. Each pass starts workers of its own, since no other process could be given
    all that a worker keeps. They go on with the RNG state of the last ones, and draw no seed from the script.
    """
    if not start.workers:
        return {"persistent_workers": False}
    seed = seed_from(b"%d" % start.number + start.workers[min(start.workers)].rng.cpu)
    return {"persistent_workers": False, "generator": torch.Generator().manual_seed(seed)}
