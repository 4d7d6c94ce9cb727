"""The one or two factorings of a grid, read as the fields of a collection. No torch, no I/O."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from closeranks.groups import fields as table
from closeranks.groups.factoring import Factoring, brief


class Layout:
    def __init__(self, dense: Factoring, experts: Factoring | None) -> None:
        self.dense = dense
        self.experts = experts
        self.factorings = [dense] if experts is None else [dense, experts]
        if experts is not None:
            for axis in dense.sizes:
                if axis in experts.sizes:
                    _check_shared(axis, dense, experts)

    def factoring_with(self, axes: Sequence[str]) -> Factoring:
        """The factoring that has all of ``axes``."""
        known = list(dict.fromkeys(axis for each in self.factorings for axis in each.sizes))
        if not axes:
            raise ValueError(f"name at least one of the axes {', '.join(known)}")
        for axis in axes:
            if axis not in known:
                raise ValueError(f"unknown axis {axis!r}: the grid's axes are {', '.join(known)}")
            if axes.count(axis) > 1:
                raise ValueError(f"axis {axis!r} is named twice")
        for factoring in self.factorings:
            if factoring.sizes.keys() >= set(axes):
                return factoring
        raise ValueError(f"{', '.join(axes)} mix the dense and the expert factoring, which overlap")

    def check_standard_axes(self) -> None:
        """Refuse axes whose meaning a collection cannot know: its fields would be silently too small."""
        for factoring, allowed in zip(self.factorings, (table.DENSE_AXES, table.EXPERT_AXES), strict=False):
            for axis, size in factoring.sizes.items():
                if axis in allowed or size == 1:
                    continue
                if axis in table.EXPERT_AXES:
                    raise ValueError(
                        f"{axis} belongs to the second factoring of the ranks, as in "
                        "Grid(dp=8).with_experts(ep=4, expt_dp=2)"
                    )
                raise ValueError(
                    f"a collection has no meaning for the axis {axis!r} here; it knows {', '.join(allowed)}. "
                    f"Rename it, or fill a collection yourself: Groups(dp=grid.group({axis!r}), ...)"
                )
        if self.experts is not None:
            _check_shared("pp", self.dense, self.experts)
            _check_shared("dp_replicate", self.dense, self.experts)

    def rank_lists(self, field: str) -> list[list[int]]:
        """The groups of ``field``. Every rank is in exactly one."""
        if field == "pos_embd":
            return [[rank] for rank in self.dense.ranks]
        if field == "embd":
            pipelines = self.rank_lists("pp")
            ends = [list(dict.fromkeys([stages[0], stages[-1]])) for stages in pipelines]
            return ends + [[rank] for stages in pipelines for rank in stages[1:-1]]
        return sorted(self.arrange([field]).tolist())

    def arrange(self, fields: Sequence[str]) -> NDArray[np.int64]:
        """The ranks as an array: one dimension for all that ``fields`` leave out, then one for each."""
        experts = self.experts if any(map(table.is_expert_field, fields)) else None
        spans = [table.span(field, has_experts=self.experts is not None) for field in fields]
        return (experts or self.dense).arrange(spans)


def _check_shared(axis: str, dense: Factoring, experts: Factoring) -> None:
    for ours, theirs in zip(dense.rank_lists([axis]), experts.rank_lists([axis]), strict=False):
        if ours != theirs:
            raise ValueError(
                f"the dense and the expert factoring must have the same {axis} groups, but the first has "
                f"{brief(ours)} where the second has {brief(theirs)}"
            )
