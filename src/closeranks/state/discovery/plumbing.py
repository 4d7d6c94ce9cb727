"""Plumbing that the loop has made and kept, and that a newcomer can make again from a few arguments.

A stand-in would drop the lines, the rows or the work that it is given.
"""

import contextlib
import csv
import gc
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib import import_module
from logging.handlers import MemoryHandler, RotatingFileHandler
from multiprocessing import active_children, get_context
from multiprocessing.pool import Pool, ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from numpy import load
from numpy.lib.npyio import NpzFile

from closeranks.files import shelves, usage
from closeranks.state.discovery import loggers, prefetchers, queues, stores, threads

_DIALECT = "delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting"
_ROWS = "fieldnames", "restval", "extrasaction", "writer"
_Arguments = list[Any] | None


class _Kind(NamedTuple):
    describe: Callable[[Any], _Arguments]
    """None if this one cannot be made again."""
    make: Callable[..., Any]
    is_filled: bool = False
    """Whether it holds state, which its facets give it."""


def _of_queue(waiting: Any) -> _Arguments:
    """An empty one may be for a thread that has just begun, and that a newcomer would lack."""
    if type(waiting) is queue.SimpleQueue:
        return None if threads.may_run_for_script() else []
    if waiting.empty() and threads.may_run_for_script():
        return None
    return [waiting.maxsize] if queues.is_container(waiting) else None


def _of_event(event: threading.Event) -> _Arguments:
    is_unused = threads.is_mains_alone(event) and not threads.may_run_for_script()
    return [] if threads.flag_of(event) or is_unused else None


def _of_csv_writer(writer: Any) -> _Arguments:
    files = [part.__self__ for part in gc.get_referents(writer) if getattr(part, "__name__", "") == "write"]
    is_open = files and not getattr(files[0], "closed", False)
    return [files[0], *(getattr(writer.dialect, name) for name in _DIALECT)] if is_open else None


def _dict_writer(*values: Any) -> Any:
    writer = object.__new__(csv.DictWriter)
    vars(writer).update(zip(_ROWS, values, strict=True))
    return writer


def _memory_handler(level: int, *arguments: Any) -> MemoryHandler:
    handler = MemoryHandler(*arguments)
    handler.setLevel(level)
    return handler


def _of_connection(connection: Any) -> _Arguments:
    path = usage.databases().path_of(connection)
    has_rows = connection.row_factory is sys.modules["sqlite3"].Row
    if not path or not Path(path).exists() or not (has_rows or connection.row_factory is None):
        return None
    return [path, connection.isolation_level, has_rows]


def _connection(path: str, isolation_level: Any, has_rows: bool) -> Any:
    sqlite3 = import_module("sqlite3")
    connection = usage.databases().connect(path, 60, isolation_level=isolation_level, check_same_thread=False)
    connection.row_factory = sqlite3.Row if has_rows else None
    return connection


def _of_shelf(shelf: Any) -> _Arguments:
    return [path, shelf._protocol, shelf.writeback] if (path := shelves.path_of(shelf)) else None


def _of_arrays(arrays: Any) -> _Arguments:
    """What `np.load` returns for an `.npz` file, which it reads an array at a time."""
    path = getattr(arrays.fid, "name", None)
    return [path, arrays.allow_pickle] if isinstance(path, str) and Path(path).exists() else None


def _of_executor(executor: Any) -> _Arguments:
    """In Python 3.14 a thread pool's initializer is out of sight, so that one counts as having one."""
    if getattr(executor, "_initializer", True) or vars(executor).get("_shutdown"):
        return None
    if (context := vars(executor).get("_mp_context")) is None:
        return [executor._max_workers]
    return None if executor._shutdown_thread else [executor._max_workers, context.get_start_method()]


def _of_pool(pool: Any) -> _Arguments:
    is_plain = pool._initializer is None and pool._state == "RUN"
    return [pool._processes, pool._ctx.get_start_method()] if is_plain else None


_KINDS = {
    **{
        f"queue.{kind.__name__}": _Kind(_of_queue, kind, is_filled=True)
        for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue)
    },
    "_queue.SimpleQueue": _Kind(_of_queue, queue.SimpleQueue, is_filled=True),
    "threading.Event": _Kind(_of_event, threading.Event, is_filled=True),
    "_thread._local": _Kind(lambda _: [], threading.local, is_filled=True),
    "contextlib.ExitStack": _Kind(lambda _: [], contextlib.ExitStack, is_filled=True),
    "_csv.writer": _Kind(
        _of_csv_writer, lambda file, *values: csv.writer(file, **dict(zip(_DIALECT, values, strict=True)))
    ),
    "csv.DictWriter": _Kind(
        lambda rows: [list(rows.fieldnames), *(getattr(rows, name) for name in _ROWS[1:])], _dict_writer
    ),
    **{
        f"{kind.__module__}.{kind.__name__}": _Kind(loggers.of_handler, partial(loggers.handler_from, kind))
        for kind in (logging.FileHandler, RotatingFileHandler, logging.StreamHandler)
    },
    "logging.handlers.MemoryHandler": _Kind(
        lambda lines: [lines.level, lines.capacity, lines.flushLevel, lines.target, lines.flushOnClose],
        _memory_handler,
    ),
    f"{NpzFile.__module__}.NpzFile": _Kind(
        _of_arrays, lambda path, may_unpickle: load(path, None, may_unpickle)
    ),
    "sqlite3.Connection": _Kind(_of_connection, _connection),
    "sqlite3.Cursor": _Kind(
        lambda cursor: _of_connection(cursor.connection) and [cursor.connection], lambda db: db.cursor()
    ),
    "shelve.DbfilenameShelf": _Kind(
        _of_shelf, lambda path, *options: import_module("shelve").open(path, "c", *options)
    ),
    "torch.utils.tensorboard.writer.SummaryWriter": _Kind(
        lambda writer: [os.fspath(writer.log_dir)],
        lambda folder: import_module("torch.utils.tensorboard").SummaryWriter(folder),
    ),
    "concurrent.futures.thread.ThreadPoolExecutor": _Kind(_of_executor, ThreadPoolExecutor),
    "concurrent.futures.process.ProcessPoolExecutor": _Kind(
        _of_executor, lambda size, method: ProcessPoolExecutor(size, get_context(method))
    ),
    "multiprocessing.pool.Pool": _Kind(_of_pool, lambda size, method: get_context(method).Pool(size)),
    "multiprocessing.pool.ThreadPool": _Kind(_of_pool, lambda size, _: ThreadPool(size)),
}


def name_of(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def arguments_of(value: Any) -> _Arguments:
    kind = _KINDS.get(name_of(value))
    return None if kind is None else kind.describe(value)


def is_only_made(value: Any) -> bool:
    """Whether its arguments are all that there is to it."""
    kind = _KINDS.get(name_of(value))
    return kind is not None and not kind.is_filled and not stores.is_in_memory(value)


def made(name: str, arguments: list[Any], live: Any) -> Any:
    """`live` serves if it is such a one, since something that is not walked may hold it too."""
    kind = _KINDS[name]
    if name_of(live) == name and (kind.is_filled or kind.describe(live) == arguments):
        return live
    return kind.make(*arguments)


def takes_work(value: Any) -> bool:
    """Whether it hands what it is given to a thread or a process."""
    return isinstance(value, (Executor, Pool, queue.Queue, queue.SimpleQueue, *queues.OF_PROCESSES))


def is_served(value: Any) -> bool:
    """Of one that takes work and cannot be made again: whether a thread or a process is there to do it."""
    if isinstance(value, Executor | Pool):
        parts = vars(value)
        is_over = (
            parts.get("_shutdown") or parts.get("_shutdown_thread") or parts.get("_state", "RUN") != "RUN"
        )
        return not is_over and parts.get("_initializer") is not None
    if isinstance(value, queue.Queue):
        return queues.has_taker(value)
    if isinstance(value, queue.SimpleQueue):
        return prefetchers.is_used_by_a_thread(value)
    return bool(active_children()) and not (vars(value).get("_closed") or getattr(value, "closed", False))
