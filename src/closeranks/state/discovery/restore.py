"""Gives each object of the baseline the contents that it had at a boundary, in place."""

import itertools
import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from importlib import import_module
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closeranks._compat import cpython, dtensors
from closeranks.files import handles
from closeranks.state import codec
from closeranks.state.discovery import (
    edits,
    facets,
    iterators,
    maps,
    plumbing,
    recipes,
    services,
    values,
)
from closeranks.state.discovery.baseline import Change, is_portable
from closeranks.state.discovery.capture import Surroundings
from closeranks.state.discovery.facets import Facet, Shape
from closeranks.state.discovery.gradients import LostGradient
from closeranks.state.discovery.liveness import may_read
from closeranks.state.discovery.memory import array_from, assign, span_of, values_of
from closeranks.state.discovery.part import Part
from closeranks.state.discovery.placement import PackedLists
from closeranks.state.discovery.roots import Root
from closeranks.state.discovery.schema import SERVICE, Changes, Made, Patch, UnrestorableError
from closeranks.state.discovery.scope import is_plumbing_hook, is_transient, transient_attributes

_ABSENT: Any = object()
_DEPTH = 40

Fetch = Callable[[str, str, Any], Tensor]
"""Gives a tensor of the bulk by its part and name. It is told what the tensor is for, if that exists."""


class MissingError(LookupError):
    """What was stored refers to something that this process's set-up has not made."""


class LeftOutError(MissingError):
    """A `Fetch` has no such tensor, and one that stands in its place is to stay."""


class _LostGraph(torch.autograd.Function):
    """A tensor comes back without the graph that made it. No backward pass may go on as if it had none."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, name: str) -> Tensor:
        context.variable = name
        return tensor.clone()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise UnrestorableError(
            f"`{context.variable}` carries an autograd graph from one step into the next, and that was lost "
            "with a fault. Call backward in the step that makes the graph: gradients do come back."
        )


class Restore:
    def __init__(
        self,
        around: Surroundings,
        changes: Changes,
        fetch: Fetch,
        device: torch.device,
        part: Part | None = None,
    ) -> None:
        """With a `part`, all other memory and all other globals stay as they are."""
        self._part = part
        self.skipped: list[str] = []
        """The names of what had no counterpart here."""
        self._around = around
        self._baseline = around.baseline
        self._changes = changes
        self._fetch = fetch
        self._device = device
        self._small = codec.from_bytes(changes.small, device) if changes.small else []
        self._nodes: dict[int, Any] = {}
        self._contents: dict[tuple[int, str], Any] = {}
        self._made: dict[int, Any] = {}
        self._places: dict[int, Tensor] = {}
        self._taken: set[int] = set()
        self._unfilled: deque[tuple[Any, Made, Any]] = deque()
        self._depth = 0
        self._is_trusted = False

    def run(self, wanted: Callable[[Any, str], bool]) -> None:
        """`wanted` says which facets of which objects to restore."""
        patches: dict[tuple[int, str], tuple[Any, Patch]] = {}
        for patch in self._changes.patches:
            try:
                holder = self._node(patch.node)
                patches[id(holder), patch.facet] = holder, patch
            except MissingError:
                if not (_is_only_a_gradient(patch) or patch.facet in facets.OF_PLUMBING):
                    self.skipped.append(patch.name or str(self._changes.nodes[patch.node].routes[0][2]))
        changed = {(id(change.holder), change.facet.tag): change for change in self._baseline.changes()}
        for name in self._around.moved_iterators.values():
            raise UnrestorableError(f"`{name}` is {iterators.ADVICE}")
        for key, (holder, patch) in patches.items():
            if key not in changed and (found := self._baseline.contents(holder, patch.facet)):
                changed[key] = Change(holder, *found, found[0].read(holder))
        self._restore_memory(patches, wanted)
        # Nothing is written until all is decoded, since a new value may need what stands in its place.
        writes = [
            (change, self._contents_for(change, patches[key][1] if key in patches else None))
            for key, change in changed.items()
            if wanted(change.holder, change.facet.tag) and self._can_write(change)
        ]
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        for change, contents in sorted(writes, key=lambda write: write[0].facet is facets.LAYOUT):
            assert change.facet.write is not None
            change.facet.write(change.holder, contents)

    def _can_write(self, change: Change) -> bool:
        if change.facet.write is None and not self._around.is_trusted(change.holder):
            raise UnrestorableError(f"`{self._baseline.name_of(change.holder)}` is {change.facet.refusal}")
        if change.facet is facets.OFFSET and self._around.is_trusted(change.holder):
            return False
        is_absent = change.facet is facets.ROOT and not change.holder.is_present
        return change.facet.write is not None and not is_absent

    def _restore_memory(
        self, patches: Mapping[tuple[int, str], tuple[Any, Patch]], wanted: Callable[[Any, str], bool]
    ) -> None:
        memory = self._around.memory
        watched = memory.watched.items()
        if self._part is not None:
            watched = {key: each for key, each in watched if wanted(each.owner, "values")}.items()
        moving = [each for key, each in watched if (key, "data") in patches]
        staying = [each for key, each in watched if (key, "data") not in patches]
        for each in staying:
            if each.has_moved:
                each.move_back()
        unchanged = []
        for each in staying:
            _, patch = patches.get((id(each.owner), "values"), (None, None))
            each.has_changed = patch is not None and each.checksum is not None
            if patch is not None and wanted(each.owner, "values"):
                self._assign(each.contents, patch)
            elif patch is None and each.checksum is not None and not is_transient(each.owner):
                unchanged.append(each)
        for each in memory.differing(unchanged):
            if each.copy is None:
                raise UnrestorableError(
                    f"`{self._baseline.name_of(each.owner)}` first changed after the last snapshot, and "
                    "the host had no room for a copy of it. Make it a buffer of a module in state=."
                )
            assign(each.contents, each.copy)
        for each in moving:
            each.owner.data = self._place(patches[id(each.owner), "data"][1].edits)

    def _assign(self, owner: Any, patch: Patch) -> None:
        source = self._place(patch.edits, owner if isinstance(owner, Tensor) else None)
        ours = values_of(owner)
        theirs = dtensors.local_of(source)
        if ours.shape != theirs.shape:
            raise UnrestorableError(
                f"`{patch.name}` was saved with shape {list(theirs.shape)}, and here it has "
                f"{list(ours.shape)}."
            )
        assign(owner, source)

    def _node(self, number: int) -> Any:
        chain = [number]  # From the top down, so that a long way is no deep recursion.
        while chain[-1] not in self._nodes and (parent := self._changes.nodes[chain[-1]].routes[0][0]) >= 0:
            chain.append(parent)
        for each in reversed(chain):
            if each not in self._nodes:
                self._nodes[each] = _ABSENT
                self._nodes[each] = next(self._candidates(each), _ABSENT)
        if self._nodes[number] is _ABSENT:
            raise MissingError
        return self._nodes[number]

    def _candidates(self, number: int) -> Iterator[Any]:
        node = self._changes.nodes[number]
        for parent, tag, key in node.routes:
            try:
                found = self._baseline.roots[key] if parent < 0 else self._child(self._node(parent), tag, key)
            except LookupError:
                continue
            if found in self._baseline and self._baseline.kind_of(found) == node.kind:
                yield found

    def _child(self, holder: Any, tag: str, key: Any) -> Any:
        if (id(holder), tag) not in self._contents:
            self._contents[id(holder), tag] = (self._baseline.contents(holder, tag) or (None, {}))[1]
        before = self._contents[id(holder), tag]
        if isinstance(key, list):
            return edits.key_at(before if key[0] == "key" else before.values(), key[1])
        return before[key]

    def _contents_for(self, change: Change, patch: Patch | None) -> Any:
        shape = change.facet.shape
        if shape is Shape.VALUE:
            return change.before if patch is None else patch.edits
        self._is_trusted = self._around.is_trusted(change.holder)
        if shape in (Shape.NAMES, Shape.MAPPING):
            return self._mapping_for(change, patch)
        if patch is None:
            return list(change.before)
        try:
            if shape is Shape.SET:
                removed, added = (self._items(part, []) for part in patch.edits)
                return set(change.before).difference(removed).union(added)
            return self._sequence_for(change, patch)
        except (MissingError, IndexError):
            self.skipped.append(patch.name)
            return list(change.before)

    def _sequence_for(self, change: Change, patch: Patch) -> list[Any]:
        kept, replaced, moves, tail = patch.edits
        now = list(change.now)
        wanted = list(change.before[:kept])
        for index, source in zip(*np.frombuffer(moves, "<i8").reshape(2, -1).tolist(), strict=True):
            wanted[index] = change.before[source]
        for index, encoded in replaced:
            wanted[index] = self._item(encoded, now, index)
        return wanted + self._items(tail, now[kept:])

    def _mapping_for(self, change: Change, patch: Patch | None) -> dict[Any, Any]:
        holder, facet, before, now = change
        now = dict(now)
        wanted = dict(before)
        if patch is not None:
            removed, replaced, appended = patch.edits
            keys = dict(enumerate(before))

            def old(key: Any) -> Any:
                return keys.get(key[1], _ABSENT) if isinstance(key, list) else key

            for key in removed:
                wanted.pop(old(key), None)
            for decode, pairs in ((old, replaced), (self._value, appended)):
                for key, encoded in pairs:
                    if (
                        pairs is appended
                        and type(key) is int
                        and key in wanted
                        and not is_portable(key, holder)
                    ):
                        raise UnrestorableError(
                            f"the loop added {key} to `{patch.name}`, and here the set-up has used that "
                            "key. If "
                            "that is a hook, register it before the loop."
                        )
                    try:
                        self._put(wanted, decode(key), encoded, now, type(holder))
                    except MissingError:
                        if not _is_dead(holder, key):
                            suffix = key if facet is facets.ROOT else f".{key}" * (facet is facets.AUTOGRAD)
                            self.skipped.append(f"{patch.name}{suffix}")
        hidden = transient_attributes(holder) if facet.shape is Shape.NAMES else ()
        if self._part is not None and (names := self._part.names_in(holder)) is not None:
            hidden = frozenset(key for key in (*wanted, *now) if key not in names)
        for key in hidden:
            wanted.pop(key, None)
        return wanted | {key: value for key, value in now.items() if key in hidden or self._stays(value)}

    def _stays(self, value: Any) -> bool:
        """Whether it keeps its place, whatever stood there at the boundary."""
        if type(value) in values.ATOMS:
            return False
        return is_plumbing_hook(value) or (self._is_trusted and iterators.is_opaque(type(value)))

    def _put(
        self, wanted: dict[Any, Any], key: Any, encoded: Any, now: Mapping[Any, Any], kind: type
    ) -> None:
        """`kind` is the holder's class."""
        if key is _ABSENT:
            raise MissingError
        live = now.get(key, _ABSENT)
        is_lost = _is_service(encoded) and not self._baseline.facets.is_service(live)
        if is_lost and (key in wanted or (type(key) is str and getattr(kind, key, _ABSENT) is None)):
            return  # A script that makes its logger on first use will make it again.
        if (value := self._value(encoded, live)) is not _ABSENT:
            wanted[key] = value

    def _item(self, encoded: Any, now: list[Any], index: int) -> Any:
        value = self._value(encoded, now[index] if index < len(now) else _ABSENT)
        return None if value is _ABSENT else value

    def _items(self, runs: list[Any], now: list[Any]) -> list[Any]:
        items: list[Any] = []
        for run in runs:
            if isinstance(run, list):
                items += [self._item(encoded, now, index) for index, encoded in enumerate(run, len(items))]
            else:
                items += PackedLists.unpack(run if isinstance(run, bytes) else self._place(run).numpy().data)
        return items

    def _place(self, number: int, like: Tensor | None = None) -> Tensor:
        if number not in self._places:
            match self._changes.places[number]:
                case ["small", index]:
                    tensor = self._small[index]
                case ["bulk", part, name]:
                    tensor = self._fetch(part, name, like)
                case [way, holder, offset, dtype, shape, strides]:
                    base = self._node(holder) if way == "in node" else self._place(holder)
                    tensor = torch.empty(0, dtype=values.decode("dtype", dtype), device=base.device)
                    first = (span_of(base)[0] + offset) // tensor.itemsize
                    tensor.set_(base.untyped_storage(), first, shape, strides)
            self._places[number] = tensor
        return self._places[number]

    def _value(self, encoded: Any, live: Any = _ABSENT) -> Any:
        """`live` is what stands in its place now."""
        if type(encoded) is not list:
            return encoded
        match encoded:
            case ["made", number]:
                return self._made[number] if number in self._made else self._make(number, live)
            case ["node", number]:
                return self._node(number)
            case ["id", number]:
                return id(self._node(number))
            case ["value", "device", name]:
                return values.device_here(name, self._device)
            case ["value", tag, data]:
                return values.decode(tag, data)
            case ["int", text]:
                return int(text, 16)
            case ["str", data]:
                return data.decode(errors="surrogatepass")
            case ["pid"]:
                return os.getpid()
            case ["left"]:
                return live
            case ["service", *name]:
                if self._baseline.facets.is_service(live):
                    return live
                return values.LostWorker(*name) if name else values.StandIn()
            case ["tuple", kind, runs]:
                items = self._items(runs, list(live) if isinstance(live, tuple) else [])
                return tuple(items) if kind is None else _immutable(self._value(kind), items)
        return self._rare(encoded, live)

    def _rare(self, encoded: list[Any], live: Any) -> Any:
        match encoded:
            case ["step", fields]:
                is_there = recipes.is_step(live) and recipes.fields_of_step(live) == fields
                return live if is_there else recipes.LastStep(**fields)
            case ["enum", kind, value] if issubclass(kind := self._value(kind), Enum):
                return kind(self._value(value))
            case ["named" | "module", module, *name]:
                try:
                    return values.named(module, *name) if name else import_module(module)
                except (AttributeError, ImportError, LookupError):
                    raise MissingError from None
            case ["bound", owner, name]:
                return getattr(self._value(owner, getattr(live, "__self__", _ABSENT)), name)
            case ["weakref", target]:
                target = self._value(target)
                return weakref.ref(values.StandIn() if target is None or target is _ABSENT else target)
            case ["lost gradient", weight]:
                return LostGradient(self._node(weight))
            case ["error", kind, arguments] if issubclass(kind := self._value(kind), Exception):
                base: Any = facets.native_base(kind)
                return base.__new__(kind, *map(self._value, arguments))
            case ["future", name, [token, stored], is_pools]:
                result = _ABSENT if _is_service(stored) else self._value(stored)
                if result is _ABSENT:
                    return services.future_of(token, name, is_pools=is_pools)
                return services.finished(result, is_pools=is_pools)
            case ["image", *parts]:
                return recipes.image(*parts)
            case ["spent"]:
                return iter(())
            case ["logger", name]:
                return logging.getLogger(name)
            case ["variable", function, name]:
                frames = [frame for frame in self._around.frames if frame.f_code.co_qualname == function]
                if not frames:
                    raise MissingError
                return cpython.cell_of(frames[-1], name)
        raise UnrestorableError(f"saved state holds a value of the unknown kind {encoded[0]!r}")

    def _make(self, number: int, live: Any) -> Any:
        made = self._changes.made[number]
        is_free = live is not _ABSENT and live not in self._baseline and id(live) not in self._taken
        # Any other object that stands there now may belong to something that is not walked.
        is_plumbing = made.recipe[0] == "plumbing"  # A library's thread may hold it, to answer.
        may_use = is_free and (self._is_trusted or is_plumbing or live in self._around.later)
        try:
            value = self._shell(made.recipe, live if may_use else _ABSENT, live)
        except LeftOutError:
            if not isinstance(live, Tensor | np.ndarray):
                raise
            return live
        if number in self._made:  # Its recipe led back to it.
            return self._made[number]
        self._made[number] = value
        self._taken.add(id(value))
        earlier = live if type(live) is type(value) else value
        if self._depth < _DEPTH:
            self._fill(value, made, earlier)
        else:
            self._unfilled.append((value, made, earlier))
        return value

    def _shell(self, recipe: list[Any], usable: Any, live: Any) -> Any:
        match recipe:
            case ["object", kind, arguments]:
                kind = {"dict": dict, "list": list}[kind] if isinstance(kind, str) else self._value(kind)
                return usable if type(usable) is kind else recipes.empty(kind, arguments)
            case ["later", name, kind, arguments]:
                if type(usable).__name__ == name:
                    return usable
                if kind is None:
                    raise MissingError
                return recipes.empty(self._value(kind), arguments)
            case ["plumbing", name, arguments]:
                parts = (plumbing.name_of(live) == name and plumbing.arguments_of(live)) or []
                decoded = [self._item(each, parts, index) for index, each in enumerate(arguments)]
                return plumbing.made(name, decoded, usable)
            case ["file", name, encoding, offset]:
                return _reopened(live, name, encoding, offset)
            case ["tensor", place, is_parameter, graph, kind]:
                tensor = self._tensor(place, usable, is_parameter=is_parameter, graph=graph)
                return tensor if kind is None or tensor is usable else tensor.as_subclass(self._value(kind))
            case ["array", place, dtype, shape, is_fortran]:
                array = array_from(self._place(place), np.lib.format.descr_to_dtype(dtype), shape)
                return array.T if is_fortran else array
            case ["array view", base, dtype, shape, offset, strides]:
                whole = self._value(base)
                view = np.ndarray(shape, np.lib.format.descr_to_dtype(dtype), whole, offset, strides)
                return maps.as_part_of(whole, view) if isinstance(whole, np.memmap) else view
            case ["map", name, dtype, offset, shape, order]:
                return _mapped(os.fsdecode(name), np.lib.format.descr_to_dtype(dtype), offset, shape, order)
            case ["objects", shape]:
                return np.empty(shape, object)
            case ["numpy generator", bits]:
                return np.random.Generator(self._value(bits))
            case ["partial", function, arguments, keywords]:
                return partial(self._value(function), *self._value(arguments), **self._value(keywords))
            case ["method", function, owner]:
                return MethodType(
                    self._value(function), self._value(owner, getattr(live, "__self__", _ABSENT))
                )
            case ["cell"]:
                return CellType()
            case ["count", number]:
                return itertools.count(number)
            case ["function", module, name, fingerprint, cells]:
                return self._function(module, name, fingerprint, cells)
        raise UnrestorableError(f"saved state holds an object of the unknown kind {recipe[0]!r}")

    def _tensor(self, place: int, usable: Any, *, is_parameter: bool, graph: str | None) -> Tensor:
        is_usable = isinstance(usable, Tensor) and usable in self._around.later and is_parameter
        source = self._place(place, usable if is_usable else None)
        if is_usable and (usable.shape, usable.dtype) == (source.shape, source.dtype):
            assign(usable, source)  # DDP and FSDP2 know it by its identity.
            return usable  # type: ignore[no-any-return]
        if is_parameter:
            return torch.nn.Parameter(source.detach(), requires_grad=False)
        if graph is None:
            return source.detach()
        with torch.enable_grad():
            return _LostGraph.apply(source.detach().requires_grad_(), graph)  # type: ignore[no-any-return, no-untyped-call]

    def _function(self, module: str, name: str, fingerprint: int, cells: list[Any]) -> FunctionType:
        frames = self._around.frames
        code = values.find_code(recipes.outer_code(module, name, frames), name, fingerprint)
        if code is None or len(code.co_freevars) != len(cells):
            raise MissingError
        running = [frame.f_globals for frame in frames if frame.f_globals.get("__name__") == module]
        variables = running[0] if running else vars(import_module(module))
        return FunctionType(code, variables, closure=tuple(map(self._value, cells)))

    def _fill(self, value: Any, made: Made, earlier: Any) -> None:
        self._depth += 1
        try:
            for facet in self._baseline.facets.of_made(value):
                assert facet.write is not None
                facet.write(value, self._made_contents(facet, made, earlier))
        finally:
            self._depth -= 1

    def _made_contents(self, facet: Facet, made: Made, earlier: Any) -> Any:
        encoded = made.contents.get(facet.tag, [])
        if facet.shape is Shape.VALUE:
            return encoded
        if facet.shape in (Shape.SEQUENCE, Shape.SET):
            return self._items(encoded, list(facet.read(earlier)))
        now = dict(facet.read(earlier))
        wanted: dict[Any, Any] = {}
        for key, item in encoded:
            self._put(wanted, self._value(key), item, now, type(earlier))
        return wanted | {key: value for key, value in now.items() if self._stays(value)}


def _is_service(encoded: Any) -> bool:
    return isinstance(encoded, list) and encoded[:1] == SERVICE


def _is_dead(holder: Any, name: Any) -> bool:
    """Whether it is a variable that is assigned before it is read, whichever way the loop goes."""
    frame = holder.frame if isinstance(holder, Root) else None
    if frame is None or not isinstance(name, str):
        return False
    return not any(may_read(frame.f_code, frame.f_lasti, name, loop_ends=ends) for ends in (False, True))


def _is_only_a_gradient(patch: Patch) -> bool:
    """In another layout a weight is of another class, and its last gradient is of no use."""
    if patch.facet != facets.AUTOGRAD.tag:
        return False
    removed, replaced, appended = patch.edits
    return all(key == "grad" for key in (*removed, *(key for key, _ in (*replaced, *appended))))


def _immutable(kind: Any, items: list[Any]) -> Any:
    if issubclass(kind, frozenset):
        return frozenset.__new__(kind, items)
    if not issubclass(kind, tuple):
        raise UnrestorableError(f"saved state names {kind!r} as a tuple, which it is not")
    return facets.native_base(kind).__new__(kind, items)


def _mapped(name: str, dtype: Any, offset: int, shape: list[int], order: Any) -> Any:
    try:
        return np.memmap(name, dtype, "r+", offset, tuple(shape), order)
    except OSError as error:
        raise UnrestorableError(
            f"a memory map that the loop writes cannot be opened again: {error}"
        ) from None


def _reopened(live: Any, name: str, encoding: str | None, offset: int | None) -> Any:
    """One that was written is appended to."""
    if not (recipes.is_open_file(live) and live.name == name):
        mode = ("a" if offset is None else "r") + ("b" if encoding is None else "")
        try:
            live = Path(name).open(mode, encoding=encoding)  # noqa: SIM115
            if offset is None:
                live = handles.guard(live, str(Path(name).absolute()), None, None, is_new=False)
        except OSError:
            if offset is not None:
                raise
            return values.StandIn()
    if offset is not None:
        live.seek(offset)
    return live
