"""What the script's loops do to databases and the like: which tables they read, and which they write."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from traceback import walk_stack
from typing import Any

from closeranks._util.imports import is_library

_ON_THE_WAY = ("closeranks.files.", "closeranks._util.imports.", "collections.abc.", "pandas.", "shelve.")


@dataclass
class Tables:
    """Of one file. A store without tables has one, with no name."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    may_roll_back: bool = False

    @property
    def is_read_back(self) -> bool:
        return not self.read.isdisjoint(self.written)


@dataclass
class Watch:
    """Whoever finds the loop's state fills this in."""

    boundaries: int = 0
    """How many it has looked at. None, in a first set-up."""
    tables_of: Callable[[int, str], Tables | None] = lambda owner, path: Tables()
    """By the id of a connection or the like, and its path. None if no result depends on that one."""
    as_at_first: Callable[[Callable[[], Any]], Any] = lambda read: read()
    """In a set-up, what the seat's first holder read at this line. `Readings` gives this one."""


watch = Watch()


def databases() -> Any:
    """That module. If sqlite3 comes in first, its hook does not meet one that is half imported."""
    import_module("sqlite3")
    return import_module("closeranks.files.databases")


def is_scripts() -> bool:
    """Of this call on a store. A tracker's library reads its own tables back, and never goes back itself."""
    for frame, _ in walk_stack(sys._getframe(1)):
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(_ON_THE_WAY):
            return not module.startswith("closeranks.") and not is_library(frame.f_code.co_filename)
    return False
