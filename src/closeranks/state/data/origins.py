"""The script's state under `data=`, as it was when the pass began.

Workers keep the data set as it was then, and a sampler has drawn its order from it. If the script has changed
it since, in whatever way, the pass can be opened again only from that. It is kept among the found state, as a
difference from the baseline, so data that never changes costs no copy.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from closeranks.state.data.attributes import Attributes
from closeranks.state.data.position import ReplayError, Values
from closeranks.state.data.small_values import swapped
from closeranks.state.data.training_state import TrainingState
from closeranks.state.discovery.finder import Finder, Found
from closeranks.state.discovery.part import Part
from closeranks.state.discovery.placement import CHANGED
from closeranks.tensors.checksums import checksums

_MOST_BYTES = 256 << 20
"""Of copies. A tensor beyond that serves only if it is still the same."""
Copies = tuple[dict[str, int], dict[str, Tensor], Values]


def _tensors_of(found: Found) -> dict[str, Tensor]:
    return {f"{kind} {name}": each for kind, named in found.bulk.items() for name, each in named.items()}


def _checksums_of(tensors: dict[str, Tensor]) -> dict[str, int]:
    return dict(zip(tensors, checksums(list(tensors.values())).tolist(), strict=True))


def _part_under(attributes: Attributes) -> Part:
    return Part(attributes.objects, attributes.variables)


def _copy(tensors: dict[str, Tensor]) -> tuple[dict[str, int], dict[str, Tensor]]:
    """The checksums of all, and copies of those that fit."""
    copies = {}
    room = _MOST_BYTES
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].nbytes):
        if (room := room - tensor.nbytes) >= 0:
            copies[name] = tensor.detach().clone()
    return _checksums_of(tensors), copies


def copy_training_state(attributes: Attributes) -> Copies:
    training = TrainingState(attributes)
    return *_copy(training.tensors), training.values()


def _too_large(name: str) -> ReplayError:
    return ReplayError(
        f"data= cannot be replayed: the loop has changed `{name}` in this pass, and a copy from its start "
        f"did not fit in {_MOST_BYTES >> 20} MB. Change it between two loops, or keep it from the data."
    )


class Origin:
    """One cursor's. That calls `note` as each pass begins, and a search uses `rewinding`."""

    def __init__(self, finder: Finder, number: int) -> None:
        self._finder = finder
        self._key = str(number)

    def note(self, attributes: Attributes, training: Copies | None = None) -> None:
        """`training` is for a pass that began before the loop."""
        found = self._finder.capture_part(_part_under(attributes))
        sums, copies = _copy(_tensors_of(found))
        its_sums, its_copies, values = training or copy_training_state(attributes)
        self._finder.passes.values[self._key] = found.changes, sums | its_sums, copies | its_copies, values

    def _describe(self, attributes: Attributes) -> tuple[Found, dict[str, Tensor], Values]:
        found = self._finder.capture_part(_part_under(attributes))
        training = TrainingState(attributes)
        return found, _tensors_of(found) | training.tensors, training.values()

    def has_changed(self, data: Any) -> bool:
        """Since the pass began. Call it as `rewinding`."""
        try:
            with self.rewinding(data) as rewind:
                return rewind is not None
        except ReplayError:
            return True

    @contextmanager
    def rewinding(self, data: Any) -> Iterator[Callable[[], None] | None]:
        """Enter it at the boundary. It gives a function that goes to the start, or None if that is the same.

        The caller must then restore the boundary.
        """
        if self._key not in self._finder.passes.values:
            yield None
            return
        changes, sums, copies, values = self._finder.passes.values[self._key]
        attributes = Attributes(data)
        part = _part_under(attributes)
        now, present, present_values = self._describe(attributes)
        present_sums = _checksums_of(present)
        at_boundary = now.changes, present_sums, present_values
        if at_boundary == (changes, sums, values):
            yield None
            return

        def fetch(kind: str, name: str, like: Tensor | None) -> Tensor:
            key = f"{kind} {name}"
            if key in copies:
                return copies[key].clone()  # type: ignore[no-any-return]
            if present_sums.get(key) != sums[key]:
                raise _too_large(name)
            return present[key]

        def rewind() -> None:
            self._finder.restore_part(part, changes, fetch)
            training = TrainingState(Attributes(data))
            for path, value in training.values().items():
                if values.get(path, value) != value:
                    undo.enter_context(swapped(training.slots[path], values[path]))
            for path, checksum in _checksums_of(training.tensors).items():
                tensor = training.tensors[path]
                if sums.get(path, checksum) == checksum:
                    continue
                if path in copies and copies[path].shape == tensor.shape:
                    undo.callback(tensor.copy_, tensor.clone())
                    tensor.copy_(copies[path])
                elif getattr(data, "num_workers", 0):  # Without any, the batches are the proof.
                    raise _too_large(path)

        with ExitStack() as undo:
            # A snapshot may have been read straight into these, so a restore of the boundary needs them back.
            for tensor in now.bulk[CHANGED].values():
                undo.callback(tensor.detach().copy_, tensor.detach().clone())
            rewind()  # Another process may have put the same values in other words.
            then, tensors, values_then = self._describe(Attributes(data))
            yield None if (then.changes, _checksums_of(tensors), values_then) == at_boundary else rewind
