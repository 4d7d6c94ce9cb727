"""The handlers of `logging` that do more than append to one file."""

import os
import weakref
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from closeranks.files import journal, logs
from closeranks.files.diversion import current, undiverted

_buffers: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Each `MemoryHandler` that passes on all that it is given."""


def pass_on_buffers() -> None:
    """A replacement will not log the lines from before its snapshot again."""
    for handler in list(_buffers):
        handler.flush()


def empty_buffers() -> None:
    """Their lines will be logged again, or have been before."""
    for handler in list(_buffers):
        with handler.lock:
            if handler.target is not None:
                handler.buffer.clear()


def _rolling_over(real: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(real)
    def roll_over(self: Any) -> None:
        if current() is not None:
            return
        entries = journal.active()
        with undiverted():
            log = logs.if_ours_alone(self.baseFilename)
            if entries is not None and log is not None:
                entries.rolling(self.baseFilename, log.start, is_new=log.is_new)
        with journal.for_library(is_on=log is not None):
            real(self)

    return roll_over


def guard(module: ModuleType) -> None:
    kind = module.MemoryHandler
    real = kind.__init__

    @wraps(real)
    def making(self: Any, *arguments: Any, **options: Any) -> None:
        real(self, *arguments, **options)
        if type(self).flush is kind.flush:
            _buffers.add(self)

    kind.__init__ = making
    for rotating in (module.RotatingFileHandler, module.TimedRotatingFileHandler):
        rotating.doRollover = _rolling_over(rotating.doRollover)


os.register_at_fork(after_in_child=_buffers.clear)
