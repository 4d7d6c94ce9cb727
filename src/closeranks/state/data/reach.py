"""One step of the walk from `data=`: what an object leads to, and where the script might set that."""

import argparse
import dis
import sys
import weakref
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from multiprocessing.sharedctypes import Synchronized
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from closeranks._compat.loaders import LAST_SEED
from closeranks._util.imports import is_library
from closeranks.state.data.batches import SCALARS
from closeranks.state.discovery.liveness import nested_code
from closeranks.state.discovery.part import is_model, is_trained

_MOST_CHILDREN = 64


class Slot(NamedTuple):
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


class _Fields(dict[str, Any]):
    """An object's slots or properties, as a mapping."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self._owner, key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        object.__setattr__(self._owner, key, value)

    def pop(self, key: str, default: Any = None) -> Any:
        with suppress(AttributeError):
            object.__delattr__(self._owner, key)


def fields_of(path: str, value: Any) -> Iterator[Slot]:
    """The slots of an object of the user's, and the value that processes share."""
    if isinstance(value, Synchronized):
        yield Slot(f"{path}.value", _Fields(value), "value")
    for base in (base for base in type(value).__mro__ if "__slots__" in vars(base)):
        if _is_users(base.__module__):
            names = (name for name, each in vars(base).items() if type(each) is MemberDescriptorType)
            yield from (Slot(f"{path}.{name}", _Fields(value), name) for name in names)


def gradient_of(path: str, weight: Tensor) -> Slot:
    return Slot(f"{path}.grad", _Fields(weight), "grad")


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


def globals_of(value: Any) -> tuple[dict[str, Any], list[str]]:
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


def children(path: str, value: Any) -> Iterator[tuple[str, Any, Slot | None]]:
    """Each with its path, and with its slot if the script might set it."""
    variables, names = globals_of(value)
    for name in filter(variables.__contains__, names):
        yield f"{path}:{name}", variables[name], Slot(f"{path}:{name}", variables, name)
    yield from ((slot.path, slot.holder.get(slot.key), slot) for slot in fields_of(path, value))
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_CHILDREN:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(key) in SCALARS:
                    name = f"{path}[{key!r}]"
                    yield name, item, Slot(name, value, key) if isinstance(value, dict) else None
    elif isinstance(value, partial):
        yield from ((f"{path}.{name}", getattr(value, name), None) for name in ("func", "args", "keywords"))
    elif isinstance(value, MethodType):
        yield from ((f"{path}.{name}", getattr(value, name), None) for name in ("__self__", "__func__"))
    elif isinstance(value, FunctionType):
        if _is_users(value.__module__):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield f"{path}:{name}", _Cell(cell).get(name), Slot(f"{path}:{name}", _Cell(cell), name)
            yield from ((f"{path}:{each.__name__}", each, None) for each in _imported_by(value))
    elif isinstance(value, type):
        for base in value.__mro__:
            if _is_users(base.__module__):
                for name, member in vars(base).items():
                    whole = f"{base.__qualname__}.{name}"
                    if name != "__init__":
                        slot = Slot(whole, _Members(base), name) if _is_setting(name, member) else None
                        yield whole, member, slot
    elif not isinstance(value, ModuleType | Tensor) and type(getattr(value, "__dict__", None)) is dict:
        yield from _attributes(path, value)


def referent_of(value: Any) -> Any:
    """What a weak reference or a proxy stands for, or else the value itself."""
    if type(value) in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return value.__reduce_ex__.__self__
        return None
    return value() if type(value) is weakref.ReferenceType else value


def is_of_training(value: Any) -> bool:
    """As a trainer is, whose method may be the collate function."""
    if isinstance(value, DataLoader | Dataset | Sampler | ModuleType):
        return False
    attributes = getattr(value, "__dict__", None)
    return is_trained(value) or (type(attributes) is dict and any(map(is_trained, attributes.values())))


def leads_to_training(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(map(is_of_training, (value, *islice(items, _MOST_CHILDREN))))


def is_users_method(value: Any) -> bool:
    return isinstance(value, MethodType) and _is_users(getattr(value.__func__, "__module__", None))


def users_call_of(value: Any) -> MethodType | None:
    """What a call of it runs, if that is the user's code."""
    call = value.forward if isinstance(value, nn.Module) else getattr(type(value), "__call__", None)  # noqa: B004
    call = MethodType(call, value) if isinstance(call, FunctionType) else call
    return call if isinstance(call, MethodType) and is_users_method(call) else None


def attributes_read_by(method: MethodType) -> set[str]:
    """The names in its code, and in that of the user's other methods and properties that it may call."""
    names: set[str] = set()
    functions = [method.__func__]
    for function in functions:
        if isinstance(function, FunctionType) and _is_users(function.__module__):
            for instruction in ("LOAD_ATTR", "LOAD_METHOD"):
                fresh = set(_names_in(function.__code__, instruction)) - names
                names |= fresh
                members = (getattr(type(method.__self__), name, method) for name in fresh)
                functions += [getattr(member, "fget", member) for member in members]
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


def _attributes(path: str, value: Any) -> Iterator[tuple[str, Any, Slot | None]]:
    module = type(value).__module__
    if is_model(value) or module.startswith(("closeranks.", "logging", "threading", "multiprocessing")):
        return
    is_own = _is_users(module) or isinstance(value, argparse.Namespace | SimpleNamespace)
    has_settings = isinstance(value, Sampler | Dataset | nn.Module | LRScheduler)
    attributes = vars(value)
    for key, item in (attributes | dict.fromkeys(_not_yet_set(value))).items():
        if not (key == "_iterator" and isinstance(value, DataLoader)):
            is_slot = is_own or (has_settings and not key.startswith("_")) or key == LAST_SEED
            yield f"{path}.{key}", item, Slot(f"{path}.{key}", attributes, key) if is_slot else None
    yield "", type(value), None
