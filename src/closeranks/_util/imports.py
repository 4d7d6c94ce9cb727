"""Whose a module is, and changing one as soon as somebody imports it, without importing it."""

import csv
import ctypes
import gc
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_SITES = tuple(sysconfig.get_path(name) + "/" for name in ("purelib", "platlib"))
_NOT_FILES_OF_THE_USER = sysconfig.get_path("stdlib") + "/", "<"


def _is_in_site(path: str) -> bool:
    return path.startswith(_SITES) or "/site-packages/" in path or "/dist-packages/" in path


def packages_in(folder: str) -> Iterator[str]:
    """How the paths begin of what `pip install --target` has put there, maybe beside the user's own files."""
    for record in Path(folder).glob("*.dist-info/RECORD"):
        for file, *_digest in filter(
            None, csv.reader(record.read_text(errors="surrogateescape").splitlines())
        ):
            top, slash, _ = file.partition("/")
            if top.isidentifier() or top.endswith((".py", ".so")):
                yield f"{Path(folder, top).absolute()}{slash}"


_TARGETS = tuple({start for each in sys.path if not _is_in_site(f"{each}/") for start in packages_in(each)})


def is_installed(path: str) -> bool:
    """A package that is installed as editable is not: it is the user's checkout."""
    return _is_in_site(path) or path.startswith(_TARGETS)


def is_library(path: str) -> bool:
    """Whether the file is installed or generated, and so not the user's."""
    return path.startswith(_NOT_FILES_OF_THE_USER) or is_installed(path)


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self.waiting[name])  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, callbacks: list[Callable[[ModuleType], None]]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._callbacks = callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._callbacks:
            callback(module)


_finder = _Finder()


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with the module once it has run, or now if it has."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.waiting.setdefault(name, []).append(callback)


class Replacement:
    """Stands in for a function of a module. Like a built-in one, it does not bind when a class holds it.

    It equals the original, so that `os.stat in os.supports_fd` still holds, and pickles by name.
    """

    def __init__(self, module: ModuleType, name: str, call: Callable[..., Any]) -> None:
        self.__wrapped__ = getattr(module, name)
        self.__name__ = self.__qualname__ = name
        self.__module__ = module.__name__
        self.__doc__ = self.__wrapped__.__doc__
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        """The script may still hold one that its module no longer has."""
        if getattr(sys.modules[self.__module__], self.__name__) is self:
            return self.__name__
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__name__}",)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def set_methods(kind: type, methods: dict[str, Any]) -> None:
    """Also on a type that is written in C, which refuses `setattr`. Its slots stay as they are."""
    (members,) = gc.get_referents(vars(kind))
    members.update(methods)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def replace_everywhere(replacements: Iterable[Replacement]) -> None:
    """Names that modules have already imported are replaced too."""
    by_id = {id(replacement.__wrapped__): replacement for replacement in replacements}
    for name, module in list(sys.modules.items()):
        # The import system calls `posix` and `_io`, and writes nothing but caches.
        if isinstance(module, ModuleType) and name not in ("posix", "_io"):
            names = object.__getattribute__(module, "__dict__")
            if not by_id.keys().isdisjoint(map(id, names.values())):
                for key, value in list(names.items()):
                    names[key] = by_id.get(id(value), value)
