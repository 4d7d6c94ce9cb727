"""Tensors that a pass's first workers saw otherwise, and that could not be put back for the new ones.

Most data never reads them. So a new worker watches them, and only one that does read stops the job.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor

from closeranks._compat.internals import call_plainly

_stale: dict[int, tuple[str, Tensor]] = {}
"""By id. A worker inherits it as it is forked."""
_read: list[str] = []
_WITHOUT_VALUES = frozenset(
    {"device", "dtype", "shape", "ndim", "layout", "is_cpu", "is_cuda", "is_meta", "requires_grad"}
    | {"size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__"}
)


@contextmanager
def for_new_workers(tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """By name."""
    _stale.update({id(tensor): (name, tensor) for name, tensor in tensors.items()})
    try:
        yield
    finally:
        _stale.clear()


def _names_in(value: Any) -> Iterator[str]:
    if id(value) in _stale:
        yield _stale[id(value)][0]
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names_in(item)


@cache
def _watching(kind: type[Tensor]) -> type[Tensor]:
    def intercept(
        cls: Any, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        named = function.__self__ if function.__name__ == "__get__" else function  # type: ignore[attr-defined]
        if getattr(named, "__name__", "") not in _WITHOUT_VALUES:
            _read.extend(_names_in([args, list(kwargs.values())]))
        return call_plainly(function, args, kwargs)

    return type(kind.__name__, (kind,), {"__torch_function__": classmethod(intercept)})


def watch() -> None:
    """Call this as a worker starts."""
    for _, tensor in _stale.values():
        tensor.__class__ = _watching(type(tensor))


def problem() -> str:
    """In a worker. It is not raised where it happens, since a data set may skip a sample that raises."""
    if not _read:
        return ""
    return (
        f"data= cannot be replayed: a worker has read `{_read[0]}`, which the loop has changed in this pass, "
        "and of which there is no copy from its start: either it did not fit, or the data's own code does "
        "not name its model or optimizer. Read it in the step, and not in a worker."
    )
