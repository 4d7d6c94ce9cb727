"""A grid of ranks, and the groups along its axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property

import torch.distributed as dist

from closeranks._compat.default_group import default_group
from closeranks.groups import fields as table
from closeranks.groups.collection import Groups
from closeranks.groups.communicators import Communicators, GroupOptions, agree
from closeranks.groups.factoring import Factoring, brief, checked_ranks, checked_sizes
from closeranks.groups.layout import Layout


class Grid:
    """Ranks laid out along named axes, the first axis fastest.

    ``Grid(tp=2, dp=-1)`` covers the whole job, and one size may be -1 for what remains. With ``ranks=`` it
    covers those ranks, in that order. Rank arithmetic needs no running job, unless a size must be inferred
    from the job's. `group` and `groups` are collective over the whole job: ranks outside the grid call them
    too, in the same order.
    """

    def __init__(self, /, *, ranks: Iterable[int] | None = None, **sizes: int) -> None:
        self._given_sizes = checked_sizes(sizes)
        self._given_ranks = None if ranks is None else checked_ranks(ranks)
        self._given_experts: dict[str, int] | None = None
        self._communicators = Communicators()
        self._by_axes: dict[frozenset[str], tuple[dist.ProcessGroup | None, GroupOptions | None]] = {}
        self._options: dict[str, GroupOptions] = {}
        self._check_if_known()

    def with_experts(self, /, **sizes: int) -> Grid:
        """This grid with a second factoring of the same ranks, such as ``ep=4, expt_dp=-1, pp=2``.

        An axis that both factorings name must have the same rank lists in both.
        """
        grid = Grid(ranks=self._given_ranks, **self._given_sizes)
        grid._given_experts = checked_sizes(sizes)
        grid._communicators = self._communicators
        grid._options = self._options
        vars(grid).pop("_layout", None)
        grid._check_if_known()
        return grid

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._layout.dense.ranks

    @property
    def sizes(self) -> dict[str, int]:
        """The size of every axis, the experts' included."""
        return {axis: size for each in self._layout.factorings for axis, size in each.sizes.items()}

    def rank_lists(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only along ``axes``, sorted by first rank."""
        return self._layout.factoring_with(axes).rank_lists(axes)

    def coordinates(self, rank: int) -> dict[str, int]:
        """Where ``rank``, a rank of the job, lies along each axis."""
        if rank not in self.ranks:
            raise ValueError(f"rank {rank} is not in {self}, whose ranks are {brief(self.ranks)}")
        return {axis: at for each in self._layout.factorings for axis, at in each.coordinates(rank).items()}

    def group(self, *axes: str, options: GroupOptions | None = None) -> dist.ProcessGroup:
        """This rank's group along ``axes``. Collective the first time; later calls return the same group.

        A rank outside the grid gets torch's ``GroupMember.NON_GROUP_MEMBER``, as from ``new_group``.
        """
        key = frozenset(axes)
        if key not in self._by_axes:
            self._agree(f"group({', '.join(sorted(axes))})", {"group": options} if options else {})
            rank_lists = self.rank_lists(*axes)
            name = "_".join(axis for axis in self.sizes if axis in key)
            self._by_axes[key] = self._make(name, rank_lists, options, None), options
        group, first_options = self._by_axes[key]
        if options is not None and options != first_options:
            raise ValueError(f"the group for {', '.join(axes)} was already made, with other options")
        return dist.GroupMember.NON_GROUP_MEMBER if group is None else group  # type: ignore[return-value]

    def groups(
        self,
        *fields: str,
        options: Mapping[str, GroupOptions] | None = None,
        timeout: timedelta | None = None,
        device_type: str | None = None,
    ) -> Groups:
        """This rank's collection, with the named fields set, or with all of them. Collective.

        Fields with the same ranks share a communicator, except those in ``options``. ``timeout`` is for
        every new group that has none of its own, and ``device_type`` is that of the collection's meshes.
        On a rank outside the grid, the collection's ``is_member`` is false and nothing is set.
        """
        options = dict(options or {})
        self._agree(f"groups({', '.join(sorted(map(str, fields)))})", options)
        table.check_fields([*fields, *options])
        self._layout.check_standard_axes()
        wanted = {*(fields or table.FIELDS), *options}
        made = {
            field: self._make(field, self._layout.rank_lists(field), options.get(field), timeout)
            for field in table.FIELDS
            if field in wanted
        }
        if default_group().rank() not in self.ranks:
            made = {}
        return Groups._of_grid(made, self, self._layout, device_type)

    def __repr__(self) -> str:
        def listed(sizes: Mapping[str, int]) -> str:
            return ", ".join(f"{axis}={size}" for axis, size in sizes.items())

        ranks = "" if self._given_ranks is None else f", ranks={brief(self._given_ranks)}"
        experts = "" if self._given_experts is None else f".with_experts({listed(self._given_experts)})"
        return f"Grid({listed(self._given_sizes)}{ranks}){experts}"

    @cached_property
    def _layout(self) -> Layout:
        ranks: Sequence[int]
        if self._given_ranks is not None:
            ranks = self._given_ranks
        elif -1 not in self._given_sizes.values():
            ranks = range(math.prod(self._given_sizes.values()))
        elif dist.is_initialized():
            ranks = range(default_group().size())
        else:
            raise ValueError(f"{self} has a size to infer: pass ranks=, or start the job first")
        try:
            experts = None if self._given_experts is None else Factoring(self._given_experts, ranks)
            return Layout(Factoring(self._given_sizes, ranks), experts)
        except ValueError as error:
            raise ValueError(f"{self}: {error}") from None

    def _check_if_known(self) -> None:
        # What depends on the job's size is checked after the ranks have compared their grids. A rank
        # that raised alone would leave the others waiting.
        if self._given_ranks is not None or -1 not in self._given_sizes.values():
            _ = self._layout

    def _agree(self, request: str, options: Mapping[str, GroupOptions]) -> None:
        for name, given in options.items():
            if not isinstance(given, GroupOptions):
                raise TypeError(f"the options for {name} must be a cr.GroupOptions, not {given!r}")
        backends = sorted((name, given.backend or "default") for name, given in options.items())
        agree(f"{self}.{request}" + (f" with options for {backends}" if options else ""), self._given_ranks)
        size = default_group().size()
        if self._given_ranks is None and len(self.ranks) != size:
            raise ValueError(
                f"{self} has {len(self.ranks)} ranks, but the job has {size}. "
                "Set one size to -1, or pass ranks= to cover a part of the job."
            )
        if max(self.ranks) >= size:
            raise ValueError(f"{self} holds rank {max(self.ranks)}, but the job's ranks are 0 to {size - 1}")

    def _make(
        self,
        name: str,
        rank_lists: list[list[int]],
        options: GroupOptions | None,
        timeout: timedelta | None,
    ) -> dist.ProcessGroup | None:
        if options is not None and self._options.setdefault(name, options) != options:
            raise ValueError(f"the group for {name} was already made, with other options")
        return self._communicators.make(name, rank_lists, self._options.get(name), timeout)
