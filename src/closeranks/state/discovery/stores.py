"""Databases, shelves, HDF5 files and archives, as state.

One that the loop only reads is data, and one that it only writes is output. One that it reads back is state,
which is refused: other ranks may share the file, and its undo log is lost with the host.
"""

import io
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from glob import escape
from pathlib import Path
from typing import Any

from closeranks.files import hdf5, lmdb_stores, shelves, usage
from closeranks.state.discovery.scope import marked

_MARK = "If no result depends on it, mark it with cr.transient."
DATABASE_ADVICE = (
    "a database with a table that the loop writes and reads, and its file cannot be put back. Keep what the "
    f"loop reads in a variable, or in a `:memory:` database. {_MARK}"
)
ARCHIVE_ADVICE = (
    "a compressed file or an archive that stays open for writing from step to step, and a fault would leave "
    "it corrupt. Open it in each step, with mode 'a', or compress it after the loop."
)
_DATABASES = "closeranks.files.databases"
"""It is imported if sqlite3 is."""


class Files:
    """What the loops have done to stores, by path. `Finder` makes one as the first begins."""

    def __init__(self) -> None:
        self._tables: defaultdict[str, usage.Tables] = defaultdict(usage.Tables)
        usage.watch.tables_of = lambda owner, path: None if owner in marked() else self._tables[path]

    def loop_begins(self) -> None:
        usage.watch.boundaries += 1
        hdf5.loop_begins()
        lmdb_stores.loop_begins()

    def at_boundary(self) -> Iterator[str]:
        """Make the steps' writes outlast a kill. Yields a problem for each file where they would not."""
        usage.watch.boundaries += 1
        shelves.make_durable()
        databases = sys.modules.get(_DATABASES)
        for path in (*(databases.make_durable() if databases else ()), *lmdb_stores.uncommitted()):
            yield (
                f"{path} has a transaction that stays open from step to step, and a kill would lose its "
                f"changes. Commit it in the step that makes them. {_MARK}"
            )
        for path in hdf5.left_open():
            yield (
                f"{path} is an HDF5 file that stays open for writing from step to step, and a kill would "
                f"leave it corrupt. Open and close it in each step, with mode 'a'. {_MARK}"
            )

    def problems(self) -> Iterator[str]:
        """One that a step has made for itself, and removed, is none. A shelf's files add a suffix."""
        for path, tables in list(self._tables.items()):
            file = Path(path)
            if tables.is_read_back and (not path or any(file.parent.glob(f"{escape(file.name)}*"))):
                yield (
                    f"{path or 'A shelf'} is a database that the loop writes and reads, and it cannot be put "
                    f"back. Keep what the loop reads in a variable. {_MARK}"
                )


def set_up_begins() -> None:
    usage.watch.boundaries = 0
    usage.watch.tables_of = usage.Watch().tables_of


def place_of_database(connection: Any) -> bool:
    path = vars(connection).get("path") if isinstance(connection, usage.databases().Connection) else None
    tables = usage.watch.tables_of(id(connection), path) if path else None
    return tables is not None and tables.is_read_back


def place_of_cursor(cursor: Any) -> int:
    return int(getattr(cursor, "rows_taken_late", 0))


def has_rows_of_loop(cursor: Any) -> bool:
    return bool(getattr(cursor, "is_of_loop", False))


def lose_rows(cursor: Any, is_of_loop: bool) -> None:
    """They cannot be put back. The next step most likely runs a statement before it reads any."""
    cursor.is_of_loop = is_of_loop
    cursor.is_lost = True


def is_in_memory(value: Any) -> bool:
    """Whether it is an open `:memory:` database, or a cursor of one."""
    sqlite3 = sys.modules.get("sqlite3")
    if sqlite3 is None or not isinstance(value, sqlite3.Connection | sqlite3.Cursor):
        return False
    return bool(usage.databases().path_of(getattr(value, "connection", value)) == "")


def contents_of_database(connection: Any) -> bytes | None:
    """None unless it is in memory, and open."""
    sqlite3 = sys.modules["sqlite3"]
    if not is_in_memory(connection):
        return None
    try:
        return bytes(connection.serialize())
    except sqlite3.OperationalError:  # It has no page yet.
        return b""


def fill_database(connection: Any, contents: bytes | None) -> None:
    if contents is not None:
        with closing(sys.modules["sqlite3"].connect(":memory:")) as source:
            if contents:
                source.deserialize(contents)
            connection.rollback()
            source.backup(connection)


def place_in_archive(file: Any) -> int:
    """0 unless it is open for writing, and is a compressed file or an archive, or text on top of one."""
    try:
        inner = file.buffer if isinstance(file, io.TextIOWrapper) else file
        module = type(inner).__module__
        if module == "zipfile":
            return len(inner.filelist) + 1 if inner.fp and inner.mode != "r" else 0
        if module == "tarfile":
            return int(inner.offset) + 1 if not inner.closed and inner.mode != "r" else 0
        if module in ("gzip", "bz2", "lzma") and not inner.closed and inner.writable():
            if inner is not file:
                file.flush()
            return int(inner.tell()) + 1
    except (ValueError, AttributeError):  # It is detached, or is a member of an archive.
        pass
    return 0
