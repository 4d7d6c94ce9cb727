"""The script's SQLite connections and cursors. It is imported only once the script has imported sqlite3.

They tell `usage` what a statement reads and writes, and run it under `rows`. So a set-up that runs again does
not drop the table that the steps have filled since, and a step that runs again finds none of its rows.
"""

import os
import re
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache
from typing import Any, Self

from closeranks._util.imports import Replacement, replace_everywhere
from closeranks.files import journal, rows, usage
from closeranks.files.diversion import Purpose, current, is_scripts_call, undiverted
from closeranks.files.rows import NAME, ask
from closeranks.files.undo import LostFileError

_COMMENT = re.compile(r"--[^\n]*|/\*.*?\*/", re.DOTALL)
_WRITTEN = re.compile(rf"\b(?:into|update(?:\s+or\s+\w+)?|delete\s+from){NAME}")
_READ = re.compile(rf"\b(?:from|join){NAME}")
_WRITING = ("insert", "replace", "update", "delete")
_MAKING = re.compile(r"\bcreate\s+(?:unique\s+)?(?:index|trigger)\s+(?!\s|if\b)", re.IGNORECASE)
"""SQLite complains that one of these exists before it asks whether to make it."""
_FACTORY = 5
"""Its place among the arguments of `connect`."""
_BUSY_SECONDS = 60
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_connections.clear)


class Cursor(sqlite3.Cursor):
    rows_taken_late = 0
    """How often it has been read in a later step than its statement's."""
    is_of_loop = False
    """Whether its rows are those of a statement in a loop."""
    is_lost = False
    """Whether the job has gone back to a step at which it had other rows."""
    _ran_at = 0

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        return self._run(super().execute, sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Self:
        return self._run(super().executemany, sql, parameters)

    def executescript(self, sql: str, /) -> Self:
        return self._run(super().executescript, sql)

    def _run(self, real: Callable[..., Any], sql: Any, *parameters: Any) -> Self:
        connection = self.connection
        tables = None
        if isinstance(connection, Connection) and connection.path and isinstance(sql, str):
            tables = usage.watch.tables_of(id(connection), connection.path) if usage.is_scripts() else None
        if tables is None:
            real(sql, *parameters)
        else:
            text = _COMMENT.sub(" ", sql).strip().lower()
            _note(tables, [text] if parameters else text.split(";"))
            self._run_for_script(real, sql, parameters, text)
        self._ran_at = usage.watch.boundaries
        self.is_of_loop = bool(self._ran_at) and self.description is not None
        self.is_lost = False
        return self

    def _run_for_script(self, real: Callable[..., Any], sql: str, parameters: Any, text: str) -> None:
        connection: Any = self.connection
        is_script = not parameters
        if not is_script and text.startswith(("commit", "end")) and not connection.in_transaction:
            return  # Its transaction began before the job went back.
        if not is_script and text.startswith(("select", "pragma", "commit", "end", "vacuum", "attach")):
            real(sql, *parameters)
            return
        connection.has_changes = connection.has_changes and connection.in_transaction
        connection.has_changes |= not text.startswith("begin")
        diversion = None if connection.is_librarys else current()
        purpose = None if diversion is None else diversion.purpose
        entries = journal.of_main_thread() if purpose in (None, Purpose.ATTEMPT) else None
        if purpose is None and entries is None:
            real(sql, *parameters)
        else:
            if purpose not in (None, Purpose.ATTEMPT) and not text.startswith(_WRITING):
                sql = _MAKING.sub(r"\g<0>if not exists ", sql)
            with connection.changes.of_statement(connection, text, entries, purpose):
                real(sql, *parameters)
        if not is_script and purpose is not Purpose.ATTEMPT and text.startswith(("insert", "replace")):
            self._settle_row_id(text, is_dropped=purpose is not None and connection.changes.has_dropped)

    def _settle_row_id(self, text: str, *, is_dropped: bool) -> None:
        """A set-up that runs again is given the `lastrowid` of the first, or else the table's last."""
        connection = self.connection

        def last() -> int | None:
            for table in _WRITTEN.findall(text)[:1]:
                with suppress(sqlite3.Error):
                    return ask(connection, f'select max(_rowid_) from main."{table}"')[0][0]  # type: ignore[no-any-return]
            return None

        row = usage.watch.as_at_first(last if is_dropped else lambda: self.lastrowid)
        if is_dropped and row is not None:
            ask(connection, "create temp table if not exists closeranks (unused)")
            sqlite3.Cursor.execute(self, "replace into temp.closeranks (_rowid_) values (?)", [row])

    def _take(self) -> None:
        if self.is_lost:
            raise LostFileError(
                "the script reads an SQLite cursor whose statement ran in an earlier step, and its place was "
                "lost with a fault. Fetch all rows in the step that asks for them, or give them to data=."
            )
        self.rows_taken_late += self._ran_at != usage.watch.boundaries

    def __next__(self) -> Any:
        self._take()
        return super().__next__()

    def fetchone(self) -> Any:
        self._take()
        return super().fetchone()

    def fetchmany(self, *arguments: Any, **options: Any) -> list[Any]:
        self._take()
        return super().fetchmany(*arguments, **options)

    def fetchall(self) -> list[Any]:
        self._take()
        return super().fetchall()


def _note(tables: usage.Tables, statements: list[str]) -> None:
    for text in map(str.strip, statements):
        if text.startswith(_WRITING):
            tables.written.update(_WRITTEN.findall(text)[:1])
        elif text.startswith(("select", "with")):
            tables.read.update(_READ.findall(text))
        elif text.startswith(("rollback", "savepoint")):
            tables.may_roll_back = True


class Connection(sqlite3.Connection):
    path = ""
    """Empty if it is in memory."""
    has_changes = False
    """In the open transaction, if there is one."""
    is_librarys = False
    """Whether a library opened it. A tracker must find the run that a repeated set-up has just added."""
    changes: rows.Changes

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        return super().cursor(_derived(factory, Cursor))

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return Connection.cursor(self).execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Any:
        return Connection.cursor(self).executemany(sql, parameters)

    def executescript(self, sql: str, /) -> Any:
        return Connection.cursor(self).executescript(sql)

    def rollback(self) -> None:
        if (
            self.in_transaction
            and usage.is_scripts()
            and (tables := usage.watch.tables_of(id(self), self.path))
        ):
            tables.may_roll_back = True
        super().rollback()


Connection.__module__ = Cursor.__module__ = "sqlite3"


@cache
def _derived(factory: Any, ours: type) -> Any:
    """The script's own class comes first, and so calls ours."""
    if factory is ours.__base__:
        return ours
    if not isinstance(factory, type) or issubclass(factory, ours):
        return factory
    return type(factory.__name__, (factory, ours), {"__module__": factory.__module__})


def path_of(connection: sqlite3.Connection) -> str | None:
    """Empty if it is in memory. None if it is closed, or another thread's."""
    with suppress(sqlite3.Error):
        return str(ask(connection, "pragma database_list")[0][2])
    return None


def connect(*arguments: Any, **options: Any) -> Any:
    """As `sqlite3.connect` is for the script."""
    if len(arguments) > _FACTORY:
        arguments = (
            *arguments[:_FACTORY],
            _derived(arguments[_FACTORY], Connection),
            *arguments[_FACTORY + 1 :],
        )
    else:
        options["factory"] = _derived(options.get("factory", sqlite3.Connection), Connection)
    name = arguments[0] if arguments else options.get("database")
    is_path = isinstance(name, str | os.PathLike) and name not in ("", ":memory:") and not options.get("uri")
    if is_path and (entries := journal.for_caller()) is not None:
        with undiverted():
            if not os.path.lexists(path := os.path.abspath(str(name))):
                entries.writing(path)
    connection = sqlite3.connect.__wrapped__(*arguments, **options)  # type: ignore[attr-defined]
    if isinstance(connection, Connection):
        connection.path = path_of(connection) or ""
        connection.changes = rows.Changes(connection.path)
        _connections.add(connection)
    return connection


def _usable() -> list[Connection]:
    return [each for each in list(_connections) if each.path and path_of(each)]


def _commit(connection: sqlite3.Connection) -> None:
    connection.commit()
    if connection.in_transaction and getattr(connection, "autocommit", None) is True:
        ask(connection, "commit")


def make_durable() -> Iterator[str]:
    """A replacement will not write the rows from before its snapshot again, so they are committed now.

    Yields the paths of the files for which that cannot be done.
    """
    for connection in [each for each in list(_connections) if each.has_changes]:
        with suppress(sqlite3.Error):
            tables = usage.watch.tables_of(id(connection), connection.path)
            if path_of(connection) and connection.in_transaction and tables is not None:
                if tables.may_roll_back:
                    yield connection.path
                    continue
                _commit(connection)
                if not connection.in_transaction:  # The script may yet roll back what follows.
                    ask(connection, "begin")
            connection.has_changes = False


def undo(path: str, changes: list[str]) -> None:
    """The script's own connection serves if there is one, since its cursors would keep another out."""
    own = [each for each in _usable() if each.path == path]
    try:
        for each in own:
            _commit(each)
            each.changes.remove_triggers(each)
        if os.path.exists(path):
            with closing(sqlite3.Connection(path, _BUSY_SECONDS)) as other:
                connection = own[0] if own else other
                if not connection.in_transaction:
                    ask(connection, "begin immediate")
                rows.undo(connection, path, changes)
                _commit(connection)
    except sqlite3.Error as error:
        raise LostFileError(f"the rows of {path} cannot be put back: {error}") from None


def install() -> None:
    def call(real: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        connection = (connect if is_scripts_call() else real)(*arguments, **options)
        if isinstance(connection, Connection):
            connection.is_librarys = not usage.is_scripts()
        return connection

    replace_everywhere([Replacement(sqlite3, "connect", call)])
