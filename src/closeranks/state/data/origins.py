"""The script's state under `data=`, as it was when the pass began.

Workers keep the data set as it was then, and a sampler has drawn its order from it. If the script has changed
it since, in whatever way, the pass can be opened again only from that. It is kept among the found state, as a
difference from the baseline, so data that never changes costs no copy.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from closeranks.state.data import stale_tensors
from closeranks.state.data.attributes import Attributes
from closeranks.state.data.early_start import EarlyStart
from closeranks.state.data.position import ReplayError, Values
from closeranks.state.data.tensor_copies import checksums_of, copies_of, too_large
from closeranks.state.data.training_state import Copies, TrainingState, is_readable
from closeranks.state.discovery.finder import Finder, Found
from closeranks.state.discovery.placement import CHANGED


def _tensors_of(found: Found) -> dict[str, Tensor]:
    return {f"{kind} {name}": each for kind, named in found.bulk.items() for name, each in named.items()}


class Origin:
    """One cursor's. That calls `note` as each pass begins, and a search uses `rewinding`."""

    def __init__(self, finder: Finder, trained: Callable[[], dict[str, Tensor]], number: int) -> None:
        """`trained` gives all the job's weights, buffers, gradients and moments, by name."""
        self._finder = finder
        self._trained = trained
        self._key = str(number)
        self._trained_key = f"{number} trained"
        self._early_key = f"{number} early"
        self.early: EarlyStart | None = None
        """Of the pass that this process began before the loop, if it did."""

    @property
    def _noted(self) -> dict[str, Any]:
        return self._finder.passes.values

    def _readable(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._trained().items() if is_readable(tensor)}

    def note(self, attributes: Attributes, early: Copies | None = None) -> None:
        """`early` is the training state of a pass that began before the loop."""
        found = self._finder.capture_part(attributes.part)
        tensors = _tensors_of(found)
        sums, copies, values = early or TrainingState(attributes).copy()
        self._noted[self._key] = (
            found.changes,
            checksums_of(tensors) | sums,
            copies_of(tensors) | copies,
            values,
        )
        if attributes.has_workers:
            self._noted[self._trained_key] = checksums_of(self._readable())
        self._noted.pop(self._early_key, None)
        if early is not None and self.early is not None and self.early.has_changes:
            self._noted[self._early_key] = self.early.checksums()

    def _describe(self, attributes: Attributes) -> tuple[Found, dict[str, Tensor], Values]:
        found = self._finder.capture_part(attributes.part)
        training = TrainingState(attributes)
        return found, _tensors_of(found) | training.tensors, training.values()

    def has_changed(self, data: Any) -> bool:
        """Since the pass began. Call it as `rewinding`."""
        try:
            with self.rewinding(data) as rewind:
                return rewind is not None
        except ReplayError:
            return True

    def _stale(self) -> dict[str, Tensor]:
        """The job's tensors that are not as they were when the pass began."""
        if (sums := self._noted.get(self._trained_key)) is None:
            return {}
        tensors = self._readable()
        return {name: tensors[name] for name, now in checksums_of(tensors).items() if sums.get(name) != now}

    @contextmanager
    def rewinding(self, data: Any) -> Iterator[Callable[[], None] | None]:
        """Enter it at the boundary. It gives a function that goes to the start, or None if that is the same.

        The caller must then restore the boundary.
        """
        if self._key not in self._noted:
            yield None
            return
        changes, sums, copies, values = self._noted[self._key]
        early = self._noted.get(self._early_key)
        attributes = Attributes(data)
        part = attributes.part
        now, present, present_values = self._describe(attributes)
        present_sums = checksums_of(present)
        at_boundary = now.changes, present_sums, present_values
        if early is None and at_boundary == (changes, sums, values):
            with stale_tensors.for_new_workers(self._stale()):
                yield None
            return

        def fetch(kind: str, name: str, like: Tensor | None) -> Tensor:
            key = f"{kind} {name}"
            if key in copies:
                return copies[key].clone()  # type: ignore[no-any-return]
            if present_sums.get(key) != sums[key]:
                raise too_large(name)
            return present[key]

        def rewind() -> None:
            self._finder.restore_part(part, changes, fetch)
            if early is not None and self.early is not None:
                self.early.rewind(early, undo)
            training = TrainingState(Attributes(data))
            stale = training.rewind((sums, copies, values), undo)
            rewound = {id(tensor) for tensor in training.objects.values()}
            stale |= {name: tensor for name, tensor in self._stale().items() if id(tensor) not in rewound}
            undo.enter_context(stale_tensors.for_new_workers(stale))

        with ExitStack() as undo:
            # A snapshot may have been read straight into these, so a restore of the boundary needs them back.
            for tensor in now.bulk[CHANGED].values():
                undo.callback(tensor.detach().copy_, tensor.detach().clone())
            rewind()  # Another process may have put the same values in other words.
            then, tensors, values_then = self._describe(Attributes(data))
            is_same = early is None and (then.changes, checksums_of(tensors), values_then) == at_boundary
            yield None if is_same else rewind
