"""Where the walk starts: the frames that run the loop, module globals, and torch's global switches."""

import gc
import inspect
import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import islice
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from closeranks._compat import cpython, internals
from closeranks.state.discovery import iterators
from closeranks.state.discovery.liveness import Position, position_of, study
from closeranks.state.discovery.scope import Reach, Scope

_CODE = (type, FunctionType, ModuleType)
_OUR_LOOP = tuple(f"closeranks.{package}." for package in ("state", "snapshot", "checkpoint", "training"))
_WRAPPERS = (enumerate, zip, islice)


class Root:
    """Named values that are no object's attributes. This kind is only read."""

    def __init__(self, name: str, label: str, values: Mapping[str, Any] | None = None) -> None:
        self.name = name
        """The same in every process that runs the script."""
        self.label = label
        """What a message puts before a variable's name."""
        self.values = values or {}
        self.frame: FrameType | None = None
        """The frame whose variables these are, during a capture or a restore."""

    def read(self) -> dict[str, Any]:
        return dict(self.values)

    def write(self, values: dict[str, Any]) -> None:
        pass

    @property
    def is_present(self) -> bool:
        return True


class Kept(Root):
    """Values of closeranks' own that go back with the script's."""

    values: dict[str, Any]

    def write(self, values: dict[str, Any]) -> None:
        self.values = values


_GENERATED = re.compile(r"(__|@|\.).*[^a-zA-Z]|__(compiled_fn|import)_.*|_\d+_c\d+")
"""The names of Python's own variables, of pytest's, and of those that Dynamo adds to a module."""


def _visible(variables: Mapping[str, Any]) -> dict[str, Any]:
    """What drives the loop is left out: were it held, `break` would not end the loop."""
    return {
        name: value
        for name, value in variables.items()
        if not (isinstance(name, str) and name.startswith(("_", "@", ".")) and _GENERATED.fullmatch(name))
        and not (hasattr(type(value), "__next__") and iterators.is_driving(value))
    }


class Globals(Root):
    def __init__(self, variables: dict[str, Any]) -> None:
        module = str(variables.get("__name__"))
        super().__init__(f"module {module}", "" if module == "__main__" else f"{module}.")
        self.variables = variables

    def read(self) -> dict[str, Any]:
        return _visible(dict(self.variables))

    def write(self, values: dict[str, Any]) -> None:
        for name in self.read().keys() - values.keys():
            del self.variables[name]
        self.variables.update(values)


class LateGlobals(Root):
    """Of the user's module that is first imported inside the loop. It has no baseline, so all is stored."""

    PREFIX = "late module "

    def __init__(self, module: str) -> None:
        super().__init__(self.PREFIX + module, f"{module}.")
        self.is_watched = False
        self._module = module

    def read(self) -> dict[str, Any]:
        if not self.is_watched or self._module not in sys.modules:
            return {}
        variables = _visible(vars(sys.modules[self._module]))
        data = {name: value for name, value in variables.items() if not isinstance(value, _CODE)}
        return data | {"__name__": self._module}

    def write(self, values: dict[str, Any]) -> None:
        if values:
            vars(import_module(self._module)).update(values)
            return
        del sys.modules[self._module]  # The step that imported it will do so again.
        package, _, name = self._module.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).pop(name, None)


class Locals(Root):
    def read(self) -> dict[str, Any]:
        return {} if self.frame is None else _visible(cpython.read_locals(self.frame))

    def write(self, values: dict[str, Any]) -> None:
        assert self.frame is not None
        variables = cpython.read_locals(self.frame)
        visible = _visible(variables)
        hidden = {name: value for name, value in variables.items() if name not in visible}
        cpython.write_locals(self.frame, values | hidden)

    @property
    def is_present(self) -> bool:
        return self.frame is not None


def users_frames(scope: Scope) -> Iterator[tuple[str, FrameType]]:
    """Those on this thread's stack, from the outermost, each with the name of its root."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if scope.of_globals(frame.f_globals) in (Reach.OWN, Reach.INSTALLED):
            frames.append(frame)
        elif frame.f_code.co_qualname == "Loop.run" and frame.f_globals["__name__"].startswith(_OUR_LOOP):
            frames.clear()  # The loop itself has called those, as it would a profiler's wrapper.
        frame = frame.f_back
    # Whatever ran the script is called `__main__` too.
    mains = [frame.f_globals for frame in frames if frame.f_globals.get("__name__") == "__main__"]
    frames = [frame for frame in frames if not any(frame.f_globals is main is not mains[0] for main in mains)]
    seen: Counter[str] = Counter()
    for frame in reversed(frames):
        module = frame.f_globals.get("__name__")
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            yield f"module {module}", frame
            continue
        name = f"function {module}.{frame.f_code.co_qualname}"
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} {seen[name]}", frame


def whole_numbers(frame: FrameType) -> Iterator[tuple[str, int]]:
    """Those of 63 bits in its variables, and in the parsed arguments among them."""
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    for name, value in list((cpython.read_locals(frame) if is_function else frame.f_globals).items()):
        is_parsed = type(value) in (Namespace, SimpleNamespace)
        named = {f"{name}.{key}": each for key, each in vars(value).items()} if is_parsed else {name: value}
        yield from (
            (key, each) for key, each in named.items() if type(each) is int and each.bit_length() < 64
        )


def look_ahead() -> None:
    """For a spare: the part of a first search that needs no set-up."""
    scope = Scope()
    scope.own_modules(set(sys.modules))
    for _, frame in users_frames(scope):
        study(frame.f_code)


def outer_for(scope: Scope) -> str:
    """The place of a `for` statement that takes an item for each step that it gets by `next`, if any."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_OUR_LOOP):
        frame = frame.f_back
    while frame is not None:
        position = Position.AT_HEAD
        if scope.of_globals(frame.f_globals) in (Reach.OWN, Reach.INSTALLED):
            position = position_of(frame.f_code, frame.f_lasti)
        if position is Position.IN_FOR:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if position is not Position.OUTSIDE and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
        frame = frame.f_back
    return ""


class Wrappers(Root):
    """`enumerate(job.steps())` and `zip(job.steps(), batches)`, which only a `for` statement holds."""

    def __init__(self) -> None:
        super().__init__("wrappers", "")
        self._are_there = False

    def look(self, names: set[str]) -> None:
        """`names` are those that the script's frames use. Finding the objects takes a search of the heap."""
        self._are_there = any(kind.__name__ in names for kind in _WRAPPERS)
        self._are_there = bool(self._find())

    def _find(self) -> list[Any]:
        if not self._are_there:
            return []
        found = [value for value in gc.get_objects() if type(value) in _WRAPPERS]
        return sorted(filter(iterators.is_driving, found), key=_depth)

    def read(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for wrapper in self._find():
            name = f"the {type(wrapper).__name__}{' ' * (_depth(wrapper) - 1)} around job.steps"
            if isinstance(wrapper, enumerate):
                values[name] = cpython.count_of(wrapper)
            elif isinstance(wrapper, islice):
                raise TypeError(
                    "islice around job.steps would count a repeated step twice. Give job.steps the number."
                )
            elif isinstance(wrapper, zip):
                sources = next(part for part in gc.get_referents(wrapper) if isinstance(part, tuple))
                for place, source in enumerate(sources):
                    if not iterators.is_driving(source):
                        values[f"argument {place + 1} of {name}"] = source
        return values

    def write(self, values: dict[str, Any]) -> None:
        for wrapper in self._find():
            name = f"the enumerate{' ' * (_depth(wrapper) - 1)} around job.steps"
            if isinstance(wrapper, enumerate) and name in values:
                cpython.set_count(wrapper, values[name])


def _depth(wrapper: Any) -> int:
    if type(wrapper) not in _WRAPPERS:
        return 0
    return 1 + max(map(_depth, filter(iterators.is_driving, iterators.sources_of(wrapper))))


def _attribute(path: str) -> internals.Switch:
    *owners, name = path.split(".")
    owner: Any = torch
    for part in owners:
        owner = getattr(owner, part)
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _switches(device_type: str) -> dict[str, internals.Switch]:
    cuda = torch.backends.cuda
    attributes = [
        f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    ]
    attributes += [
        f"backends.cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")
    ]
    attributes += ["backends.cuda.matmul.allow_fp16_accumulation", "backends.mkldnn.enabled"]
    switches: dict[str, internals.Switch] = {
        "set_grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
        "set_default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "set_num_threads": (torch.get_num_threads, torch.set_num_threads),
        "use_deterministic_algorithms": (
            torch.get_deterministic_debug_mode,
            torch.set_deterministic_debug_mode,
        ),
        "set_autocast_enabled": (
            partial(torch.is_autocast_enabled, device_type),
            partial(torch.set_autocast_enabled, device_type),
        ),
        "set_autocast_dtype": (
            partial(torch.get_autocast_dtype, device_type),
            partial(torch.set_autocast_dtype, device_type),
        ),
        "set_float32_matmul_precision": (
            torch.get_float32_matmul_precision,
            torch.set_float32_matmul_precision,
        ),
    }
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        switches[f"enable_{kind}_sdp"] = (
            getattr(cuda, f"{kind}_sdp_enabled"),
            getattr(cuda, f"enable_{kind}_sdp"),
        )
    return switches | {path: _attribute(path) for path in attributes} | internals.precision_switches()


class Switches(Root):
    def __init__(self, device_type: str) -> None:
        super().__init__("switches", "torch.")
        self._switches = _switches(device_type)
        self._hooks = internals.global_hooks()

    def read(self) -> dict[str, Any]:
        values = {name: _setting(get) for name, (get, _) in self._switches.items()}
        return values | self._hooks

    def write(self, values: dict[str, Any]) -> None:
        for name, (get, put) in self._switches.items():
            if values.get(name) is not None and values[name] != _setting(get):
                put(values[name])


def _setting(get: Callable[[], Any]) -> Any:
    with suppress(RuntimeError):  # torch will not read an old TF32 switch once a new one has been set.
        return get()
    return None
