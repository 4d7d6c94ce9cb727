"""Some of the found state, which can go back further than the rest."""

from collections.abc import Container, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from closeranks.state.discovery import facets
from closeranks.state.discovery.baseline import Baseline, Change
from closeranks.state.discovery.roots import Globals, Root

_TRAINERS = (
    "lightning.",
    "pytorch_lightning.",
    "transformers.trainer",
    "accelerate.accelerator",
    "torchtitan.train",
)


def is_model(value: Any) -> bool:
    return issubclass(type(value), nn.Module) and next(value.parameters(), None) is not None


def is_trained(value: Any) -> bool:
    """No part has these, or what lies in them. A snapshot may have been read straight into their tensors."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        return is_model(value)
    if issubclass(kind, nn.Parameter | Optimizer):
        return True
    return any(base.__module__.startswith(_TRAINERS) for base in kind.__mro__)


class Part(NamedTuple):
    objects: Container[int]
    """The ids of those that belong to it, with all that the baseline first reached through them."""
    variables: Mapping[int, Container[str]]
    """By the id of a module's globals, a trainer or a model, the names among theirs that belong to it."""

    def names_in(self, holder: Any) -> Container[str] | None:
        return self.variables.get(id(holder.variables if isinstance(holder, Globals) else holder))

    def holds(self, holder: Any, baseline: Baseline) -> bool:
        """A generator has a history of its own, and so is left out."""
        if self.names_in(holder) is not None:
            return True
        if isinstance(holder, Root):
            return holder.name == "data"
        owners = [holder, *(route.holder for route in baseline.path_to(holder))]
        if isinstance(holder, facets.GENERATORS) or not any(id(each) in self.objects for each in owners):
            return False
        inner = takewhile(lambda each: id(each) not in self.objects, [holder, *owners[:0:-1]])
        return not any(map(is_trained, inner))

    def narrowed(self, change: Change) -> Change:
        has_names = change.facet.shape in (facets.Shape.NAMES, facets.Shape.MAPPING)
        if (names := self.names_in(change.holder)) is None or not has_names:
            return change
        before, now = ({key: each[key] for key in each if key in names} for each in change[2:])
        return change._replace(before=before, now=now)
