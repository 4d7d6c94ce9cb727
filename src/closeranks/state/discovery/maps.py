"""NumPy's memory maps. Other ranks may share their files, so those cannot go back.

One that the loop only reads is data, and one that it only writes is output. One that it reads back is state.
What goes through a plain array or a tensor over a map is not seen, but for the change in its bytes.
"""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

ADVICE = (
    "a memory map that the loop writes and reads, and its file cannot be put back. Keep it in an array, and "
    "save that. If no result depends on it, mark it with cr.transient."
)
VIEW_ADVICE = (
    "a plain array or a tensor over a memory map that the loop changes, and its file cannot be put back. To "
    "write only, use the np.memmap itself. Else keep it in an array, and save that. If no result depends on "
    "it, mark it with cr.transient."
)
_SUMMED_BYTES = 16 << 20
"""A larger map's change is told by the time of its file."""
_IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OF_LAYOUT = "shape", "ndim", "size", "may_share_memory", "shares_memory", "result_type", "can_cast"
_READING = "__getitem__", "copy", "astype", "tolist", "tobytes", "item", "dot", "take", "argmax", "argmin"


@dataclass
class _Map:
    file: str = ""
    addresses: range = range(0)
    first_stamp: int = 0
    reads: int = 0
    is_written: bool = False


_maps: "WeakKeyDictionary[Any, _Map]" = WeakKeyDictionary()
"""By the `mmap` that an array and its views share."""


def _use_of(array: Any) -> _Map:
    mapped = getattr(array, "_mmap", None)
    return (mapped is not None and _maps.get(mapped)) or _Map()


def _note_write(array: Any) -> None:
    use = _use_of(array)
    use.is_written = True
    use.reads -= getattr(array, "__dict__", {}).pop("_taken", 0)  # `rows[3][0][:] = 0` reads nothing.


def _noting(real: Callable[..., Any], *, reads: bool, writes: bool) -> Callable[..., Any]:
    @wraps(real)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        use = _use_of(self)
        if writes:
            _note_write(self)
        count = use.reads + reads
        result = real(self, *arguments, **options)
        use.reads = count  # NumPy assigns to a slice by taking it.
        if not writes and type(result) is np.memmap and result is not self:
            vars(result)["_taken"] = vars(self).pop("_taken", 0) + 1
        return result

    return call


def _note_call(inputs: Iterable[Any], outputs: Iterable[Any]) -> None:
    for each in outputs:
        if isinstance(each, np.memmap):
            _note_write(each)
    for each in inputs:
        for array in each if type(each) in (list, tuple) else [each]:
            if isinstance(array, np.memmap):
                _use_of(array).reads += 1


@cache
def _watch_maps() -> None:
    real_wrap: Any = np.memmap.__array_wrap__
    real_function = np.memmap.__array_function__

    def after_ufunc(self: Any, result: Any, context: Any = None, *more: Any) -> Any:
        """A reduction has no context."""
        count, operands = (context[0].nin, context[1]) if context else (1, [self])
        _note_call(operands[:count], operands[count:])
        return real_wrap(self, result, context, *more)

    def function(self: Any, func: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = func.__name__
        if not name.endswith("_like") and name not in _OF_LAYOUT:
            written = int(name in ("copyto", "put", "place", "putmask", "put_along_axis"))
            _note_call(arguments[written:], [*arguments[:written], options.get("out")])
        return real_function(self, func, types, arguments, options)

    np.memmap.__array_wrap__ = after_ufunc  # type: ignore[method-assign, assignment]
    np.memmap.__array_function__ = function  # type: ignore[method-assign, assignment]
    calls = dict.fromkeys(_READING, (True, False))
    calls |= dict.fromkeys(("__setitem__", "fill"), (False, True))
    calls |= {f"__i{name}__": (True, True) for name in _IN_PLACE}
    for name, (reads, writes) in calls.items():
        setattr(np.memmap, name, _noting(getattr(np.memmap, name), reads=reads, writes=writes))


def place_of_map(array: Any) -> bool:
    if not array.flags.writeable or getattr(array, "_mmap", None) is None:
        return False
    _watch_maps()
    use = _watched(array)
    if not use.is_written:
        return use.reads > 0 and _is_changed(array._mmap, use)
    return use.reads > 0 or array.mode == "c"


def _stamp(mapped: Any, file: str) -> int:
    try:
        return zlib.crc32(mapped) if len(mapped) <= _SUMMED_BYTES else Path(file).stat().st_mtime_ns
    except (OSError, ValueError):  # It is removed, or closed.
        return 0


def _watched(array: Any) -> _Map:
    mapped = array._mmap
    if mapped not in _maps:
        if len(mapped) > _SUMMED_BYTES:
            mapped.flush()  # Only the first write to a clean page sets the time.
        file = str(array.filename)
        start = np.frombuffer(mapped, np.uint8).ctypes.data
        _maps[mapped] = _Map(file, range(start, start + len(mapped)), _stamp(mapped, file))
    return _maps[mapped]


def _is_changed(mapped: Any, use: _Map) -> bool:
    return use.is_written or _stamp(mapped, use.file) not in (0, use.first_stamp)


def is_changed_under(view: Any) -> bool:
    """Whether a plain array or a tensor is over a map that has changed, or shares a file of its own."""
    if isinstance(view, np.ndarray):
        if isinstance(view.base, np.memmap) and view.base.flags.writeable and view.base._mmap is not None:  # type: ignore[attr-defined]
            _watch_maps()
            _watched(view.base)
        address = view.ctypes.data if _maps else 0
    elif type(view) is not torch.Tensor or not view.is_cpu or view.layout is not torch.strided:
        return False
    elif view.is_shared() and view.untyped_storage().filename is not None:
        return True
    else:
        address = view.data_ptr()
    return bool(_maps) and any(
        address in use.addresses and _is_changed(mapped, use) for mapped, use in list(_maps.items())
    )


def is_output(array: Any) -> bool:
    """Whether it is a whole map, through which the script can write to a file that is still there."""
    if type(array) is not np.memmap or array.mode not in ("r+", "w+") or array.base is not array._mmap:  # type: ignore[attr-defined]
        return False
    return array.filename is not None and Path(array.filename).exists()


def output_under(array: Any) -> Any:
    """The map for which `is_output` holds and of which this is a view, if any."""
    while isinstance(array := array.base, np.ndarray):
        if is_output(array):
            return array
    return None


def as_part_of(whole: Any, view: Any) -> Any:
    part = view.view(np.memmap)
    vars(part).update({name: vars(whole)[name] for name in ("_mmap", "filename", "offset", "mode")})
    return part


@cache
def watch() -> None:
    """From the first loop on. The walk finds the maps of the set-up."""
    real = np.memmap.__new__

    @wraps(real)
    def mapping(*arguments: Any, **options: Any) -> Any:
        array = real(*arguments, **options)
        place_of_map(array)
        return array

    np.memmap.__new__ = staticmethod(mapping)  # type: ignore[method-assign]
