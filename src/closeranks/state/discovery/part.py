"""Some of the found state, which can go back further than the rest."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from closeranks.state.discovery import facets
from closeranks.state.discovery.baseline import Baseline, Change
from closeranks.state.discovery.roots import Globals, Root


class Part(NamedTuple):
    objects: Container[int]
    """The ids of those that belong to it, with all that the baseline first reached through them."""
    variables: Mapping[int, Container[str]]
    """By the id of a module's globals, the names among them that belong to it."""

    def names_in(self, holder: Any) -> Container[str] | None:
        return self.variables.get(id(holder.variables)) if isinstance(holder, Globals) else None

    def holds(self, holder: Any, baseline: Baseline) -> bool:
        """A generator has a history of its own, and so is left out."""
        if isinstance(holder, Root):
            return holder.name == "data" or self.names_in(holder) is not None
        owners = [holder, *(route.holder for route in baseline.path_to(holder))]
        return not isinstance(holder, facets.GENERATORS) and any(id(each) in self.objects for each in owners)

    def narrowed(self, change: Change) -> Change:
        if (names := self.names_in(change.holder)) is None:
            return change
        before, now = ({key: each[key] for key in each if key in names} for each in change[2:])
        return change._replace(before=before, now=now)
