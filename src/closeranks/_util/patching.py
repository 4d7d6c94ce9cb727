"""Puts a value in the place of a module's or a class's attribute, for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_INHERITED = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """If another has wrapped `value` meanwhile, that stays. So `value` must pass calls on after the block."""
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            delattr(owner, name) if before is _INHERITED else setattr(owner, name, before)
