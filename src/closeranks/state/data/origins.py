"""The script's state under `data=`, as it was when the pass began.

Workers keep the data set as it was then, and a sampler has drawn its order from it. If the script has changed
it since, in whatever way, the pass can be opened again only from that. It is kept among the found state, as a
difference from the baseline, so data that never changes costs no copy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from closeranks.state.data.attributes import Attributes
from closeranks.state.data.position import ReplayError
from closeranks.state.discovery.finder import Finder, Found
from closeranks.state.discovery.part import Part
from closeranks.state.discovery.placement import CHANGED
from closeranks.tensors.checksums import checksums

_MOST_BYTES = 256 << 20
"""Of copies. A tensor beyond that serves only if it is still the same."""


def _tensors_of(found: Found) -> dict[str, Tensor]:
    return {f"{kind} {name}": each for kind, named in found.bulk.items() for name, each in named.items()}


def _checksums_of(tensors: dict[str, Tensor]) -> dict[str, int]:
    return dict(zip(tensors, checksums(list(tensors.values())).tolist(), strict=True))


def _part_under(attributes: Attributes) -> Part:
    return Part(attributes.objects, attributes.variables)


class Origin:
    """One cursor's. That calls `note` as each pass begins, and a search uses `rewinding`."""

    def __init__(self, finder: Finder, number: int) -> None:
        self._finder = finder
        self._key = str(number)

    def note(self, attributes: Attributes) -> None:
        found = self._finder.capture_part(_part_under(attributes))
        tensors = _tensors_of(found)
        copies = {}
        room = _MOST_BYTES
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].nbytes):
            if (room := room - tensor.nbytes) >= 0:
                copies[name] = tensor.detach().clone()
        self._finder.passes.values[self._key] = found.changes, _checksums_of(tensors), copies

    @contextmanager
    def rewinding(self, data: Any) -> Iterator[Callable[[], None] | None]:
        """Enter it at the boundary. It gives a function that goes to the start, or None if that is the same.

        The caller must then restore the boundary.
        """
        if self._key not in self._finder.passes.values:
            yield None
            return
        changes, sums, copies = self._finder.passes.values[self._key]
        part = _part_under(Attributes(data))
        now = self._finder.capture_part(part)
        present = _tensors_of(now)
        present_sums = _checksums_of(present)
        if (now.changes, present_sums) == (changes, sums):
            yield None
            return

        def fetch(kind: str, name: str, like: Tensor | None) -> Tensor:
            key = f"{kind} {name}"
            if key in copies:
                return copies[key].clone()  # type: ignore[no-any-return]
            if present_sums.get(key) != sums[key]:
                raise ReplayError(
                    f"data= cannot be replayed: the loop has changed `{name}` in this pass, and a copy from "
                    f"its start did not fit in {_MOST_BYTES >> 20} MB. Change it between two loops."
                )
            return present[key]

        def rewind() -> None:
            self._finder.restore_part(part, changes, fetch)

        # A snapshot may have been read straight into these, so a restore of the boundary needs them back.
        kept = [(tensor, tensor.detach().clone()) for tensor in now.bulk[CHANGED].values()]
        try:
            rewind()  # Another process may have put the same values in other words.
            then = self._finder.capture_part(part)
            is_same = then.changes == now.changes and _checksums_of(_tensors_of(then)) == present_sums
            yield None if is_same else rewind
        finally:
            for tensor, values in kept:
                tensor.detach().copy_(values)
