"""Encodes how the script's objects differ from the baseline."""

import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import count
from types import BuiltinMethodType, CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from closeranks._compat import cpython, dtensors, internals
from closeranks.state import codec
from closeranks.state.data.generators import GENERATORS
from closeranks.state.discovery import (
    edits,
    facets,
    iterators,
    maps,
    plumbing,
    recipes,
    services,
    stores,
    values,
)
from closeranks.state.discovery.baseline import PLAIN_TUPLE, Baseline, Change, extended, is_portable
from closeranks.state.discovery.facets import Facet, Shape
from closeranks.state.discovery.gradients import LostGradient
from closeranks.state.discovery.liveness import may_read, nested_code
from closeranks.state.discovery.memory import Memory, Watched, bytes_of_array, is_plain, values_of
from closeranks.state.discovery.placement import CHANGED, MADE, PackedLists, Placement, can_be_stored
from closeranks.state.discovery.roots import Root
from closeranks.state.discovery.schema import LEFT, SERVICE, Changes, Made, Node, Patch
from closeranks.state.discovery.scope import Reach, is_plumbing_hook, is_transient, transient_attributes
from closeranks.state.discovery.values import ATOMS

_DEAD_BYTES = 1 << 18
"""A variable that will be assigned before it is read is kept only if it costs less than this."""
_OBJECT_BYTES = 256
_DEPTH = 40
_ADVICE = (
    "Make it before the loop, or anew in each step. If no result depends on it, mark it with cr.transient."
)

Where = tuple[Any, ...]
"""An object of the baseline alone, or a place with a facet and a key. It is spelled out only when needed."""


class _SkippedError(Exception):
    pass


@dataclass
class Surroundings:
    """What a capture and a restore both work with."""

    baseline: Baseline
    memory: Memory
    frames: list[FrameType]
    is_trusted: Callable[[Any], bool]
    """Whether `data=` or a state dict answers for the iterators in an object of the baseline."""
    later: Baseline
    """What stood ready when a later loop began. A newcomer has made the same."""
    moved_iterators: dict[int, str] = field(default_factory=dict)
    """The names of those among them that have moved since, by id."""


class Capture:
    """One boundary's. `Finder` gives it each change, and then calls `finish`."""

    def __init__(
        self,
        around: Surroundings,
        placement: Placement,
        lists: PackedLists,
        *,
        with_gradients: bool = True,
        is_to_compare: bool = False,
        is_left: Callable[[Any], bool] | None = None,
    ) -> None:
        """One that `is_to_compare` takes new arrays by value, since a restored one has another base."""
        self._is_to_compare = is_to_compare
        self._is_left = is_left
        self.problems: list[str] = []
        self.lost_workers: dict[str, Any] = {}
        """By name, the queues and pools that are at work, and that a newcomer would lack."""
        self._with_gradients = with_gradients
        self._around = around
        self._baseline = around.baseline
        self._placement = placement
        self._lists = lists
        self._changes = Changes(next_hook_id=internals.next_hook_id())
        self._nodes: dict[int, int] = {}
        self._made: dict[int, tuple[int, Any, Where]] = {}
        self._filling: Any = None
        self._unfilled: deque[tuple[Any, Made, Where]] = deque()
        self._facets_of_tensors: dict[type, list[Facet]] = {}
        self._depth = 0
        self._dead: list[tuple[list[Any], Any, Where, float]] = []
        self._budget: float | None = None

    def finish(self) -> Changes:
        self._drain()
        for slot, value, where, budget in self._dead:
            slot[1] = self._if_cheap(value, where, budget)
        self._changes.places, self._changes.small = self._placement.finish(self._node)
        return self._changes

    def name(self, where: Where) -> str:
        steps = []
        while len(where) > 1:
            where, *step = where
            steps.append(step)
        name = self._baseline.name_of(where[0])
        for facet, key in reversed(steps):
            name = extended(name, facet, key)
        return name

    def add(self, change: Change, *, is_last: bool) -> None:
        holder, facet, before, now = change
        where = (holder,)
        if facet.shape is Shape.MAPPING and not before and all(map(is_plumbing_hook, list(now.values()))):
            return  # FSDP2 adds two to every layer.
        is_lost = facet.write is None or (facet is facets.OFFSET and now == -1)
        if facet is facets.OFFSET and self._around.is_trusted(holder):
            return
        if is_lost:
            if not self._around.is_trusted(holder):
                self.problems.append(f"`{self.name(where)}` is {facet.refusal or iterators.ADVICE}")
            return
        if facet is facets.AUTOGRAD and self._has_only_gained_a_gradient(change):
            found = [[], [], [["grad", self.value(now["grad"], (where, facet, "grad"))]]]
        elif facet.shape is Shape.VALUE:
            found = self._stored(facet, now, where)
        elif facet.shape is Shape.SEQUENCE:
            found = self._sequence_edits(change, where)
        elif facet.shape is Shape.SET:
            parts = set(before).difference(now), set(now).difference(before)
            found = [self._items(list(part), where, facet) for part in parts]
        else:
            found = self._mapping_edits(change, where, is_last=is_last)
        if found is not None or facet.shape is Shape.VALUE:
            self._changes.patches.append(Patch(self._node(holder), facet.tag, self.name(where), found))

    def _has_only_gained_a_gradient(self, change: Change) -> bool:
        """As every weight has. Such a change takes a short way."""
        before, now = change.before, change.now
        is_usual = tuple(before) == ("requires_grad",) and tuple(now) == ("requires_grad", "grad")
        return is_usual and not self._loses(now["grad"]) and not transient_attributes(change.holder)

    def _stored(self, facet: Facet, value: Any, where: Where) -> Any:
        try:
            stored = facet.store(value)
        except codec.UnsavableError as error:
            return self._refuse(where, f"a table that holds {error.what}, which cannot be saved. {_ADVICE}")
        self._spend(len(stored) if isinstance(stored, bytes) else 0)
        return stored

    def add_memory(self, watched: Watched) -> None:
        owner = watched.owner
        where = (owner,)
        if is_transient(owner):
            return
        if not watched.can_be_set:
            self._refuse(where, "a sparse tensor that the loop changes in place. Assign a new one instead.")
        elif watched.has_moved:
            place = self._placement.add(owner, MADE, partial(self.name, where))
            self._changes.patches.append(Patch(self._node(owner), "data", self.name(where), place))
        else:
            stored = watched.contents if isinstance(owner, Tensor) else values_of(watched.contents)
            place = self._placement.add(stored, CHANGED, partial(self.name, where))
            self._changes.patches.append(Patch(self._node(owner), "values", self.name(where), place))

    def _mapping_edits(self, change: Change, where: Where, *, is_last: bool) -> Any:
        holder, facet, before, now = change
        hidden = transient_attributes(holder) if facet.shape is Shape.NAMES else ()
        found = edits.of_mapping(before, now, ordered=facet.shape is Shape.MAPPING)
        places = dict(zip(before, count())) if found.removed or found.replaced else {}

        def old(key: Any) -> Any:
            return key if is_portable(key, holder) else ["at", places[key]]

        def slot(name: Any, key: Any, value: Any) -> list[Any]:
            if facet is facets.AUTOGRAD and key == "grad" and self._loses(value):
                return [name, ["lost gradient", self._node(holder)]]
            if type(value) is int and _guards_a_generator(key, value, now):
                return [name, ["pid"]]
            if (
                facet is facets.CACHE
                and self._baseline.facets.is_service(value)
                and not recipes.is_log(value)
            ):
                return [name, LEFT]
            budget = self._budget_of(holder, key, is_last=is_last) if type(value) not in ATOMS else None
            if facet is facets.CACHE and type(value) not in ATOMS:
                budget = float("inf")  # An entry that cannot be stored is computed again.
            if budget is None:
                return [name, self.value(value, (where, facet, key))]
            self._dead.append((pair := [name, LEFT], value, (where, facet, key), budget))
            return pair

        result = [
            [old(key) for key in found.removed if key not in hidden],
            [slot(old(key), key, value) for key, value in found.replaced if key not in hidden],
            [
                slot(self._key(key, where, facet), key, value)
                for key, value in found.appended
                if key not in hidden and not is_plumbing_hook(value)
            ],
        ]
        return result if any(result) else None

    def _loses(self, gradient: Tensor) -> bool:
        return isinstance(gradient, LostGradient) or not (
            self._with_gradients or dtensors.is_dtensor(gradient)
        )

    @staticmethod
    def _budget_of(holder: Any, name: str, *, is_last: bool) -> float | None:
        """None unless it is a variable that the next step will assign before it reads it."""
        if not isinstance(holder, Root) or (frame := holder.frame) is None:
            return None
        if may_read(frame.f_code, frame.f_lasti, name, loop_ends=False):
            return None
        is_wanted = is_last and may_read(frame.f_code, frame.f_lasti, name, loop_ends=True)
        return float("inf") if is_wanted else _DEAD_BYTES

    def _if_cheap(self, value: Any, where: Where, budget: float) -> Any:
        made = len(self._changes.made)
        placed = self._placement.count
        self._budget = budget
        try:
            encoded = self.value(value, where)
            self._drain()
        except _SkippedError:
            encoded = LEFT
            self._unfilled.clear()
            self._depth = 0
            del self._changes.made[made:]
            while len(self._made) > made:
                self._made.popitem()
            self._placement.keep_first(placed)
        self._budget = None
        return encoded

    def _spend(self, size: int) -> None:
        if self._budget is not None:
            self._budget -= size
            if self._budget < 0:
                raise _SkippedError

    def _refuse(self, where: Where, what: str) -> Any:
        if self._budget is not None and not (what == iterators.ADVICE and _is_cached(where)):
            raise _SkippedError
        self.problems.append(f"`{self.name(where)}` is {what}")
        return LEFT

    def _sequence_edits(self, change: Change, where: Where) -> Any:
        holder, facet, before, now = change
        now = now if type(now) is list else list(now)
        found = edits.of_sequence(before, now)
        if not (found.replaced or found.moved) and len(now) == len(before):
            return None
        return [
            found.kept,
            [[index, self.value(value, (where, facet, index))] for index, value in found.replaced],
            np.array([found.moved, found.sources], "<i8").tobytes(),
            self._items(now, where, facet, found.kept, holder),
        ]

    def _items(
        self, items: list[Any], where: Where, facet: Facet, start: int = 0, owner: Any = None
    ) -> list[Any]:
        """In runs: a list of values, plain values packed as bytes, or the place of such bytes."""
        self._spend(8 * (len(items) - start))
        runs: list[Any] = []
        if type(owner) is list:
            chunks, start = self._lists.chunks(owner, start)
            runs += [self._placement.add(chunk, MADE, partial(self.name, where)) for chunk in chunks]
        rest = items[start:]
        if len(rest) > 8 and (packed := PackedLists.pack(rest)) is not None:
            return [*runs, packed]
        return [*runs, [self.value(item, (where, facet, index)) for index, item in enumerate(rest, start)]]

    def _key(self, key: Any, where: Where, facet: Facet) -> Any:
        """A script may key a dict by `id(parameter)`, which differs in a newcomer."""
        if type(key) is int and (owner := self._baseline.by_id(key)) is not None:
            return ["id", self._node(owner)]
        return self.value(key, (where, facet, key))

    def _node(self, value: Any) -> int:
        nodes = self._changes.nodes
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        waiting: list[Any] = []

        def number(each: Any) -> int:
            if id(each) not in self._nodes:
                self._nodes[id(each)] = len(nodes)
                nodes.append(Node(self._baseline.kind_of(each), []))
                waiting.append(each)
            return self._nodes[id(each)]

        first = number(value)
        while waiting:
            each = waiting.pop()
            routes = [(number(r.holder), r.facet.tag, r.portable_key) for r in self._baseline.routes_to(each)]
            nodes[self._nodes[id(each)]].routes = routes or [(-1, "", self._baseline.root_name(each))]
        return first

    def value(self, value: Any, where: Where) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return values.encode_atom(value)
        if id(value) in self._made:
            return ["made", self._made[id(value)][0]]
        if values.is_value(kind):
            return values.encode(value)
        is_plain_tuple = kind is tuple and len(value) <= PLAIN_TUPLE and ATOMS.issuperset(map(type, value))
        if value in self._baseline and not is_plain_tuple:
            return ["node", self._node(value)]
        if is_transient(value) or id(value) in self._baseline.muted or is_plumbing_hook(value):
            return LEFT
        self._spend(_OBJECT_BYTES)
        if self._is_left is not None and self._is_left(value):
            return LEFT
        if isinstance(value, Tensor):
            return self._tensor(value, where)
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value, where)
        if kind in (dict, list):
            return self._object(value, ["object", kind.__name__, []], where)
        return self._whole(value, where) or self._instance(value, where)

    def _fields(self, value: Any, where: Where, *names: str) -> list[Any]:
        return [self.value(getattr(value, name), (where, facets.ATTRIBUTES, name)) for name in names]

    def _whole(self, value: Any, where: Where) -> Any:
        """For what is made in one go. None for all else."""
        kind = type(value)
        if recipes.is_step(value) or kind is recipes.LastStep:
            return ["step", recipes.fields_of_step(value)]
        if isinstance(value, Enum):
            return ["enum", self.value(kind, where), self.value(value.value, where)]
        if isinstance(value, tuple | frozenset):
            items = self._items(list(value), where, facets.OBJECTS)
            return ["tuple", None if kind is tuple else self.value(kind, where), items]
        if isinstance(value, ModuleType):
            return ["module", value.__name__]
        if kind is FunctionType:
            return self._function(value, where)
        if kind is MethodType:
            recipe = ["method", *self._fields(value, where, "__func__", "__self__")]
            if id(value) in self._made:  # Its object holds it.
                return ["made", self._made[id(value)][0]]
            return self._object(value, recipe, where)
        if kind is weakref.ref:
            return ["weakref", self.value(value(), where)]
        if kind is np.random.Generator:
            return self._object(
                value, ["numpy generator", *self._fields(value, where, "bit_generator")], where
            )
        if kind is partial:
            return self._object(
                value, ["partial", *self._fields(value, where, "func", "args", "keywords")], where
            )
        if kind is CellType:
            return self._object(value, ["cell"], where)
        if recipes.is_plain_error(value) and (kind.__module__ == "builtins" or kind in self._baseline):
            arguments = [each if type(each) in ATOMS else repr(each) for each in value.args]
            return ["error", self.value(kind, where), list(map(values.encode_atom, arguments))]
        if services.is_future(value):
            return self._future(value, where)
        if recipes.is_image(value):
            self._spend(value.width * value.height)
            return ["image", value.mode, value.size, value.tobytes(), value.getpalette()]
        if kind is np.lib.npyio.NpzFile and (remade := self._remade(value, where)):
            return remade
        if recipes.is_log(value):
            return ["logger", value.name]
        if recipes.is_open_file(value) and (offset := iterators.offset_in(value)) != -1:
            if self._around.is_trusted(holder_of(where)):
                return LEFT
            return self._object(value, ["file", value.name, getattr(value, "encoding", None), offset], where)
        if callable(value) and (name := values.name_of(value)) and name[0] != "__main__":
            return ["named", *name]
        if kind is BuiltinMethodType and not isinstance(value.__self__, ModuleType | None):
            return ["bound", *self._fields(value, where, "__self__"), value.__name__]
        return None

    def _future(self, future: Any, where: Where) -> Any:
        slot = [services.token_of(future), LEFT]
        for result in services.result_of(future):
            self._dead.append((slot, result, where, float("inf")))
        return ["future", self.name(where), slot, type(future) is not Future]

    def _function(self, function: FunctionType, where: Where) -> Any:
        code = function.__code__
        module = str(function.__globals__.get("__name__"))
        reach = self._baseline.scope.of_globals(function.__globals__)
        is_running = any(frame.f_globals is function.__globals__ for frame in self._around.frames)
        if not is_running and (name := values.name_of(function)):
            return ["named", *name]
        if reach is Reach.SERVICE and not module.startswith("torch."):
            return LEFT
        fingerprint = values.fingerprint(code)
        outer = recipes.outer_code(module, code.co_qualname, self._around.frames)
        if reach is Reach.SERVICE or values.find_code(outer, code.co_qualname, fingerprint) is None:
            if function in self._around.later:
                return LEFT
            return self._refuse(where, f"a function that the loop made, and a newcomer could not. {_ADVICE}")
        cells = [
            self._shared_cell(code, name, cell) or self.value(cell, (where, facets.CLOSURE, name))
            for name, cell in facets.CLOSURE.read(function).items()
        ]
        if id(function) in self._made:  # It is in its own closure.
            return ["made", self._made[id(function)][0]]
        return self._object(function, ["function", module, code.co_qualname, fingerprint, cells], where)

    def _shared_cell(self, code: Any, name: str, cell: CellType) -> Any:
        """A variable of a running function, which the closure shares with it."""
        for frame in reversed(self._around.frames):
            own = frame.f_code
            if name in (*own.co_cellvars, *own.co_freevars) and code in nested_code(own):
                variables = cpython.read_locals(frame)
                if cell not in self._baseline and variables.get(name) is facets.contents_of(cell):
                    return ["variable", own.co_qualname, name]
        return None

    def _instance(self, value: Any, where: Where) -> Any:
        kind = type(value)
        is_later = value in self._around.later
        if kind is count and (number := cpython.count_of(value)) is not None:
            return self._object(value, ["count", number], where)
        is_cursor = plumbing.name_of(value) == "sqlite3.Cursor"
        is_iterator = (
            value.description is not None and not is_later if is_cursor else iterators.is_opaque(kind)
        )
        if is_iterator or recipes.is_open_file(value):
            if iterators.is_driving(value) or self._around.is_trusted(holder_of(where)):
                return LEFT
            if is_later and id(value) not in self._around.moved_iterators:
                return LEFT
            return ["spent"] if iterators.is_spent(value) else self._refuse(where, iterators.ADVICE)
        if self._baseline.facets.is_service(value):
            return self._service(value, where)
        is_wrapper = issubclass(kind, DistributedDataParallel) or internals.is_fsdp(kind)
        shell = None if isinstance(value, type) else recipes.shell_of(value)
        is_known = kind in self._baseline or (values.name_of(kind) and kind.__module__ != "__main__")
        if shell is not None and is_later:
            made_of = self.value(kind, where) if is_known and not is_wrapper else None
            return self._object(value, ["later", kind.__name__, made_of, shell], where)
        if shell is not None and is_known and not is_wrapper:
            return self._object(value, ["object", self.value(kind, where), shell], where)
        if is_later or self._is_librarys_cache(where):
            return LEFT
        what = f"the class {value.__name__}" if isinstance(value, type) else f"a {kind.__name__}"
        return self._refuse(where, f"{what} that the loop made, and a newcomer could not. {_ADVICE}")

    def _service(self, value: Any, where: Where) -> Any:
        if isinstance(value, dist.ProcessGroup | dist.DeviceMesh):
            return LEFT
        later = self._around.later
        if stores.is_in_memory(value):
            if value in later and facets.DATABASE[0] in self._baseline.facets.of(value):
                return self._object(value, ["later", type(value).__name__, None, []], where)
            return self._refuse(where, f"a `:memory:` database that the loop made. {_ADVICE}")
        for facet in self._baseline.facets.of(value):
            if facet.refusal and facet not in facets.DATABASE:  # `stores.Files` answers for that.
                before = later.contents(value, facet.tag) if value in later else None
                has_moved = facet.read(value) != before[1] if before else facet.read(value)
                if has_moved and not self._around.is_trusted(holder_of(where)):
                    return self._refuse(where, facet.refusal)
        if remade := self._remade(value, where):
            return remade
        is_needed = isinstance(value, values.LostWorker) or plumbing.takes_work(value)
        is_new = plumbing.takes_work(value) and value not in self._around.later
        if is_new and plumbing.is_served(value) and not self._is_made_again(where):
            self.lost_workers[self.name(where)] = value
        return [*SERVICE, self.name(where)] if is_needed else SERVICE

    def _remade(self, value: Any, where: Where) -> Any:
        """None unless `plumbing` can make it again."""
        if (arguments := plumbing.arguments_of(value)) is None:
            return None
        encoded = [self.value(each, where) for each in arguments]
        return self._object(value, ["plumbing", plumbing.name_of(value), encoded], where)

    def _is_made_again(self, where: Where) -> bool:
        """Whether a newcomer has in its place what the set-up had, such as None. See `Restore._put`."""
        if (
            self._budget is not None
            or self._is_librarys_cache(where)
            or self._around.is_trusted(holder_of(where))
        ):
            return True
        outer, facet, key = where
        if len(outer) > 1:
            return _is_none_in(self._filling, key)
        before = self._baseline.contents(outer[0], facet.tag)
        is_keyed = facet.shape in (Shape.NAMES, Shape.MAPPING)
        return (is_keyed and before is not None and key in before[1]) or _is_none_in(outer[0], key)

    def has_made(self, value: Any) -> Where | None:
        """Where it was met, if it is stored as an object that the loop made."""
        return self._made[id(value)][2] if id(value) in self._made else None

    def _is_librarys_cache(self, where: Where) -> bool:
        """Whether an installed library holds it. They make native handles on first use."""
        holder = holder_of(where)
        owners = [holder, *(route.holder for route in reversed(self._baseline.path_to(holder)))]
        owner = next(
            (each for each in owners if type(each).__module__ not in ("builtins", "collections")), None
        )
        module = (
            owner.name.partition("module ")[2]
            if isinstance(owner, Root)
            else (owners[-1] if owner is None else owner).__module__
        )
        is_torchs = isinstance(owner, torch.nn.Module) or module.partition(".")[0] in (
            "",
            "torch",
            *sys.stdlib_module_names,
        )
        return not is_torchs and self._baseline.scope.of_module(module) in (Reach.INSTALLED, Reach.FRAMEWORK)

    def _tensor(self, tensor: Tensor, where: Where) -> Any:
        stored = tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor  # type: ignore[attr-defined]
        if not can_be_stored(stored):
            what = f"a {type(tensor).__name__} with no plain memory, which the loop made. {_ADVICE}"
            return LEFT if tensor in self._around.later else self._refuse(where, what)
        if maps.is_changed_under(stored) and self._around.memory.base_of(stored) is None:
            return self._refuse(where, maps.VIEW_ADVICE)
        if self._budget is not None and not (
            is_plain(stored) and self._around.memory.base_of(stored) is not None
        ):
            self._spend(dtensors.local_of(stored).numel() * stored.itemsize)
        place = self._placement.add(stored, MADE, partial(self.name, where))
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        is_usual = type(stored) in (Tensor, torch.nn.Parameter) or not is_plain(stored)
        kind = None if is_usual else self.value(type(stored), where)
        graph = None if internals.is_leaf(tensor) else self.name(where)
        return self._object(tensor, ["tensor", place, is_parameter, graph, kind], where)

    def _array(self, array: Any, where: Where) -> Any:
        if array.dtype.hasobject:
            return self._object(array, ["objects", array.shape], where)
        dtype = np.lib.format.dtype_to_descr(array.dtype)
        if maps.is_output(array):
            if maps.place_of_map(array):
                return self._refuse(where, maps.ADVICE)
            order = "C" if array.flags.c_contiguous else "F"
            recipe = ["map", os.fsencode(array.filename), dtype, array.offset, array.shape, order]
            return self._object(array, recipe, where)
        if type(array) is np.ndarray and maps.is_changed_under(array):
            return self._refuse(where, maps.VIEW_ADVICE)
        if (whole := maps.output_under(array)) is not None and array.size:
            offset = array.ctypes.data - whole.ctypes.data
            recipe = ["array view", self.value(whole, where), dtype, array.shape, offset, array.strides]
            return self._object(array, recipe, where)
        base = array.base
        is_view = (
            type(base) is np.ndarray and base.flags.c_contiguous and not base.dtype.hasobject and array.size
        )
        if is_view and (
            base in self._baseline or (base.nbytes <= 4 * array.nbytes and not self._is_to_compare)
        ):
            offset = array.ctypes.data - base.ctypes.data
            recipe = ["array view", self.value(base, where), dtype, array.shape, offset, array.strides]
            return self._object(array, recipe, where)
        self._spend(array.nbytes)
        is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        stored = array.T if is_fortran else array
        place = self._placement.add(bytes_of_array(stored), MADE, partial(self.name, where))
        return self._object(array, ["array", place, dtype, stored.shape, is_fortran], where)

    def _object(self, value: Any, recipe: list[Any], where: Where) -> Any:
        made = Made(recipe, {})
        self._made[id(value)] = len(self._changes.made), value, where
        self._changes.made.append(made)
        if self._depth < _DEPTH:
            self._fill(value, made, where)
        else:
            self._unfilled.append((value, made, where))
        return ["made", self._made[id(value)][0]]

    def _drain(self) -> None:
        while self._unfilled:
            self._fill(*self._unfilled.popleft())

    def _fill(self, value: Any, made: Made, where: Where) -> None:
        self._depth += 1
        for facet in self._facets_of_made(value):
            now = facet.read(value)
            if facet.shape is Shape.VALUE:
                made.contents[facet.tag] = self._stored(facet, now, where)
            elif facet.shape in (Shape.SEQUENCE, Shape.SET):
                items = now if type(now) is list else list(now)
                made.contents[facet.tag] = self._items(items, where, facet, 0, value)
            elif now:
                made.contents[facet.tag] = list(self._pairs(value, facet, now, where))
        self._depth -= 1

    def _facets_of_made(self, value: Any) -> list[Facet]:
        kind = type(value)
        found = self._facets_of_tensors.get(kind)
        if found is None:
            found = self._baseline.facets.of_made(value)
            if issubclass(kind, Tensor):
                self._facets_of_tensors[kind] = found
        return found

    def _pairs(self, holder: Any, facet: Facet, now: Any, where: Where) -> Iterator[list[Any]]:
        hidden = transient_attributes(holder) if facet.shape is Shape.NAMES else ()
        self._spend(16 * len(now))
        for key, value in list(now.items()):
            if not is_plumbing_hook(value):
                self._filling = holder
                encoded = LEFT if key in hidden else self.value(value, (where, facet, key))
                yield [self._key(key, where, facet), encoded]


def holder_of(where: Where) -> Any:
    while len(where) > 1:
        where = where[0]
    return where[0]


def _is_none_in(holder: Any, name: Any) -> bool:
    return type(name) is str and getattr(type(holder), name, "") is None


def _is_cached(where: Where) -> bool:
    """A second call would not give such an iterator its place."""
    while len(where) > 1 and where[1] is not facets.CACHE:
        where = where[0]
    return len(where) > 1


def _guards_a_generator(key: Any, value: int, attributes: Any) -> bool:
    """An object may seed its generator anew in each process, as Hugging Face's collators do. A replacement
    goes on for the same rank, so it must pass for the same process."""
    is_pid = isinstance(key, str) and "pid" in key.lower() and value == os.getpid()
    return is_pid and any(isinstance(each, GENERATORS) for each in dict(attributes).values())
