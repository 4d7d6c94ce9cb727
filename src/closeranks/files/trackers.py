"""TensorBoard's event files. Its own thread writes them, which is past a diversion's reach.

Made-up values are kept out of them, and each is cut back as a log is. The library's own way, a `START` event,
purges by one step number, and a script's tags may each count in another unit.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from types import ModuleType
from typing import Any

from closeranks._util.imports import after_import
from closeranks.files import journal, logs
from closeranks.files.diversion import Purpose, current, undiverted

_is_muted = False
_unflushed: set[Any] = set()
os.register_at_fork(after_in_child=_unflushed.clear)


@contextmanager
def muted() -> Iterator[None]:
    """For code that has logged its values before, and now runs with other weights."""
    global _is_muted
    _is_muted = True
    try:
        yield
    finally:
        _is_muted = False


def flush() -> None:
    while _unflushed:
        with suppress(OSError):  # It is closed.
            _unflushed.pop().flush()


def _track(writer: Any) -> None:
    """TensorFlow's own writer keeps its place in the file, so only the pure one can be cut back."""
    events = writer.event_writer
    _unflushed.add(events)
    if "tensorflow_stub" not in type(getattr(events, "_general_file_writer", None)).__module__:
        return
    path = os.path.abspath(events._file_name)
    with undiverted(), suppress(OSError):
        if "_closeranks_log" not in vars(events):
            events._closeranks_log = logs.track(path, os.path.getsize(path), is_appended=True, is_new=False)
            events._closeranks_log.has_one_writer = True
    log = vars(events).get("_closeranks_log")
    if log is not None and not log.is_marked and (entries := journal.active()) is not None:
        with undiverted():
            entries.grew(path, log.start, -1, is_new=False)


def _guard(module: ModuleType) -> None:
    real = module.FileWriter.add_event

    @wraps(real)
    def add_event(self: Any, *args: Any, **kwargs: Any) -> None:
        diversion = current()
        if not _is_muted and (diversion is None or diversion.purpose is Purpose.SET_UP):
            _track(self)
            real(self, *args, **kwargs)

    module.FileWriter.add_event = add_event


def install() -> None:
    after_import("torch.utils.tensorboard.writer", _guard)
