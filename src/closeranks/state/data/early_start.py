"""A pass whose workers a trainer starts before the loop, and so before the baseline is taken.

A hook may change the data in between. The workers never see that, so it must be undone for new ones. Every
process runs the same set-up, so each keeps for itself what stood there.
"""

from contextlib import ExitStack
from copy import copy
from typing import Any

from closeranks.state.data.attributes import Attributes
from closeranks.state.data.position import ReplayError
from closeranks.state.discovery import facets
from closeranks.state.discovery.baseline import Baseline, Change
from closeranks.state.discovery.memory import Memory, Watched, assign, spare_host_memory, values_of
from closeranks.state.discovery.roots import Root
from closeranks.state.discovery.scope import Scope


class EarlyStart:
    """The cursor makes one just before the workers start. `settle` follows as the loop begins."""

    def __init__(self, data: Any, attributes: Attributes) -> None:
        self._part = attributes.part
        baseline = Baseline(Scope())
        baseline.walk([Root("data", "", {"data": data})])
        baseline.finish()
        owners = [*baseline.with_facet(facets.AUTOGRAD), *baseline.with_facet(facets.OBJECTS)]
        memory = Memory(
            [each for each in owners if self._part.holds(each, baseline)], (), spare_host_memory()
        )
        memory.read()
        self._watching: tuple[Baseline, Memory] | None = baseline, memory
        self._changes: list[Change] = []
        self._tensors: dict[str, Watched] = {}

    def settle(self) -> None:
        """Keep only what has changed."""
        if self._watching is None:
            return
        baseline, memory = self._watching
        self._watching = None
        for change in baseline.changes():
            if change.facet.write is not None and self._part.holds(change.holder, baseline):
                change = self._part.narrowed(change)
                self._changes.append(change._replace(now=copy(change.now)))
        self._tensors = {baseline.name_of(each.owner): each for each in memory.changed(())}

    @property
    def has_changes(self) -> bool:
        return bool(self._changes or self._tensors)

    def checksums(self) -> dict[str, int | None]:
        """Of the tensors and arrays that were then changed in place."""
        return {name: each.checksum for name, each in self._tensors.items()}

    def rewind(self, first_run: dict[str, int | None], undo: ExitStack) -> None:
        """From the baseline. `first_run` are the `checksums` of the process that began the pass."""
        for name in sorted(first_run.keys() | self._tensors.keys()):
            each = self._tensors.get(name)
            if each is None or each.copy is None or first_run.get(name, each.checksum) != each.checksum:
                raise ReplayError(
                    f"data= cannot be replayed: a hook changed `{name}` after the first epoch's workers had "
                    "started, and this process lacks what they saw. Change it in `setup`."
                )
            if each.has_moved:
                undo.callback(setattr, each.owner, "data", each.owner.data)
                each.move_back()
            undo.callback(assign, each.contents, values_of(each.contents).clone())
            assign(each.contents, each.copy)
        for holder, facet, before, after in self._changes:
            assert facet.write is not None
            present = copy(facet.read(holder))
            wanted = before
            if self._part.names_in(holder) is not None and isinstance(before, dict):
                wanted = {key: value for key, value in present.items() if key not in after} | before
            undo.callback(facet.write, holder, present)
            facet.write(holder, wanted)
