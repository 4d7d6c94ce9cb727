"""Which facets an object has, by its type and the package that this comes from."""

import contextlib
import inspect
import io
import logging
import mmap
import queue
import random
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from itertools import count
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.optim import Optimizer

from closeranks._compat import cpython, internals
from closeranks.state.discovery import facets, iterators, plumbing, queues, services, tables, values
from closeranks.state.discovery.facets import Facet, Shape
from closeranks.state.discovery.roots import Root
from closeranks.state.discovery.scope import Reach, Scope

_CACHED = type(cache(abs))
_STACK_ADVICE = (
    "an ExitStack that the loop adds to or closes, and what it has yet to close cannot be restored. Enter "
    "that anew in each step that needs it. If no result depends on it, mark it with cr.transient."
)
_SERVICE_TYPES = (
    BaseException,
    TracebackType,
    FrameType,
    CodeType,
    memoryview,
    io.IOBase,
    weakref.finalize,
    weakref.WeakSet,
    contextlib.ExitStack,
    contextlib.redirect_stdout,
    contextlib.redirect_stderr,
    contextlib._GeneratorContextManager,
    values.StandIn,
)


class Facets:
    """Which facets an object has. It is decided once for each type."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._of_types: dict[type, tuple[Facet, ...]] = {}
        self._services: dict[type, bool] = {}
        self._may_serve: set[type] = set()

    def is_users(self, module: Any) -> bool:
        return self._scope.of_module(module) in (Reach.OWN, Reach.INSTALLED)

    def of(self, value: Any) -> tuple[Facet, ...]:
        kind = type(value)
        if kind is FunctionType:
            if self._scope.of_globals(value.__globals__) in (Reach.OWN, Reach.INSTALLED):
                return facets.CLOSURE, facets.DEFAULTS, facets.ATTRIBUTES
            return facets.OF_WRAPPER
        if issubclass(kind, type):
            is_users = value.__flags__ & facets.HEAP_TYPE and self.is_users(value.__module__)
            return (facets.CLASS,) if is_users else ()
        if kind is _CACHED and self._scope.of_module(value.__module__) is Reach.OWN:
            return facets.ATTRIBUTES, facets.CACHE
        if kind is count:
            return (facets.PLACE,) if cpython.count_of(value) is None else (facets.COUNT,)
        if kind is np.ndarray and isinstance(value.base, np.memmap):
            return (facets.OVER_A_MAP,)
        found = self._of_types.get(kind)
        if found is None:
            found = self._of_types[kind] = self._of_type(kind)
        return () if kind in self._may_serve and self.is_service(value) else found

    def of_made(self, value: Any) -> list[Facet]:
        """Those that are filled in an object that the loop made. Its recipe gives the rest."""
        found = (facets.DEFAULTS, facets.ATTRIBUTES) if type(value) is FunctionType else self.of(value)
        if plumbing.is_only_made(value) or facets.OFFSET in found:
            return []
        if type(value) is OrderedDict:  # A state dict has its layers' versions in an attribute.
            found = (*found, facets.ATTRIBUTES)
        return [facet for facet in found if facet.write is not None and facet is not facets.TYPE]

    def is_service(self, value: Any) -> bool:
        """Whether it is a logger, a thread, a process group or the like."""
        kind = type(value)
        if self._is_service_type(kind):
            return True
        if self._scope.of_module(kind.__module__) is not Reach.INSTALLED or not kind.__dictoffset__:
            return False
        if isinstance(value, nn.Module | Optimizer) or hasattr(kind, "state_dict"):
            return False
        holds = {type(item).__name__ for item in facets.attributes_of(value).values()}
        return bool(holds & {"Thread", "socket", "SSLSocket", "Popen"})

    def _is_service_type(self, kind: type) -> bool:
        if kind not in self._services:
            is_service = any(self._is_service_base(base, kind) for base in kind.__mro__)
            is_state = issubclass(kind, nn.Module | Optimizer | Tensor | torch.Generator | tuple | Root)
            is_state = is_state or any("state_dict" in vars(base) for base in kind.__mro__)
            is_state = is_state or (kind in facets.FIXED and kind is not mmap.mmap)
            is_state = is_state or kind.__module__.startswith("closeranks.integrations")
            is_state = is_state or _is_compressor(kind)
            self._services[kind] = not is_state and (is_service or issubclass(kind, _SERVICE_TYPES))
        return self._services[kind]

    def _is_service_base(self, base: type, kind: type) -> bool:
        """A class that derives from a thread or a progress bar is one. That does not go for an interface."""
        if self._scope.of_module(base.__module__) is not Reach.SERVICE:
            return False
        is_interface = inspect.isabstract(base) or base.__module__.startswith(
            ("typing", "torch.", "closeranks.")
        )
        is_writer = base.__module__.startswith(
            ("torch.utils.tensorboard", "torch.profiler", "torch.distributed.distributed_c10d")
        )
        return base is kind or is_writer or not is_interface

    def _of_service(self, kind: type) -> Iterator[Facet]:
        """What the script's own class adds to a logger is state, and so are a few of the libraries' parts."""
        bases = {(base.__module__, base.__name__) for base in kind.__mro__}
        own = [base for base in kind.__mro__ if self._scope.of_module(base.__module__) is Reach.OWN]
        if issubclass(kind, threading.local):
            yield facets.THREAD_LOCAL
        elif services.is_c_numbers(kind):
            yield facets.C_NUMBERS
        elif ("multiprocessing.sharedctypes", "SynchronizedBase") in bases:
            yield facets.fields("_obj")
        elif queues.is_queue(kind):
            yield from facets.QUEUE
        elif issubclass(kind, queues.OF_PROCESSES):
            yield facets.QUEUE_OF_PROCESSES
        elif issubclass(kind, contextlib.ExitStack):
            yield Facet("entered", Shape.SEQUENCE, self._entered_in, self._enter)
            yield Facet("place", Shape.VALUE, self._exits_of, refusal=_STACK_ADVICE)
        elif ("multiprocessing.pool", "IMapIterator") in bases:
            yield facets.RESULTS
        elif issubclass(kind, threading.Thread):
            yield from [facets.QUEUES_OF_THREAD] if own or hasattr(kind, "__next__") else []
            yield from [facets.THREAD] if own else []
        elif not bases.isdisjoint({("zipfile", "ZipFile"), ("tarfile", "TarFile")}):
            yield facets.ARCHIVE
        elif kind is logging.FileHandler:
            yield facets.HANDLER
        elif kind is threading.Event:
            yield facets.EVENT
        elif kind is queue.SimpleQueue:
            yield facets.SIMPLE_QUEUE
        elif ("sqlite3", "Connection") in bases:
            yield from facets.DATABASE
        elif ("sqlite3", "Cursor") in bases:
            yield from facets.CURSOR
        elif own and kind.__dictoffset__:
            names = services.assigned_in(own)
            yield facets.some_attributes(
                lambda value: {
                    name: item for name, item in list(facets.attributes_of(value).items()) if name in names
                },
                facets.attributes_of,
            )
        if ("tqdm.std", "tqdm") in bases:
            yield facets.PROGRESS

    def _manager_of(self, call: Any) -> Any:
        """The file, or the script's own object, that an ExitStack's callback leaves. Those can be stored."""
        owner = call.__self__ if isinstance(call, MethodType) and call.__name__ == "__exit__" else None
        if isinstance(owner, io.TextIOWrapper | io.BufferedWriter):
            return owner if isinstance(getattr(owner, "name", None), str) else None
        return owner if self.is_users(type(owner).__module__) and not self.is_service(owner) else None

    def _entered_in(self, stack: Any) -> list[Any]:
        managers = (self._manager_of(call) for _, call in list(stack._exit_callbacks))
        return [each for each in managers if each is not None]

    def _enter(self, stack: Any, wanted: list[Any]) -> None:
        """What they did as they were entered is state, which comes back by itself."""
        missing = {id(each): each for each in wanted if each is not None}
        for entry in list(stack._exit_callbacks):
            manager = self._manager_of(entry[1])
            if manager is not None and missing.pop(id(manager), None) is None:
                stack._exit_callbacks.remove(entry)
        for manager in missing.values():
            stack.push(manager)

    def _exits_of(self, stack: Any) -> list[int]:
        """The ids of what else it has yet to call, but for what only ends a profiler or the like."""
        calls = [call for _, call in list(stack._exit_callbacks) if self._manager_of(call) is None]
        return [id(call) for call in calls if not self._closes_service(call)]

    def _closes_service(self, call: Any) -> bool:
        call = call if isinstance(call, MethodType) else getattr(call, "__wrapped__", call)
        owner = getattr(call, "__self__", None)
        if isinstance(owner, contextlib._GeneratorContextManager):
            frame = getattr(owner.gen, "gi_frame", None)
            return frame is None or self._scope.of_globals(frame.f_globals) is Reach.SERVICE
        if owner is None or isinstance(owner, ModuleType):
            return self._scope.of_module(getattr(call, "__module__", None)) is Reach.SERVICE
        return self.is_service(owner)

    def _of_type(self, kind: type) -> tuple[Facet, ...]:
        if issubclass(kind, Root):
            return (facets.ROOT,)
        if kind in facets.FIXED:
            return facets.FIXED[kind]
        if issubclass(kind, io.IOBase):
            return facets.OFFSET, facets.ARCHIVE
        if issubclass(kind, internals.LoaderIterator):
            return (facets.PLACE,)
        if kind.__module__ == "_csv" and iterators.is_opaque(kind):
            return (facets.SOURCES,)
        if tables.is_table(kind):
            return facets.TABLE
        if tables.is_part_of_table(kind):
            return ()
        if values.is_value(kind) or issubclass(kind, ModuleType | random.SystemRandom):
            return ()
        if self._is_service_type(kind):
            return tuple(self._of_service(kind))
        if _is_compressor(kind):
            return (facets.COMPRESSOR,)
        if iterators.is_opaque(kind):
            return facets.PLACE, facets.SOURCES
        if kind.__module__ in ("_hashlib", "_blake2", "_sha3", "xxhash") and hasattr(kind, "hexdigest"):
            return (facets.DIGEST,)
        if issubclass(kind, UninitializedParameter | UninitializedBuffer):
            return (facets.LAZY,)
        if issubclass(kind, Tensor):
            return facets.AUTOGRAD, facets.ATTRIBUTES
        if issubclass(kind, Optimizer) and self._scope.of_module(kind.step.__module__) is Reach.SERVICE:
            return (facets.fields("param_groups", is_constant=False),)  # The rest is its state dict's affair.
        if self._scope.of_module(kind.__module__) is Reach.INSTALLED:
            self._may_serve.add(kind)
        base = facets.native_base(kind)
        is_native = base not in facets.BASES and self.is_users(base.__module__)
        return (*facets.of_contents(kind), *facets.of_members(kind), *([facets.PICKLED] if is_native else []))


def _is_compressor(kind: type) -> bool:
    return kind.__module__ in ("zlib", "_bz2", "_lzma") and "ompress" in kind.__name__
