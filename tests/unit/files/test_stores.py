"""Steps that are run again leave the rows, keys, lines and points that an undisturbed run does."""

import logging
import os
import shelve
import sqlite3
from contextlib import closing
from logging.handlers import MemoryHandler, RotatingFileHandler
from pathlib import Path

import pytest

from closeranks.files import journal, logs
from closeranks.files.handles import mark_logs
from closeranks.files.undo import LostFileError
from closeranks.program.readings import Readings
from tests.unit.files.test_guard import set_up_again, spoiled, tree
from tests.unit.files.test_journal import STEPS, _alone, go_back  # noqa: F401

ways = pytest.mark.parametrize("is_lost", [False, True], ids=["survivor", "replacement"])


def run(folder, script, back_to=None, *, is_lost=False):
    """The last step but one is followed by a spoiled attempt or a kill."""
    folder.mkdir()
    os.chdir(folder)
    logs._logs.clear()
    process = script()
    for index in range(STEPS):
        if index == (back_to or 0):
            marks = mark_logs(), journal.mark(0)
        journal.step_begins()
        if index == STEPS - 1 and back_to is not None:
            if is_lost:
                process.die()
                journal._journals.clear()
                logs._logs.clear()
                with set_up_again():
                    process = script()
            else:
                with spoiled():
                    process.step(99)
            go_back(marks, is_lost=False)
            for again in range(back_to, index):
                process.step(again)
        process.step(index)
    journal._journals.clear()
    return process.result()


def check(tmp_path, script, back_to, is_lost):
    calm = run(tmp_path / "calm", script)
    assert calm
    assert run(tmp_path / "rough", script, back_to, is_lost=is_lost) == calm


def dump(path="db"):
    with closing(sqlite3.connect(path)) as db:
        return sorted(db.iterdump())


WIDE = ", ".join(f"c{n}" for n in range(150))
SQL = {
    "insert": ("create table t (n, x, data)", "insert into t values ({i}, 0.1 * {i}, x'00ff')"),
    "counted": ("create table t (id integer primary key autoincrement, n)", "insert into t (n) values ({i})"),
    "replace": ("create table t (k primary key, n)", "replace into t values ({i} / 5 * ({i} % 2), {i})"),
    "no_rowid": ("create table t (k primary key) without rowid", "insert into t values ({i})"),
    "add": ("create table t (n); insert into t values (0)", "update t set n = n + {i}"),
    "window": ("create table t (n)", "insert into t values ({i}); delete from t where rowid < {i} - 1"),
    "wide": (f"create table t ({WIDE})", "insert into t (c0, c149) values ({i}, {i})"),
    "new_tables": ("", "create table t{i} (n); create index i{i} on t{i} (n); insert into t{i} values (1)"),
    "new_columns": ("create table t (n)", "alter table t add column c{i}; insert into t (c{i}) values (1)"),
    "dropped": (
        "",
        "create table if not exists t{i} (n); insert into t{i} values ({i}); "
        "create table t{next} as select n from t{i}; drop table t{i}",
    ),
    "trigger": (
        "create table t (n); create table u (n); "
        "create trigger own after delete on t begin insert into u values (old.n); end",
        "insert into t values ({i}); delete from t where n = {i} - 2",
    ),
}


@ways
@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("name", SQL)
def test_rows(tmp_path, name, commits, is_lost):
    class Script:
        def __init__(self):
            self.db = sqlite3.connect("db")
            self.db.executescript(SQL[name][0])

        def step(self, index):
            for statement in SQL[name][1].format(i=index, next=index + 1).split(";"):
                self.db.execute(statement)
            if commits or index == 2:
                self.db.commit()

        def die(self):
            self.db.close()

        def result(self):
            self.db.commit()
            return dump()

    check(tmp_path, Script, 3, is_lost)


class InEachStep:
    def die(self):
        pass


class Frames(InEachStep):
    def step(self, index):
        pandas = pytest.importorskip("pandas")
        with closing(sqlite3.connect("db")) as db:
            pandas.DataFrame({"n": [index]}).to_sql("every", db, if_exists="append")
            pandas.DataFrame({"n": [index]}).to_sql("last", db, if_exists="replace")

    def result(self):
        return dump()


class NewFile(InEachStep):
    def step(self, index):
        is_new = not os.path.exists("db")
        with closing(sqlite3.connect("db")) as db:
            db.executescript("create table t (n);" * is_new + f"insert into t values ({index})")

    def result(self):
        return dump()


class Shelf:
    def __init__(self):
        self.shelf = shelve.open("shelf")  # noqa: SIM115

    def step(self, index):
        self.shelf[str(index)] = index
        if index >= 2:
            del self.shelf[str(index - 2)]

    def die(self):
        self.shelf.close()

    def result(self):
        with self.shelf:
            return dict(self.shelf)


class Rotating:
    options = {}  # noqa: RUF012

    def __init__(self):
        self.handler = RotatingFileHandler("log", maxBytes=12, backupCount=2, **self.options)

    def step(self, index):
        self.handler.handle(logging.makeLogRecord({"msg": f"at {index}", "levelno": logging.INFO}))

    def die(self):
        self.handler.close()

    def result(self):
        self.handler.close()
        return tree(".")


class Delayed(Rotating):
    options = {"delay": True}  # noqa: RUF012


class Buffered(Rotating):
    def __init__(self):
        self.handler = MemoryHandler(4, target=logging.FileHandler("log"))
        self.step("set-up")

    def die(self):
        self.handler.buffer.clear()
        self.handler.target.close()


class Board:
    def __init__(self):
        self.writer = pytest.importorskip("torch.utils.tensorboard").SummaryWriter("board")
        self.writer.add_scalar("first", 1, 0)

    def step(self, index):
        self.writer.add_scalar("by_step", index, index)
        self.writer.add_scalar("by_token", index, 100 * index)
        if index >= 4:
            self.writer.add_scalars("late", {"a": index}, index)

    def die(self):
        self.writer.close()

    def result(self):
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        self.writer.close()
        events = [
            each for path in Path().rglob("*tfevents*") for each in LegacyEventFileLoader(str(path)).Load()
        ]
        return sorted(
            (value.tag, each.step, value.simple_value) for each in events for value in each.summary.value
        )


class Hdf5(InEachStep):
    def __init__(self):
        self.h5py = pytest.importorskip("h5py")
        with self.h5py.File("grown.h5", "w") as file:
            file.create_dataset("rows", (0,), int, maxshape=(None,))
        self.for_the_end = self.h5py.File("end.h5", "w")
        self.for_the_end["first"] = 1

    def step(self, index):
        with self.h5py.File("grown.h5", "a") as file:
            rows = file["rows"]
            rows.resize([len(rows) + 1])
            rows[-1] = index + rows[:].sum()
            file[f"step{index}"] = index

    def die(self):
        self.for_the_end.close()

    def result(self):
        with self.for_the_end:
            self.for_the_end["last"] = 2
        with self.h5py.File("grown.h5") as grown, self.h5py.File("end.h5") as end:
            return {name: each[()].tolist() for file in (grown, end) for name, each in file.items()}


@ways
@pytest.mark.parametrize("back_to", [0, 3])
@pytest.mark.parametrize("script", [Frames, NewFile, Shelf, Rotating, Delayed, Buffered, Board, Hdf5])
def test_a_store(tmp_path, script, back_to, is_lost):
    check(tmp_path, script, back_to, is_lost)


@pytest.fixture
def shared():
    """This rank's connection, after a snapshot, and a function that runs a statement as another process."""

    def as_other(statement):
        with closing(sqlite3.Connection("db")) as other:
            other.executescript(statement)

    as_other("create table t (who, n); insert into t values ('all', 0)")
    with closing(sqlite3.connect("db", isolation_level=None)) as db:
        yield db, (mark_logs(), journal.mark(0)), as_other


def test_the_rows_of_another_writer_stay(shared):
    db, marks, as_other = shared
    db.executescript("begin; insert into t values ('ours', 1); rollback")
    as_other("insert into t values ('theirs', 1)")
    db.execute("insert into t values ('ours', 2)")
    go_back(marks, is_lost=True)
    assert db.execute("select * from t").fetchall() == [("all", 0), ("theirs", 1)]


@pytest.mark.parametrize(
    ("statement", "why"),
    [
        ("update t set n = n + 1", "added to a row of `t`"),
        ("alter table t drop column who", "cannot be undone"),
    ],
)
def test_what_cannot_be_undone_is_named(shared, statement, why):
    db, marks, as_other = shared
    db.execute(statement)
    as_other("update t set n = n + 1")
    with pytest.raises(LostFileError, match=why):
        go_back(marks, is_lost=True)


def test_a_set_up_that_runs_again_gets_its_row_id():
    def set_up(answers):
        readings = Readings(answers, str)
        with closing(sqlite3.connect("db")) as db, db:
            db.execute("create table if not exists runs (name)")
            ids = (
                db.execute("insert into runs values (1)").lastrowid,
                *db.execute("select last_insert_rowid()"),
            )
        return ids, readings.close()

    set_up(None)
    first, answers = set_up(None)
    set_up(None)
    with set_up_again():
        assert set_up(answers)[0] == first == (2, (2,))
    assert len([line for line in dump() if "INSERT" in line]) == 3
