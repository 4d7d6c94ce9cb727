"""How each kind of object is read and written. Its own `__getattr__` and `__setattr__` never run.

An object has one facet for each way in which it holds things: a dict with attributes has two.
"""

import array
import contextlib
import io
import mmap
import pickle
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from operator import methodcaller
from types import (
    BuiltinMethodType,
    CellType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from closeranks._compat import cpython, internals, sets
from closeranks.state import codec
from closeranks.state.discovery import iterators, loggers, maps, queues, services, stores, tables, threads
from closeranks.tensors.checksums import checksum_of_bytes

_CPU = torch.device("cpu")
HEAP_TYPE = 1 << 9
_SEALED_TYPE = 1 << 7 | 1 << 8
"""It cannot be instantiated, or cannot be changed. No class that is written in Python is so."""


class Shape(Enum):
    NAMES = auto()
    """A dict whose order does not matter."""
    MAPPING = auto()
    SEQUENCE = auto()
    SET = auto()
    VALUE = auto()
    """Something that holds no other object, and is compared with `==`."""


@dataclass(frozen=True, eq=False)
class Facet:
    tag: str
    shape: Shape
    read: Callable[[Any], Any]
    """It may return the object's own dict or list."""
    write: Callable[[Any, Any], Any] | None = None
    is_constant: bool = False
    store: Callable[[Any], Any] = lambda value: value
    """Makes plain data of a `VALUE`. `write` takes either."""
    refusal: str = ""
    """What to say if it changes and there is no `write`."""


def _itself(value: Any) -> Any:
    return value


def attributes_of(value: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return attributes


def _attributes_without(hidden: frozenset[str]) -> Facet:
    def read(value: Any) -> dict[str, Any]:
        return {name: item for name, item in attributes_of(value).items() if name not in hidden}

    def write(value: Any, wanted: dict[str, Any]) -> None:
        attributes = attributes_of(value)
        for name in attributes.keys() - wanted.keys() - hidden:
            dict.__delitem__(attributes, name)
        dict.update(attributes, wanted)

    return Facet("attributes", Shape.NAMES, read if hidden else attributes_of, write)


def some_attributes(read: Callable[[Any], dict[str, Any]], all_of: Callable[[Any], dict[str, Any]]) -> Facet:
    def write(value: Any, wanted: dict[str, Any]) -> None:
        for name in read(value).keys() - wanted.keys():
            del all_of(value)[name]
        all_of(value).update(wanted)

    return Facet("attributes", Shape.NAMES, read, write)


def _slots(kind: type) -> Facet | None:
    slots = {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }

    def read(value: Any) -> dict[str, Any]:
        found = {}
        for name, slot in slots.items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(value)
        return found

    def write(value: Any, wanted: dict[str, Any]) -> None:
        for name in read(value).keys() - wanted.keys():
            slots[name].__delete__(value)
        for name in wanted.keys() & slots.keys():
            slots[name].__set__(value, wanted[name])

    return Facet("slots", Shape.NAMES, read, write) if slots else None


def fields(*names: str, is_constant: bool = True) -> Facet:
    def read(value: Any) -> dict[str, Any]:
        return {name: item for name in names if (item := getattr(value, name, None)) is not None}

    def write(value: Any, wanted: dict[str, Any]) -> None:
        for name in names:
            if getattr(value, name, None) is not wanted.get(name):
                object.__setattr__(value, name, wanted.get(name))

    return Facet("fields", Shape.NAMES, read, None if is_constant else write, is_constant)


def _items(base: Any, kind: type) -> Facet:
    def write(value: Any, wanted: dict[Any, Any]) -> None:
        base.clear(value)
        for key, item in wanted.items():
            base.__setitem__(value, key, item)

    is_plain = kind in (dict, OrderedDict, defaultdict)
    return Facet(
        "items", Shape.MAPPING, _itself if is_plain else lambda value: dict(base.items(value)), write
    )


def _refill(base: Any, add: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def write(value: Any, wanted: Any) -> None:
        base.clear(value)
        add(value, wanted)

    return write


def _elements(base: Any, kind: type, shape: Shape, add: Callable[[Any, Any], None] | None) -> Facet:
    read = _itself if kind is base else lambda value: list(base.__iter__(value))
    return Facet("items", shape, read, add and _refill(base, add), is_constant=add is None)


def _read_class(kind: type) -> dict[str, Any]:
    return {name: item for name, item in vars(kind).items() if name not in _OF_EVERY_CLASS}


def _write_class(kind: type, wanted: dict[str, Any]) -> None:
    now = _read_class(kind)
    for name in now.keys() - wanted.keys():
        type.__delattr__(kind, name)
    for name, item in wanted.items():
        if name not in now or now[name] is not item:
            type.__setattr__(kind, name, item)


def _read_cell(cell: CellType) -> dict[str, Any]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def contents_of(cell: CellType) -> Any:
    return _read_cell(cell).get("cell_contents")


def _write_cell(cell: CellType, wanted: dict[str, Any]) -> None:
    if wanted:
        cell.cell_contents = wanted["cell_contents"]
    elif _read_cell(cell):
        del cell.cell_contents


def _write_objects(objects: Any, wanted: list[Any]) -> None:
    for item, index in zip(wanted, np.ndindex(objects.shape), strict=False):
        objects[index] = item


def _state(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Facet:
    return Facet(
        "state",
        Shape.VALUE,
        lambda value: codec.to_bytes(get(value)),
        lambda value, data: put(value, codec.from_bytes(data, _CPU)),
    )


def _write_stream(stream: Any, wanted: tuple[Any, int] | None) -> None:
    if wanted is not None and not stream.closed:
        stream.seek(0)
        stream.truncate()
        stream.write(wanted[0])
        stream.seek(wanted[1])


def _write_weak(weak: Any, wanted: Any) -> None:
    weak.clear()
    weak.update(wanted)


def _checksum_of_native(value: Any) -> int | None:
    """Pickling is the only way to look inside one. Nothing is ever unpickled."""
    try:
        return checksum_of_bytes(pickle.dumps(value))
    except Exception:
        return None


def _seek(file: Any, offset: int | None) -> None:
    if offset is not None and not file.closed:
        file.seek(offset)


_OF_EVERY_CLASS = frozenset(
    {"__dict__", "__weakref__", "__slotnames__", "__annotations__", "__abstractmethods__", "_abc_impl"}
    | {
        "__dataclass_fields__",
        "__dataclass_params__",
        "__orig_bases__",
        "__parameters__",
        "_value2member_map_",
    }
)
ATTRIBUTES = _attributes_without(frozenset())
ROOT = Facet("variables", Shape.NAMES, methodcaller("read"), lambda root, wanted: root.write(wanted))
CLOSURE = Facet(
    "closure",
    Shape.NAMES,
    lambda function: dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)),
    is_constant=True,
)
PLACE = Facet("place", Shape.VALUE, iterators.place_of, refusal=iterators.ADVICE)
ARCHIVE = Facet("place", Shape.VALUE, stores.place_in_archive, refusal=stores.ARCHIVE_ADVICE)
HANDLER = Facet("begun", Shape.VALUE, loggers.has_begun, loggers.set_begun)
RESULTS = Facet("place", Shape.VALUE, iterators.results_taken, refusal=iterators.ADVICE)
OFFSET = Facet("offset", Shape.VALUE, iterators.offset_in, iterators.set_offset)
OBJECTS = Facet(
    "items",
    Shape.SEQUENCE,
    lambda objects: list(objects.flat) if objects.dtype == object else [],
    _write_objects,
)
AUTOGRAD = Facet("autograd", Shape.NAMES, internals.autograd_fields, internals.set_autograd_fields)
LAYOUT = Facet("layout", Shape.VALUE, sets.table_of, sets.arrange, store=sets.layout)
CACHE = Facet("cache", Shape.MAPPING, cpython.read_cache, cpython.write_cache)
SOURCES = Facet("sources", Shape.SEQUENCE, iterators.parts_of, is_constant=True)
CLASS = Facet("attributes", Shape.NAMES, _read_class, _write_class)
COUNT = Facet("count", Shape.VALUE, cpython.count_of, cpython.set_count)
DEFAULTS = fields("__defaults__", "__kwdefaults__", is_constant=False)
TYPE = Facet(
    "class",
    Shape.NAMES,
    lambda module: {"__class__": type(module)},
    lambda module, wanted: object.__setattr__(module, "__class__", wanted["__class__"]),
)
_FSDP = Facet("fsdp", Shape.NAMES, internals.fsdp_switches, internals.set_fsdp_switches)
_COMM_HOOKS = Facet(
    "hooks",
    Shape.NAMES,
    lambda ddp: {
        sys.intern(f"comm_hook{n or ''}"): hook
        for n, hook in enumerate(getattr(ddp, internals.COMM_HOOKS, ()))
    },
    refusal=(
        "given a communication hook inside the loop, which DDP cannot take back. Register it before the loop."
    ),
)
DIGEST = Facet(
    "digest",
    Shape.VALUE,
    lambda hashed: hashed.digest(*[32] * hashed.name.startswith("shake")),
    refusal="a hash that the loop updates, whose state cannot be set. Keep its digest in a variable instead.",
)
LAZY = Facet(
    "lazy",
    Shape.VALUE,
    is_lazy,
    refusal="a lazy parameter or buffer that the loop initializes. Call its layer once before the loop.",
)
TABLE = (
    Facet("table", Shape.VALUE, tables.Copy, tables.write, store=tables.Copy.encoded),
    Facet("cells", Shape.SEQUENCE, tables.objects_in, is_constant=True),
    some_attributes(tables.attrs_of, attributes_of),
)
COMPRESSOR = Facet(
    "native",
    Shape.VALUE,
    cpython.bytes_of,
    refusal="a compressor or decompressor that the loop feeds, whose state cannot be set. Make one for each "
    "step's data, or keep the data and compress it after the loop.",
)
DATABASE = (
    Facet("database", Shape.VALUE, stores.contents_of_database, stores.fill_database),
    Facet("place", Shape.VALUE, stores.place_of_database, refusal=stores.DATABASE_ADVICE),
)
CURSOR = (
    fields("connection"),
    Facet("rows", Shape.VALUE, stores.has_rows_of_loop, stores.lose_rows),
    Facet("place", Shape.VALUE, stores.place_of_cursor, refusal=iterators.ADVICE),
)
OVER_A_MAP = Facet("place", Shape.VALUE, maps.is_changed_under, refusal=maps.VIEW_ADVICE)
_MAPPED = Facet("place", Shape.VALUE, maps.place_of_map, refusal=maps.ADVICE)
PICKLED = Facet(
    "native",
    Shape.VALUE,
    _checksum_of_native,
    refusal="an object of an extension module that the loop changes. Give it state_dict and load_state_dict, "
    "and put it in state=. If no result depends on it, mark it with cr.transient.",
)
THREAD_LOCAL = some_attributes(services.of_this_thread, services.of_this_thread)
C_NUMBERS = Facet("state", Shape.VALUE, bytes, services.write_c_numbers)
PROGRESS = Facet("bar", Shape.NAMES, services.read_progress, lambda bar, wanted: vars(bar).update(wanted))
EVENT = Facet("event", Shape.VALUE, threads.flag_of, threads.set_flag)
THREAD = Facet("thread", Shape.NAMES, threads.attributes_of, lambda own, wanted: vars(own).update(wanted))
SIMPLE_QUEUE = Facet("queued", Shape.SEQUENCE, queues.items_of_simple, queues.fill_simple)
OF_PLUMBING = frozenset({HANDLER.tag, PROGRESS.tag, EVENT.tag, THREAD.tag})
"""A newcomer may do without the bar or the thread."""
_SCRIPTED = Facet("scripted", Shape.NAMES, internals.scripted_members, internals.set_scripted_members)
QUEUE = (
    Facet("queued", Shape.SEQUENCE, queues.items_of, queues.fill),
    Facet("place", Shape.VALUE, queues.place_of, refusal=queues.ADVICE),
)
QUEUE_OF_PROCESSES = Facet("place", Shape.VALUE, queues.place_between_processes, refusal=queues.ADVICE)
QUEUES_OF_THREAD = Facet("fields", Shape.NAMES, queues.held_by, is_constant=True)
_WEAK_ITEMS = Facet("items", Shape.MAPPING, lambda weak: dict(weak.items()), _write_weak)
_STATES: dict[type, Facet] = {
    torch.Generator: _state(torch.Generator.get_state, torch.Generator.set_state),
    random.Random: _state(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _state(lambda rng: rng.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.BitGenerator: _state(
        lambda bits: bits.state, lambda bits, state: setattr(bits, "state", state)
    ),
    np.random.SeedSequence: _state(
        lambda seeds: seeds.state, lambda seeds, state: np.random.SeedSequence.__init__(seeds, **state)
    ),
    bytearray: Facet("state", Shape.VALUE, bytes, lambda items, data: items.__setitem__(slice(None), data)),
    array.array: Facet(
        "state",
        Shape.VALUE,
        array.array.tobytes,
        lambda items, data: items.__setitem__(slice(None), array.array(items.typecode, data)),
    ),
}
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
STATEFUL = (*_STATES, io.BytesIO, io.StringIO)
_STREAM = _state(lambda stream: None if stream.closed else (stream.getvalue(), stream.tell()), _write_stream)
FIXED: dict[type, tuple[Facet, ...]] = {
    CellType: (Facet("cell", Shape.NAMES, _read_cell, _write_cell),),
    MethodType: (fields("__self__", "__func__"),),
    BuiltinMethodType: (fields("__self__"),),
    staticmethod: (fields("__func__"),),
    classmethod: (fields("__func__"),),
    property: (fields("fget", "fset"),),
    partial: (fields("func", "args", "keywords"), ATTRIBUTES),
    MappingProxyType: (SOURCES,),
    np.random.Generator: (fields("bit_generator"),),
    np.ndarray: (OBJECTS,),
    weakref.WeakKeyDictionary: (_WEAK_ITEMS,),
    weakref.WeakValueDictionary: (_WEAK_ITEMS,),
    weakref.WeakSet: (Facet("items", Shape.SET, list, _write_weak),),
    np.memmap: (_MAPPED,),
    enumerate: (COUNT, SOURCES),
    ContextVar: (Facet("context", Shape.NAMES, services.read_context, services.write_context),),
    mmap.mmap: (
        Facet("offset", Shape.VALUE, lambda mapped: None if mapped.closed else mapped.tell(), _seek),
    ),
    io.BytesIO: (_STREAM,),
    io.StringIO: (_STREAM,),
}
OF_WRAPPER = (fields("__wrapped__"),)
BASES: tuple[Any, ...] = (object, dict, OrderedDict, defaultdict, list, deque, set, SimpleNamespace)
"""The native types of which an empty one can be made, and then filled."""


def native_base(kind: type) -> type:
    """The nearest class that is written in C. What it holds is not in attributes."""
    for base in kind.__mro__:
        if (
            base in BASES
            or isinstance(vars(base).get("__new__"), BuiltinMethodType)
            or base.__flags__ & (HEAP_TYPE | _SEALED_TYPE) != HEAP_TYPE
        ):
            return base
    return object


def of_contents(kind: type) -> list[Facet]:
    for base, facet in _STATES.items():
        if issubclass(kind, base):
            return [facet, fields("seed_seq")] if base is np.random.BitGenerator else [facet]
    if issubclass(kind, np.ndarray) and not issubclass(kind, np.memmap):
        return [OBJECTS]
    if issubclass(kind, defaultdict):
        return [_items(dict, kind), fields("default_factory", is_constant=False)]
    if issubclass(kind, dict):
        return [_items(OrderedDict if issubclass(kind, OrderedDict) else dict, kind)]
    if issubclass(kind, set):
        return [_elements(set, kind, Shape.SET, set.update), LAYOUT]
    containers: list[tuple[Any, Shape, Any]] = [
        (list, Shape.SEQUENCE, list.extend),
        (deque, Shape.SEQUENCE, deque.extend),
        (tuple, Shape.SEQUENCE, None),
        (frozenset, Shape.SET, None),
    ]
    return [_elements(base, kind, shape, add) for base, shape, add in containers if issubclass(kind, base)]


def of_members(kind: type) -> list[Facet]:
    facets = []
    if kind.__dictoffset__ and kind is not OrderedDict:
        hidden = internals.plumbing_of(kind)
        facets.append(_attributes_without(hidden) if hidden else ATTRIBUTES)
    if slots := _slots(kind):
        facets.append(slots)
    if issubclass(kind, nn.Module):
        facets.append(TYPE)
    if issubclass(kind, torch.jit.RecursiveScriptModule):
        facets.append(_SCRIPTED)
    if issubclass(kind, DistributedDataParallel):
        facets.append(_COMM_HOOKS)
    if internals.is_fsdp(kind):
        facets.append(_FSDP)
    return facets
