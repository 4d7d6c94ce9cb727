import csv
import gzip
import logging
import os
import pickle
import random
import shelve
import shutil
import sqlite3
import tarfile
import tempfile
import threading
from contextlib import closing, contextmanager
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch

from closeranks._util.files import write_atomically
from closeranks.files import handles, interception, logs
from closeranks.files.diversion import Diversion, Purpose, diverting
from closeranks.files.handles import mark_logs, rewind_logs
from closeranks.training.file_guard import diverted_writes


def tree(folder):
    return {
        str(path.relative_to(folder)): None if path.is_dir() else path.read_bytes()
        for path in sorted(Path(folder).rglob("*"))
    }


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    interception.install()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logs, "_logs", {})
    Path("old").mkdir()
    Path("old/a.txt").write_text("a")
    Path("best.txt").write_text("good")
    return tmp_path


def spoiled():
    return diverted_writes(lambda: True, lambda: None)


@contextmanager
def set_up_again():
    with diverting(Diversion(Purpose.SET_UP)) as diversion:
        yield
        handles.reconnect_all(diversion)


def test_libraries_write_and_read_back_and_leave_nothing(folder):
    safetensors = pytest.importorskip("safetensors.torch")
    before, calls = tree(folder), []
    with diverted_writes(lambda: True, lambda: calls.append(1)):
        os.makedirs("out/deep")
        torch.save(torch.ones(2), "out/deep/w.pt")
        torch.save(torch.ones(2), Path("best.txt"))
        safetensors.save_file({"w": torch.ones(3)}, "out/w.safetensors")
        np.save("out/x", np.arange(3))
        np.savez_compressed("out/y", a=np.arange(4))
        np.arange(3).tofile("old/a.txt")
        with gzip.open("out/z.gz", "wt") as file:
            file.write("z")
        shutil.copytree("out", "copy")
        with tarfile.open("all.tar", "w") as archive:
            archive.add("copy")
        os.symlink("copy", "latest")
        shutil.rmtree("out")
        shutil.move("old", "older")
        remove("best.txt")
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as draft:
            draft.write(b"new")
        os.replace(draft.name, "best.txt")
        with tempfile.NamedTemporaryFile(dir=".") as passing:
            passing.write(b"gone as it closes")
        assert torch.load("copy/deep/w.pt").tolist() == [1, 1]
        assert safetensors.load_file("copy/w.safetensors")["w"].numel() == 3
        assert np.load("copy/y.npz")["a"].size == 4
        assert Path("best.txt").read_text() == "new"
        assert sorted(os.listdir()) == ["all.tar", "best.txt", "copy", "latest", "older"]
    assert tree(folder) == before
    assert calls


def test_pandas_writes_nothing(folder):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    before = tree(folder)
    with spoiled():
        pandas.DataFrame({"a": [1]}).to_parquet("best.txt")
        pandas.DataFrame({"a": [1]}).to_csv("table.csv")
    assert tree(folder) == before


def _act(rng):
    def path():
        return "/".join(rng.choice(["old", "a.txt", "b"]) for _ in range(rng.randint(1, 2)))

    def write(mode):
        with open(path(), mode) as file:
            file.write(str(rng.random()))

    actions = [
        lambda: write(rng.choice(["w", "a", "x", "r+"])),
        lambda: os.mkdir(path()),
        lambda: os.rmdir(path()),
        lambda: os.remove(path()),
        lambda: os.replace(rng.choice(["old", "a.txt", "b"]), rng.choice(["old", "a.txt", "b"])),
        lambda: os.replace("best.txt", path()),
        lambda: os.path.isdir(name := path()) and shutil.rmtree(name),
        lambda: shutil.copy(path(), path()),
    ]
    try:
        rng.choice(actions)()
    except OSError:
        return "failed", tree(".")
    return "done", tree(".")


@pytest.mark.parametrize("seed", range(25))
def test_the_overlay_behaves_like_the_real_file_system(folder, seed):
    before = tree(folder)
    with spoiled():
        rng = random.Random(seed)
        diverted = [_act(rng) for _ in range(40)]
    assert tree(folder) == before
    rng = random.Random(seed)
    assert diverted == [_act(rng) for _ in range(40)]


def test_other_threads_our_own_writes_and_inactive_times_are_real():
    is_active = [True]
    with diverted_writes(lambda: is_active[0], lambda: None):
        thread = threading.Thread(target=lambda: Path("thread").write_text("t"))
        thread.start()
        thread.join()
        write_atomically(Path("ours"), b"o")
        Path("wrong").write_text("w")
        is_active[0] = False
        Path("later").write_text("l")
        is_active[0] = True
        assert not Path("wrong").exists()
    assert {"thread", "ours", "later"} == set(os.listdir()) - {"old", "best.txt"}


def test_open_handles_drop_what_a_spoiled_attempt_writes():
    handler = logging.FileHandler("log.txt")
    with open("table.csv", "w", newline="") as table:
        rows = csv.writer(table)
        for value, is_spoiled in [(1, False), (666, True), (2, False)]:
            with diverted_writes(lambda is_spoiled=is_spoiled: is_spoiled, lambda: None):
                rows.writerow([value])
                handler.emit(logging.makeLogRecord({"msg": value}))
    handler.close()
    assert Path("table.csv").read_bytes() == b"1\r\n2\r\n"
    assert Path("log.txt").read_text() == "1\n2\n"


def test_a_handle_from_a_spoiled_attempt_goes_on_in_the_real_file():
    with spoiled():
        log = open("best.txt", "a")  # noqa: SIM115
        log.write("wrong")
    with log:
        log.write(" and better")
    assert Path("best.txt").read_text() == "good and better"


@pytest.mark.parametrize("mode", ["w", "a", "x", "w+"])
def test_a_set_up_that_runs_again_keeps_what_the_job_has_written(mode):
    with set_up_again():
        shutil.rmtree("old")
        os.mkdir("old")
        Path("old/a.txt").write_text("first")
        Path("old/download").write_text("data")
        log = open("best.txt", mode)  # noqa: SIM115
        print("header", file=log)
    with log:
        log.write(" and better")
    assert tree(".") == {
        "best.txt": b"good and better",
        "old": None,
        "old/a.txt": b"a",
        "old/download": b"data",
    }


def test_a_map_that_a_set_up_makes_again_is_of_the_real_file():
    np.memmap("map", np.uint8, "w+", shape=4)[:] = 7
    with set_up_again():
        again = np.memmap("map", np.uint8, "w+", shape=4)
    again[0] = 1
    again.flush()
    assert list(Path("map").read_bytes()) == [1, 7, 7, 7]


def test_logs_go_back_with_the_steps():
    def step(index):
        print(index, "é", file=held)
        for name in ["appended"] + ["late"] * (index >= 2):
            is_new = not os.path.exists(name)
            with open(name, "a") as file:
                file.write("head " * is_new + f"{index} ")

    with open("held", "w", encoding="utf-8") as held:
        step(0)
        marks = mark_logs()
        for index in (1, 2, 3):
            step(index)
        rewind_logs(marks)
        for index in (1, 2):
            step(index)
    assert Path("held").read_text("utf-8") == "0 é\n1 é\n2 é\n"
    assert Path("appended").read_text() == "head 0 1 2 "
    assert Path("late").read_text() == "head 2 "


def test_a_log_keeps_the_header_that_was_written_before_its_first_line():
    Path("log").write_text("head ")
    marks = mark_logs()
    with open("log", "a") as log:
        log.write("undone")
    rewind_logs(marks)
    assert Path("log").read_text() == "head "


def test_a_log_with_another_writer_is_never_cut():
    with open("shared", "a") as log:
        marks = mark_logs()
        log.write("ours ")
        log.flush()
        other = os.open("shared", os.O_WRONLY | os.O_APPEND)
        os.write(other, b"theirs")
        os.close(other)
        rewind_logs(marks)
    assert Path("shared").read_text() == "ours theirs"


def test_the_replacements_pass_for_the_originals():
    class Holder:
        delete = os.remove

    Holder().delete("best.txt")
    assert os.stat in os.supports_follow_symlinks
    assert pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove]


def test_a_set_up_that_runs_again_empties_no_database():
    def set_up():
        db = sqlite3.connect("db")
        db.executescript("drop table if exists a; create table a (n); create table if not exists b (n)")
        db.execute("delete from b")
        db.execute("insert into b values ('set-up')")
        db.commit()
        return closing(db), shelve.open("shelf", "n")

    def step(opened, number):
        with opened[0] as db, opened[1] as shelf:
            db.executescript(f"insert into a values ({number}); insert into b values ({number})")
            shelf[str(number)] = number
            with spoiled():
                shelf[str(number)] = "made up"
            return db.execute("select * from a union all select * from b").fetchall(), dict(shelf)

    step(set_up(), 0)
    with set_up_again():
        opened = set_up()
    assert step(opened, 1) == ([(0,), (1,), ("set-up",), (0,), (1,)], {"0": 0, "1": 1})


def test_a_librarys_database_takes_a_repeated_set_ups_rows():
    tracker = {"__name__": "tracker", "sqlite3": sqlite3}
    exec(compile("def connect():\n    return sqlite3.connect('db')", "/site-packages/t.py", "exec"), tracker)

    def start_run():
        with closing(tracker["connect"]()) as db:
            db.executescript("create table if not exists runs (n); insert into runs values (1)")
            return db.execute("select count(*) from runs").fetchone()

    start_run()
    with set_up_again():
        assert start_run() == (2,)


@pytest.mark.parametrize("purpose", Purpose)
def test_the_first_look_for_the_temporary_folder_may_come_in_a_diversion(purpose, monkeypatch):
    expected = tempfile.gettempdir()
    monkeypatch.setattr(tempfile, "tempdir", None)
    with diverting(Diversion(purpose, is_provisional=lambda: True)):
        assert tempfile.gettempdir() == expected
