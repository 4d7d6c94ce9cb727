"""Notes each change to an SQLite file in the journal, before it is committed, and undoes it.

Other ranks and jobs may write to the same file. So it is done row by row, and a row that is no longer as
this rank left it stays. Temporary triggers report the rows; the file itself holds nothing of ours. During a
diversion they drop each change to a table that was there before.
"""

import json
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

from closeranks.files.diversion import Purpose, undiverted
from closeranks.files.journal import Journal
from closeranks.files.undo import Act, LostFileError

NAME = r"""\s+(?:\w+\.)?["'`\[]?(\w+)"""
_DEFINING = re.compile(r"(?:^|;)\s*(?:create|drop|alter)\b")
_DROPPED = re.compile(rf"\bdrop\s+(?:table|index|view|trigger)(?:\s+if\s+exists)?{NAME}")
_DROPPED_COLUMN = re.compile(r"\balter\s+table\s+\S+\s+drop\b")
_BUILDING_ON = re.compile(r"\b(\w+)\s*=\s*(?:\w+\.)?\1\s*[-+*/|]")
_ARGUMENTS = 100
"""A function takes at most 127."""
_OF_THE_SCHEMA = {
    getattr(sqlite3, f"SQLITE_{act}_{kind}")
    for act in ("CREATE", "DROP")
    for kind in ("TABLE", "INDEX", "VIEW", "TRIGGER")
}
_numbers = count()


class _Part(NamedTuple):
    """A table, an index, a view or a trigger."""

    kind: str
    name: str
    table: str
    sql: str


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def ask(connection: sqlite3.Connection, sql: str, *values: Any) -> list[Any]:
    """Past the script's factories, and past `databases`."""
    factory = connection.text_factory
    connection.text_factory = str
    try:
        return sqlite3.Cursor(connection).execute(sql, values).fetchall()
    finally:
        connection.text_factory = factory


def _schema(connection: sqlite3.Connection) -> dict[str, _Part]:
    parts = map(_Part._make, ask(connection, "select type, name, tbl_name, sql from main.sqlite_master"))
    return {part.name.lower(): part for part in parts if not part.name.startswith("sqlite_")}


def _columns(connection: sqlite3.Connection, part: _Part) -> list[str]:
    names = [_quoted(row[1]) for row in ask(connection, f"pragma main.table_info({_quoted(part.name)})")]
    return names if re.search(r"without\s+rowid", part.sql, re.IGNORECASE) else ["_rowid_", *names]


def _has_rows(part: _Part) -> bool:
    return part.kind == "table" and not part.sql.upper().startswith("CREATE VIRTUAL")


class Changes:
    """One connection's. It takes that as an argument, since to hold it would keep it open."""

    def __init__(self, path: str) -> None:
        self.has_dropped = False
        """Whether the last statement would have changed a row, but for a diversion."""
        self._path = path
        self._version: Any = None
        self._was_recursive: bool | None = None
        self._tables: dict[int, tuple[_Part, list[str]]] = {}
        """By the number in their triggers. One that has outlived its table has none here."""
        self._virtual: list[str] = []
        self._made_in_set_up: set[str] = set()
        self._journal: Journal | None = None
        self._purpose: Purpose | None = None
        """Of the diversion that the running statement is in."""
        self._builds_on_row = False
        self._values: list[Any] = []

    def _add(self, *change: Any) -> None:
        if self._journal is not None:
            with undiverted():
                text = json.dumps(change, default=lambda blob: [blob.hex()]) if change else ""
                self._journal.stored(Act.ROWS, self._path, text)

    def _drops(self, number: int) -> bool:
        is_guarded = self._purpose is not None and number in self._tables
        is_dropped = is_guarded and (
            self._purpose is Purpose.ATTEMPT
            or self._tables[number][0].name.lower() not in self._made_in_set_up
        )
        self.has_dropped |= is_dropped
        return is_dropped

    def _note_row(self, number: int, act: str) -> None:
        values = self._values
        self._values = []
        if number in self._tables:
            part, columns = self._tables[number]
            old = [] if act == "insert" else [values[: len(columns)]]
            new = [] if act == "delete" else [values[-len(columns) :]]
            self._add("rows", part.name, columns, old, new, self._builds_on_row)

    def remove_triggers(self, connection: sqlite3.Connection) -> None:
        self._version = None
        self._tables.clear()
        for (name,) in ask(
            connection, "select name from sqlite_temp_master where name glob 'closeranks_*_*'"
        ):
            ask(connection, f"drop trigger if exists temp.{name}")

    def _prepare(self, connection: sqlite3.Connection) -> None:
        """To read the file in a transaction could keep that from writing."""

        def version(schema: str) -> Any:
            return ask(connection, f"pragma {schema}.schema_version")

        if self._version is not None:
            main = self._version[0] if connection.in_transaction else version("main")
            if self._version == (main, version("temp")):
                return
        if self._was_recursive is None:
            self._was_recursive = bool(ask(connection, "pragma recursive_triggers")[0][0])
            connection.create_function("closeranks_drops", 1, self._drops)
            connection.create_function("closeranks_values", -1, lambda *values: self._values.extend(values))
            connection.create_function("closeranks_row", 2, self._note_row)
        self.remove_triggers(connection)
        main = version("main")
        parts = _schema(connection).values()
        self._virtual = [part.name.lower() for part in parts if part.kind == "table" and not _has_rows(part)]
        # Only then is a trigger told of the row that a REPLACE removes. The script's own might never end.
        is_recursive = self._was_recursive or all(part.kind != "trigger" for part in parts)
        ask(connection, f"pragma recursive_triggers = {int(is_recursive)}")
        for part in filter(_has_rows, parts):
            if not part.name.lower().startswith(tuple(f"{name}_" for name in self._virtual)):
                self._add_triggers(connection, part)
        self._version = main, version("temp")

    def _add_triggers(self, connection: sqlite3.Connection, part: _Part) -> None:
        number = next(_numbers)
        columns = _columns(connection, part)
        self._tables[number] = part, columns
        for act, rows in {"insert": ["new"], "update": ["old", "new"], "delete": ["old"]}.items():
            values = [f"{row}.{column}" for row in rows for column in columns]
            chunks = [", ".join(values[at : at + _ARGUMENTS]) for at in range(0, len(values), _ARGUMENTS)]
            report = "".join(f"select closeranks_values({chunk}); " for chunk in chunks)
            for when, body in {
                "before": f"when closeranks_drops({number}) begin select raise(ignore); end",
                "after": f"begin {report}select closeranks_row({number}, '{act}'); end",
            }.items():
                ask(
                    connection,
                    f"create temp trigger closeranks_{when}_{act}_{number} {when} {act} "
                    f"on main.{_quoted(part.name)} {body}",
                )

    @contextmanager
    def of_statement(
        self, connection: sqlite3.Connection, text: str, journal: Journal | None, purpose: Purpose | None
    ) -> Iterator[None]:
        """`text` is in lower case, and may hold several."""
        with suppress(sqlite3.Error):  # The script's statement will meet the same.
            self._prepare(connection)
        self._journal = journal
        self._purpose = purpose
        self._builds_on_row = bool(_BUILDING_ON.search(text))
        self.has_dropped = False
        try:
            if any(re.search(rf"\b{re.escape(name)}\b", text) for name in self._virtual):
                self._add()
            if _DEFINING.search(text):
                with self._defining(connection, text):
                    yield
            else:
                yield
        finally:
            self._journal = None
            self._purpose = None

    def _add_all_rows(self, connection: sqlite3.Connection, part: _Part, *, are_new: bool) -> None:
        if self._journal is not None and _has_rows(part):
            columns = _columns(connection, part)
            rows = ask(connection, f"select +{', +'.join(columns)} from main.{_quoted(part.name)}")
            self._add("rows", part.name, columns, [] if are_new else rows, rows if are_new else [], False)

    @contextmanager
    def _defining(self, connection: sqlite3.Connection, text: str) -> Iterator[None]:
        """A spoiled attempt needs the tables and columns that it makes, so those are real, and are undone."""
        is_set_up = self._purpose not in (None, Purpose.ATTEMPT)
        before = _schema(connection)
        kept = before.keys() - self._made_in_set_up

        def authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
            name = second if action == sqlite3.SQLITE_ALTER_TABLE else first
            is_change = action in _OF_THE_SCHEMA or action == sqlite3.SQLITE_ALTER_TABLE
            return sqlite3.SQLITE_IGNORE if is_change and str(name).lower() in kept else sqlite3.SQLITE_OK

        dropped = set() if is_set_up else set(_DROPPED.findall(text))
        doomed = [part for name, part in before.items() if not dropped.isdisjoint({name, part.table.lower()})]
        for part in sorted(doomed, key=lambda part: part.kind == "table"):
            self._add_all_rows(connection, part, are_new=False)
            self._add("dropped", part.sql)
            del before[part.name.lower()]
        tables = dict(self._tables.values())
        if is_set_up:
            connection.set_authorizer(authorize)
        elif _DROPPED_COLUMN.search(text):
            self.remove_triggers(connection)
        try:
            yield
        finally:
            if is_set_up:
                connection.set_authorizer(lambda *_: sqlite3.SQLITE_OK)  # What did nothing is compiled again.
                connection.set_authorizer(None)
            self._version = None
        after = _schema(connection)
        for name, part in after.items():
            if name not in before:
                self._add("made", part.kind, part.name)
                self._add_all_rows(connection, part, are_new=True)
                if is_set_up:
                    self._made_in_set_up.add(name)
            elif part != before[name]:
                old = tables.get(before[name], [])
                new = _columns(connection, part)
                is_wider = bool(old) and len(new) > len(old) and new[: len(old)] == old
                self._add(*(("widened", part.name, new[len(old) :]) if is_wider else ()))
        if before.keys() - after.keys():
            self._add()


def _decoded(row: list[Any]) -> list[Any]:
    return [bytes.fromhex(value[0]) if isinstance(value, list) else value for value in row]


def _undo_rows(connection: sqlite3.Connection, name: str, columns: list[str], old: Any, new: Any) -> bool:
    """Returns whether the rows are now as they were."""
    table = f"main.{_quoted(name)}"
    same = " and ".join(f"{column} is ?" for column in columns)
    if old and new:
        assignments = ", ".join(f"{column} = ?" for column in columns)
        ask(
            connection, f"update or ignore {table} set {assignments} where {same}", *_decoded(old[0] + new[0])
        )
        return bool(ask(connection, f"select 1 from {table} where {same}", *_decoded(old[0])))
    for row in old:
        marks = ", ".join("?" * len(row))
        ask(
            connection,
            f"insert or ignore into {table} ({', '.join(columns)}) values ({marks})",
            *_decoded(row),
        )
    for row in reversed(new):
        ask(connection, f"delete from {table} where {same}", *_decoded(row))
        with suppress(sqlite3.OperationalError):  # Only AUTOINCREMENT makes this table.
            ask(
                connection,
                "update sqlite_sequence set seq = seq - 1 where name = ? and seq = ?",
                name,
                row[0],
            )
    return True


def undo(connection: sqlite3.Connection, path: str, changes: list[str]) -> None:
    """In the caller's transaction. A change may have been rolled back, or undone already."""
    triggers = [part for part in _schema(connection).values() if part.kind == "trigger"]
    for part in triggers:  # What they did is among the changes.
        ask(connection, f"drop trigger main.{_quoted(part.name)}")
    built_on: dict[tuple[str, str], bool] = {}
    for change in map(json.loads, reversed(changes)):
        with suppress(sqlite3.OperationalError):  # Another rank has taken the table away, or put it back.
            match change:
                case ["rows", name, columns, old, new, builds_on_row]:
                    is_back = _undo_rows(connection, name, columns, old, new)
                    if builds_on_row and old:
                        built_on[name, str(old[0][0])] = is_back
                case ["dropped", sql]:
                    ask(connection, sql)
                case ["made", kind, name]:
                    triggers = [part for part in triggers if part.name != name]
                    if kind != "table" or not ask(connection, f"select 1 from main.{_quoted(name)} limit 1"):
                        ask(connection, f"drop {kind} main.{_quoted(name)}")
                case ["widened", name, columns]:
                    for column in columns:
                        ask(connection, f"alter table main.{_quoted(name)} drop column {column}")
    for part in triggers:
        with suppress(sqlite3.OperationalError):
            ask(connection, part.sql)
    for name, _ in (key for key, is_back in built_on.items() if not is_back):
        raise LostFileError(
            f"the steps since the last snapshot added to a row of `{name}` in {os.fspath(path)}, and so did "
            "another process. Give each rank a row of its own."
        )
