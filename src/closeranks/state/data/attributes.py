"""The attributes and random generators that can be reached from `data=`.

Recovery puts these back as they were at a step boundary. To draw a batch again they are needed as they were
at that earlier time too, which this does for small plain values. See `origins` for the rest.
"""

import zlib
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from closeranks._compat.internals import submodules_of
from closeranks.state import codec
from closeranks.state.data.batches import SCALARS, Checksum
from closeranks.state.data.generators import GENERATORS, is_seeded, set_state, state_of
from closeranks.state.data.position import Values
from closeranks.state.data.reach import (
    Slot,
    attributes_read_by,
    children,
    globals_of,
    is_of_training,
    is_users_method,
    leads_to_training,
    referent_of,
    users_call_of,
)
from closeranks.state.data.small_values import (
    ABSENT,
    ENCODED_ABSENT,
    MOST_ITEMS,
    encoded,
    is_container,
    is_small,
    restore,
)
from closeranks.state.discovery.memory import unrepeated
from closeranks.state.discovery.part import Part, is_trained

_MOST_OBJECTS = 2000
_MOST_NESTED = 256


class _Opaque(int):
    """The identity of a value that is no scalar."""


class _Contents(NamedTuple):
    """Likewise, with a digest of what it holds."""

    identity: _Opaque
    digest: int


def _attribute(path: str, owner: Any, child: Any) -> Slot | None:
    """Where `owner` holds this child, if that is in an attribute."""
    attributes = getattr(owner, "__dict__", None)
    key = path.rpartition(".")[2]
    is_there = type(attributes) is dict and attributes.get(key, ABSENT) is child
    return Slot(path, vars(owner), key) if is_there else None


class Attributes:
    """What was in reach of `root` when this was made. A pass makes one as it begins."""

    def __init__(self, root: Any, *, sees_contents: bool = False) -> None:
        """With `sees_contents`, a glance also shows a change inside a small container or array."""
        self._mark = _contents if sees_contents else _identity
        self.has_workers = bool(getattr(root, "num_workers", 0))
        self._slots: list[Slot] = []
        self._generators: dict[str, Slot] = {}
        """Where one is, and where None stands, since many are made on first use."""
        self._unmade: dict[str, Any] = {}
        self.variables: dict[int, set[str]] = {}
        """The globals and the trainers' attributes that its functions read; see `Part`."""
        self.objects = {id(root)}
        """The ids of those that were met on a way that leads through no model and no trainer."""
        self.named: dict[str, Any] = {}
        """By path, the models, optimizers and trainers that the user's code in it refers to."""
        self.owners: dict[str, Any] = {}
        """Those whose method is such code, and with workers, those that only a library's code refers to."""
        seen = {id(root): root}
        known: set[tuple[int, Any]] = set()
        queue = deque([("data", root, True)])
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, is_settable = queue.popleft()
            variables, names = globals_of(value)
            if names and id(value) in self.objects:
                self.variables.setdefault(id(variables), set()).update(names)
            if isinstance(value, MethodType) and id(value) in self.objects:
                self._add_what_it_reads(f"{path}.__self__", value)
            for name, held, slot in children(path, value):
                child = referent_of(held)
                # A dict's items count only where the dict itself does, and not deep in a library.
                counts = is_settable if isinstance(value, dict | list | tuple) else slot is not None
                is_code = isinstance(child, ModuleType | type)
                if slot is not None and counts and not is_code and (id(slot.holder), slot.key) not in known:
                    known.add((id(slot.holder), slot.key))
                    self._slots.append(slot)
                if child is None and (place := slot or _attribute(name, value, child)) is not None:
                    self._generators[name] = place
                if type(child) in SCALARS:
                    continue
                is_data = id(value) in self.objects and not is_of_training(child)
                if id(value) in self.objects and not is_data:
                    self._add_of_training(name, child, is_users=counts)
                if id(child) in seen:
                    continue
                seen[id(child)] = child
                if is_data:
                    self.objects.add(id(child))
                if not isinstance(child, GENERATORS):
                    queue.append((name, child, counts))
                else:
                    place = slot or _attribute(name, value, child)
                    self._generators[name] = place or Slot(name, {name: child}, name)
        self._by_path = {slot.path: slot for slot in self._slots}
        self._caches: set[int] = set()
        """Holders in which drawing replaces an object. Their scalars may say which one it is, such as the
        number of the shard that is loaded, and so must not be set alone."""

    @property
    def part(self) -> Part:
        """Of the found state, what lies under the root."""
        return Part(self.objects, self.variables)

    def _add_of_training(self, path: str, value: Any, *, is_users: bool) -> None:
        """A library's collator may hold the model, but seldom reads more than its configuration."""
        if (call := users_call_of(value)) is not None:
            self._add_what_it_reads(path, call)
        if is_users:
            self.named[path] = value
        elif self.has_workers:
            self.owners[path] = value

    def _add_what_it_reads(self, path: str, method: MethodType) -> None:
        """Of its object, if that is a trainer or a model and so does not count as a whole."""
        owner = method.__self__
        if not is_of_training(owner) or isinstance(owner, dict | list):
            return
        names = attributes_read_by(method)
        if is_users_method(method):
            (self.named if isinstance(owner, nn.Module) else self.owners)[path] = owner
            for name in sorted(names & vars(owner).keys()):
                if leads_to_training(referent_of(vars(owner)[name])):
                    self.named[f"{path}.{name}"] = vars(owner)[name]
        holders: list[tuple[Any, dict[str, Any]]] = [(owner, vars(owner))]
        if isinstance(owner, nn.Module):
            holders.append((submodules_of(owner), submodules_of(owner)))
        for holder, members in holders:
            own = {name for name in names if not is_trained(members.get(name))}
            self.variables.setdefault(id(holder), set()).update(own)
            parts = map(members.get, own & members.keys())
            self.objects.update(id(each) for each in parts if not is_of_training(each))

    def glance(self) -> list[Any]:
        """Each slot's scalar, or the identity of its object. This runs twice for each batch."""
        values = [holder.get(key, ABSENT) for _, holder, key in self._slots]
        return [value if type(value) in SCALARS or value is ABSENT else self._mark(value) for value in values]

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
            slot.path: ENCODED_ABSENT if before[index] is ABSENT else codec.to_bytes(before[index])
            for index in self._differing(before, now)
            for slot in [self._slots[index]]
            if not isinstance(before[index], _Opaque | _Contents) and self.can_be_set(slot.path)
        }

    def can_be_set(self, path: str) -> bool:
        return id(self._by_path[path].holder) not in self._caches

    def values(self, paths: Any = None) -> Values:
        """Of these slots, or of all. Only small plain values are given."""
        slots = self._slots if paths is None else [self._by_path[p] for p in paths if p in self._by_path]
        pairs = ((slot.path, encoded(slot.holder.get(slot.key, ABSENT))) for slot in slots)
        return {path: data for path, data in pairs if data is not None}

    def restore(self, values: Values) -> None:
        for path, data in values.items():
            if (slot := self._by_path.get(path)) is not None:
                restore(slot, data)

    def digest(self) -> tuple[int, Values]:
        """Of every byte in the slots, however many. Only a recovery asks for it."""
        values = (slot.holder.get(slot.key) for slot in self._slots)
        in_memory = [unrepeated(value) for value in values if not isinstance(value, np.memmap)]
        return Checksum(in_memory, opens_objects=False).value(), self.generators()

    def generators(self) -> Values:
        found = ((path, holder.get(key)) for path, holder, key in self._generators.values())
        return {path: state_of(generator) for path, generator in found if is_seeded(generator)}

    def unmake_generators(self, paths: Iterable[str]) -> None:
        """The pass that is to be read again began without these, and its first batches may make them."""
        for path, holder, key in filter(None, map(self._generators.get, paths)):
            if is_seeded(holder.get(key)):
                self._unmade[path] = holder[key]
                holder[key] = None

    def restore_generators(self, states: Values) -> None:
        for path, state in states.items():
            if (slot := self._generators.get(path)) is not None:
                if slot.holder.get(slot.key) is None and path in self._unmade:
                    slot.holder[slot.key] = self._unmade.pop(path)
                if is_seeded(generator := slot.holder.get(slot.key)):
                    set_state(generator, state)


def _identity(value: Any) -> _Opaque | _Contents:
    return _Opaque(id(value))


def _contents(value: Any) -> _Opaque | _Contents:
    digest = 0
    with suppress(TypeError, RuntimeError):  # NumPy has no such type.
        if isinstance(value, Tensor | np.ndarray):
            digest = zlib.crc32(np.asarray(value).tobytes()) if is_small(value) else 0
        elif is_container(value) and len(value) <= MOST_ITEMS:
            digest = _hash_of(value)
    return _Contents(_Opaque(id(value)), digest)


def _hash_of(container: Any, depth: int = 0) -> int:
    """What has no hash counts by its identity, but for a few small containers."""
    items = tuple(container.items() if isinstance(container, dict) else container)
    with suppress(TypeError):
        return hash(items)
    if len(items) > _MOST_NESTED or depth > 2:
        return len(items)
    return hash(tuple(_mark_of(item, depth) for item in items))


def _mark_of(item: Any, depth: int) -> Any:
    if is_container(item) and len(item) <= MOST_ITEMS >> 6:
        return _hash_of(item, depth + 1)
    return item if type(item) in SCALARS else id(item)
