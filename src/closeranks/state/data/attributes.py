"""The attributes and random generators that can be reached from `data=`.

Recovery puts these back as they were at a step boundary. To draw a batch again they are needed as they were
at that earlier time too, which this does for small plain values. See `origins` for the rest.
"""

import argparse
import dis
import random
import struct
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from closeranks._compat.internals import submodules_of
from closeranks._compat.loaders import LAST_SEED
from closeranks._util.imports import is_library
from closeranks.backend.devices import CPU
from closeranks.state import codec
from closeranks.state.data.batches import SCALARS, Checksum
from closeranks.state.data.position import Values
from closeranks.state.discovery.liveness import nested_code
from closeranks.state.discovery.part import is_model, is_trained
from closeranks.state.rng import state_bytes, state_tensor

_MOST_OBJECTS = 2000
_MOST_CHILDREN = 64
_MOST_ITEMS = 1024
_MOST_BYTES = 1 << 16
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_CONTAINERS = (list, tuple, deque, dict, set)
_TWISTER = struct.Struct("625I")
_ABSENT = object()
_ENCODED_ABSENT = b""


class _Opaque(int):
    """The identity of a value that is no scalar."""


class _Contents(NamedTuple):
    """Likewise, with a digest of what it holds."""

    identity: _Opaque
    digest: int


class _Slot(NamedTuple):
    path: str
    holder: MutableMapping[Any, Any]
    key: Any


class _Cell(dict[str, Any]):
    """A closure's variable, as a mapping."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return default

    def __setitem__(self, key: str, value: Any) -> None:
        self._cell.cell_contents = value


class _Members(dict[str, Any]):
    """A class's own attributes, as a mapping."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self._kind).get(key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self._kind, key, value)


def _is_setting(name: str, member: Any) -> bool:
    return type(member) in SCALARS and not name.startswith("__")


@cache
def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None:
        return module in ("__main__", "__mp_main__")
    return not is_library(file) and not str(module).startswith("closeranks.")


@cache
def _names_in(code: CodeType, instruction: str) -> list[str]:
    steps = (step for each in (code, *nested_code(code)) for step in dis.get_instructions(each))
    return list(dict.fromkeys(step.argval for step in steps if step.opname == instruction))


def _globals_of(value: Any) -> tuple[dict[str, Any], list[str]]:
    """Of the user's function or module: a module's variables, and the names of those that count."""
    if isinstance(value, FunctionType) and _is_users(value.__module__):
        return value.__globals__, _names_in(value.__code__, "LOAD_GLOBAL")
    if type(value) is ModuleType and value.__name__ != "__main__" and _is_users(value.__name__):
        variables = vars(value)
        data = (name for name, each in variables.items() if not isinstance(each, FunctionType))
        return variables, [name for name in data if not name.startswith("__")]
    return {}, []


def _imported_by(function: FunctionType) -> Iterator[ModuleType]:
    package = function.__globals__.get("__package__")
    for name in _names_in(function.__code__, "IMPORT_NAME"):
        yield from filter(None, map(sys.modules.get, (name, f"{package}.{name}".rstrip("."))))


def _children(path: str, value: Any) -> Iterator[tuple[str, Any, _Slot | None]]:
    """Each with its path, and with its slot if the script might set it."""
    variables, names = _globals_of(value)
    for name in filter(variables.__contains__, names):
        yield f"{path}:{name}", variables[name], _Slot(f"{path}:{name}", variables, name)
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_CHILDREN:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(key) in SCALARS:
                    name = f"{path}[{key!r}]"
                    yield name, item, _Slot(name, value, key) if isinstance(value, dict) else None
    elif isinstance(value, partial):
        yield from ((f"{path}.{name}", getattr(value, name), None) for name in ("func", "args", "keywords"))
    elif isinstance(value, MethodType):
        yield from ((f"{path}.{name}", getattr(value, name), None) for name in ("__self__", "__func__"))
    elif isinstance(value, FunctionType):
        if _is_users(value.__module__):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield f"{path}:{name}", _Cell(cell).get(name), _Slot(f"{path}:{name}", _Cell(cell), name)
            yield from ((f"{path}:{each.__name__}", each, None) for each in _imported_by(value))
    elif isinstance(value, type):
        for base in value.__mro__:
            if _is_users(base.__module__):
                for name, member in vars(base).items():
                    whole = f"{base.__qualname__}.{name}"
                    if name != "__init__":
                        slot = _Slot(whole, _Members(base), name) if _is_setting(name, member) else None
                        yield whole, member, slot
    elif not isinstance(value, ModuleType | Tensor) and type(getattr(value, "__dict__", None)) is dict:
        yield from _attributes(path, value)


def _is_of_training(value: Any) -> bool:
    """As a trainer is, whose method may be the collate function."""
    if isinstance(value, DataLoader | Dataset | Sampler | ModuleType):
        return False
    attributes = getattr(value, "__dict__", None)
    return is_trained(value) or (type(attributes) is dict and any(map(is_trained, attributes.values())))


def _attributes_read_by(method: MethodType) -> set[str]:
    """The names in its code, and in that of the user's other methods that it may call."""
    names: set[str] = set()
    functions = [method.__func__]
    for function in functions:
        if isinstance(function, FunctionType) and _is_users(function.__module__):
            for instruction in ("LOAD_ATTR", "LOAD_METHOD"):
                fresh = set(_names_in(function.__code__, instruction)) - names
                names |= fresh
                functions += [getattr(type(method.__self__), name, method) for name in fresh]
    return names


def _not_yet_set(value: Any) -> list[str]:
    """The attributes that it is likely to get: those for which a class of the user's has a default."""
    names = []
    for base in (base for base in type(value).__mro__ if _is_users(base.__module__)):
        for name, member in vars(base).items():
            if _is_setting(name, member):
                names.append(name)
            elif isinstance(member, FunctionType) and {"getattr", "hasattr"} & {*member.__code__.co_names}:
                names += [each for each in member.__code__.co_consts if type(each) is str]
    names += [LAST_SEED] if isinstance(value, DataLoader) and value.persistent_workers else []
    return [name for name in names if name.isidentifier() and name not in vars(value)]


def _attributes(path: str, value: Any) -> Iterator[tuple[str, Any, _Slot | None]]:
    module = type(value).__module__
    if is_model(value) or module.startswith(("closeranks.", "logging", "threading", "multiprocessing")):
        return
    is_own = _is_users(module) or isinstance(value, argparse.Namespace | SimpleNamespace)
    has_settings = isinstance(value, Sampler | Dataset | nn.Module)
    attributes = vars(value)
    for key, item in (attributes | dict.fromkeys(_not_yet_set(value))).items():
        if not (key == "_iterator" and isinstance(value, DataLoader)):
            is_slot = is_own or (has_settings and not key.startswith("_")) or key == LAST_SEED
            yield f"{path}.{key}", item, _Slot(f"{path}.{key}", attributes, key) if is_slot else None
    yield "", type(value), None


def _attribute(path: str, owner: Any, child: Any) -> _Slot | None:
    """Where `owner` holds this child, if that is in an attribute."""
    attributes = getattr(owner, "__dict__", None)
    key = path.rpartition(".")[2]
    is_there = type(attributes) is dict and attributes.get(key, _ABSENT) is child
    return _Slot(path, vars(owner), key) if is_there else None


def _is_seeded(value: Any) -> bool:
    return value is not None and isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


class Attributes:
    """What was in reach of `root` when this was made. A pass makes one as it begins."""

    def __init__(self, root: Any, *, sees_contents: bool = False) -> None:
        """With `sees_contents`, a glance also shows a change inside a small container or array."""
        self._mark = _contents if sees_contents else _identity
        self._slots: list[_Slot] = []
        self._generators: dict[str, _Slot] = {}
        """Where one is, and where None stands, since many are made on first use."""
        self._unmade: dict[str, Any] = {}
        self.variables: dict[int, set[str]] = {}
        """The globals and the trainers' attributes that its functions read; see `Part`."""
        self.objects = {id(root)}
        """The ids of those that were met on a way that leads through no model and no trainer."""
        seen = {id(root): root}
        known: set[tuple[int, Any]] = set()
        queue = deque([("data", root, True)])
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, is_settable = queue.popleft()
            variables, names = _globals_of(value)
            if names and id(value) in self.objects:
                self.variables.setdefault(id(variables), set()).update(names)
            if isinstance(value, MethodType) and id(value) in self.objects:
                self._add_what_it_reads(value)
            for name, child, slot in _children(path, value):
                # A dict's items count only where the dict itself does, and not deep in a library.
                counts = is_settable if isinstance(value, dict | list | tuple) else slot is not None
                is_code = isinstance(child, ModuleType | type)
                if slot is not None and counts and not is_code and (id(slot.holder), slot.key) not in known:
                    known.add((id(slot.holder), slot.key))
                    self._slots.append(slot)
                if child is None and (place := slot or _attribute(name, value, child)) is not None:
                    self._generators[name] = place
                if type(child) in SCALARS or id(child) in seen:
                    continue
                seen[id(child)] = child
                if id(value) in self.objects and not _is_of_training(child):
                    self.objects.add(id(child))
                if not isinstance(child, GENERATORS):
                    queue.append((name, child, counts))
                else:
                    place = slot or _attribute(name, value, child)
                    self._generators[name] = place or _Slot(name, {name: child}, name)
        self._by_path = {slot.path: slot for slot in self._slots}
        self._caches: set[int] = set()
        """Holders in which drawing replaces an object. Their scalars may say which one it is, such as the
        number of the shard that is loaded, and so must not be set alone."""

    def _add_what_it_reads(self, method: MethodType) -> None:
        """Of its object, if that is a trainer or a model and so does not count as a whole."""
        owner = method.__self__
        if not _is_of_training(owner) or isinstance(owner, dict | list):
            return
        names = _attributes_read_by(method)
        holders: list[tuple[Any, dict[str, Any]]] = [(owner, vars(owner))]
        if isinstance(owner, nn.Module):
            holders.append((submodules_of(owner), submodules_of(owner)))
        for holder, members in holders:
            own = {name for name in names if not is_trained(members.get(name))}
            self.variables.setdefault(id(holder), set()).update(own)
            parts = map(members.get, own & members.keys())
            self.objects.update(id(each) for each in parts if not _is_of_training(each))

    def glance(self) -> list[Any]:
        """Each slot's scalar, or the identity of its object. This runs twice for each batch."""
        values = [holder.get(key, _ABSENT) for _, holder, key in self._slots]
        return [
            value if type(value) in SCALARS or value is _ABSENT else self._mark(value) for value in values
        ]

    def _differing(self, one: list[Any], other: list[Any]) -> list[int]:
        if one == other:
            return []
        return [index for index, (a, b) in enumerate(zip(one, other, strict=True)) if a is not b and a != b]

    def note_draw(self, before: list[Any], after: list[Any]) -> None:
        for index in self._differing(before, after):
            slot = self._slots[index]
            old, new = (
                each.identity if type(each) is _Contents else each for each in (before[index], after[index])
            )
            if isinstance(new, _Opaque) and new != old and slot.key in slot.holder:
                self._caches.add(id(slot.holder))

    def changed(self, before: list[Any], now: list[Any]) -> list[str]:
        return [self._slots[index].path for index in self._differing(before, now)]

    def earlier(self, before: list[Any], now: list[Any]) -> Values:
        """The scalars of an earlier glance that are different now."""
        return {
            slot.path: _ENCODED_ABSENT if before[index] is _ABSENT else codec.to_bytes(before[index])
            for index in self._differing(before, now)
            for slot in [self._slots[index]]
            if not isinstance(before[index], _Opaque | _Contents) and self.can_be_set(slot.path)
        }

    def can_be_set(self, path: str) -> bool:
        return id(self._by_path[path].holder) not in self._caches

    def values(self, paths: Any = None) -> Values:
        """Of these slots, or of all. Only small plain values are given."""
        slots = self._slots if paths is None else [self._by_path[p] for p in paths if p in self._by_path]
        encoded = ((slot.path, _encoded(slot.holder.get(slot.key, _ABSENT))) for slot in slots)
        return {path: data for path, data in encoded if data is not None}

    def restore(self, values: Values) -> None:
        for path, data in values.items():
            slot = self._by_path.get(path)
            if slot is not None and data == _ENCODED_ABSENT:
                slot.holder.pop(slot.key, None)
            elif slot is not None and _encoded(slot.holder.get(slot.key, _ABSENT)) != data:
                _assign(slot, codec.from_bytes(data, CPU))

    def digest(self) -> tuple[int, Values]:
        """Of every byte in the slots, however many. Only a recovery asks for it."""
        values = (slot.holder.get(slot.key) for slot in self._slots)
        in_memory = [value for value in values if not isinstance(value, np.memmap)]
        return Checksum(in_memory, opens_objects=False).value(), self.generators()

    def generators(self) -> Values:
        found = ((path, holder.get(key)) for path, holder, key in self._generators.values())
        return {path: _state_of(generator) for path, generator in found if _is_seeded(generator)}

    def unmake_generators(self, paths: Iterable[str]) -> None:
        """The pass that is to be read again began without these, and its first batches may make them."""
        for path, holder, key in filter(None, map(self._generators.get, paths)):
            if _is_seeded(holder.get(key)):
                self._unmade[path] = holder[key]
                holder[key] = None

    def restore_generators(self, states: Values) -> None:
        for path, state in states.items():
            if (slot := self._generators.get(path)) is not None:
                if slot.holder.get(slot.key) is None and path in self._unmade:
                    slot.holder[slot.key] = self._unmade.pop(path)
                if _is_seeded(generator := slot.holder.get(slot.key)):
                    _set_state(generator, state)


def _identity(value: Any) -> _Opaque | _Contents:
    return _Opaque(id(value))


def _contents(value: Any) -> _Opaque | _Contents:
    digest = 0
    with suppress(TypeError, RuntimeError):  # What it holds has no hash, or NumPy has no such type.
        if isinstance(value, Tensor | np.ndarray):
            digest = zlib.crc32(np.asarray(value).tobytes()) if _is_small(value) else 0
        elif type(value) in _CONTAINERS and len(value) <= _MOST_ITEMS:
            digest = hash(tuple(value.items() if isinstance(value, dict) else value))
    return _Contents(_Opaque(id(value)), digest)


def _is_small(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.is_cpu and value.numel() * value.element_size() <= _MOST_BYTES
    if isinstance(value, np.ndarray | np.generic):
        return value.nbytes <= _MOST_BYTES
    if type(value) in _CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        return (
            depth < 2
            and len(value) <= _MOST_ITEMS >> 6 * depth
            and all(_is_small(i, depth + 1) for i in items)
        )
    return type(value) in SCALARS


def _encoded(value: Any) -> bytes | None:
    if value is _ABSENT:
        return _ENCODED_ABSENT
    try:
        return codec.to_bytes(value) if _is_small(value) else None
    except (codec.UnsavableError, UnicodeError):
        return None


def _is_alike(one: Any, other: Any) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _assign(slot: _Slot, value: Any) -> None:
    """In place where that is possible, since a running generator may hold the same object."""
    present: Any = slot.holder.get(slot.key)
    if present.__class__ != value.__class__:
        slot.holder[slot.key] = value
    elif isinstance(present, list):
        present[:] = value
    elif isinstance(present, dict | set):
        present.clear()
        present.update(value)
    elif isinstance(present, Tensor) and _is_alike(present, value):
        present.detach().copy_(value)
    elif type(present) is np.ndarray and present.flags.writeable and _is_alike(present, value):
        present[...] = value
    else:
        slot.holder[slot.key] = value


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return state_bytes(generator.get_state())
    if isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return _TWISTER.pack(*words) + msgspec.msgpack.encode(gauss)
    if isinstance(generator, np.random.Generator):
        return codec.to_bytes(generator.bit_generator.state)
    return codec.to_bytes(generator.get_state(legacy=False))


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state_tensor(state))
    elif isinstance(generator, random.Random):
        gauss = msgspec.msgpack.decode(state[_TWISTER.size :])
        generator.setstate((random.Random.VERSION, _TWISTER.unpack_from(state), gauss))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = codec.from_bytes(state, CPU)
    else:
        generator.set_state(codec.from_bytes(state, CPU))
