"""Steps that are run again leave the files that an undisturbed run does."""

import json
import mailbox
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from closeranks.files import interception, journal, logs
from closeranks.files.handles import mark_logs, rewind
from closeranks.files.overlay import SCRATCH
from closeranks.files.undo import LostFileError
from tests.unit.files.test_guard import tree

STEPS = 7
LARGE = "x" * 1000


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    interception.install()
    monkeypatch.setenv(SCRATCH, str(tmp_path / "scratch"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logs, "_logs", {})
    yield
    journal._journals.clear()


def go_back(marks, *, is_lost):
    if is_lost:
        journal._journals.clear()
        logs._logs.clear()
    rewind(0, marks[1], marks[0])


def run(folder, step, back_to=None, *, is_lost=False):
    """With a fault as the last step begins."""
    folder.mkdir()
    os.chdir(folder)
    Path("table.csv").write_text("header\n")
    for index in range(STEPS):
        if index == (back_to or 0):
            marks = mark_logs(), journal.mark(0)
        journal.step_begins()
        if index == STEPS - 1 and back_to is not None:
            go_back(marks, is_lost=is_lost)
            for again in range(back_to, index):
                step(again)
        step(index)
    journal._journals.clear()
    return tree(folder)


def history(index):
    path = Path("history.json")
    path.write_text(json.dumps([*(json.loads(path.read_text()) if path.exists() else []), index]))


def history_by_replace(index):
    torch.save([*(torch.load("all.pt") if index else []), index], "all.tmp")
    os.replace("all.tmp", "all.pt")


def drafts(index):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
        draft.write(str(index))
    os.replace(draft.name, "last")
    Path(folder := tempfile.mkdtemp(dir="."), "weights").write_text(LARGE)
    os.rename(folder, f"step{index}")


def rotation(index):
    os.makedirs(f"step{index}/shards")
    Path(f"step{index}/shards/weights").write_text(LARGE)
    if index >= 2:
        shutil.rmtree(f"step{index - 2}")
    if index:
        os.remove("latest")
    os.symlink(f"step{index}", "latest")


def previous(index):
    if index % 5 == 0:
        if index:
            os.rename("last", "previous")
        Path("last").write_text(str(index))


def numbered(index):
    Path(f"sample{len(os.listdir())}").write_text(str(index))


def late_logs(index):
    for name in ("table.csv", "evaluations") if index >= 4 else ():
        is_new = not os.path.exists(name)
        with open(name, "a") as log:
            log.write("head\n" * is_new + f"{index}\n")


def in_place(index):
    with open("table.csv", "r+") as table:
        text = table.read()
        table.seek(0)
        table.write(f"{index}{text}")


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("back_to", [0, 3])
@pytest.mark.parametrize(
    "step", [history, history_by_replace, drafts, rotation, previous, numbered, late_logs, in_place]
)
def test_a_habit(tmp_path, step, back_to, is_lost):
    assert run(tmp_path / "rough", step, back_to, is_lost=is_lost) == run(tmp_path / "calm", step)


def oldest_goes(index):
    Path(f"{len(os.listdir())}-{index}.pt").write_text(LARGE)
    for path in sorted(Path().glob("*.pt"))[:-2]:
        path.unlink()


def shifted(index):
    if index:
        os.replace("last", "previous")
    Path("last").write_text(LARGE + str(index))


@pytest.fixture
def _no_links(monkeypatch):
    monkeypatch.setattr(journal, "_ROOM_FACTOR", float("inf"))


@pytest.mark.parametrize("step", [oldest_goes, shifted, rotation])
def test_files_that_are_too_large_to_copy_come_back(tmp_path, monkeypatch, step):
    monkeypatch.setattr(journal, "MOST_BYTES", 500)
    assert run(tmp_path / "rough", step, 3, is_lost=True) == run(tmp_path / "calm", step)


@pytest.mark.usefixtures("_no_links")
@pytest.mark.parametrize(("step", "what"), [(oldest_goes, "listed and changed"), (shifted, "renamed")])
def test_a_rotation_that_cannot_be_undone_is_named(tmp_path, monkeypatch, step, what):
    monkeypatch.setattr(journal, "MOST_BYTES", 500)
    with pytest.raises(LostFileError, match=f"{what} .*rough"):
        run(tmp_path / "rough", step, 5, is_lost=True)


def lost_in(step, *, leaves_flag):
    marks = mark_logs(), journal.mark(0)
    journal.step_begins()
    step(0)
    if leaves_flag and not os.path.exists("killed"):
        Path("killed").touch()
    go_back(marks, is_lost=True)
    step(0)


def test_small_files_of_the_fatal_step_are_taken_away():
    lost_in(lambda index: (numbered(index), history(index)), leaves_flag=True)
    assert len(list(Path().glob("sample*"))) == 1
    assert Path("history.json").read_text() == "[0]"
    assert not journal.mistake(is_repeated=True)


def test_a_small_file_that_was_taken_for_a_flag_is_named():
    lost_in(history, leaves_flag=False)
    assert "history.json was made in the step" in journal.mistake(is_repeated=True)


@pytest.mark.usefixtures("_no_links")
def test_nothing_is_taken_away_if_what_it_replaced_is_gone(tmp_path, monkeypatch):
    def step(index):
        os.mkdir(f"step{index}")
        Path(f"step{index}/weights").write_text(LARGE)
        if index == 5:
            is_there.append(os.path.exists("step5/stamp"))
            Path("step5/stamp").write_text(LARGE)
            shutil.rmtree("step0")
        history(index)

    is_there = []
    monkeypatch.setattr(journal, "MOST_BYTES", 500)
    assert run(tmp_path / "rough", step, 3, is_lost=True) == run(tmp_path / "calm", step)
    assert is_there == [False, True, False]


def test_a_file_that_was_read_and_cannot_be_put_back_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 0)
    with pytest.raises(LostFileError, match=r"history\.json"):
        run(tmp_path / "rough", history, 3)


def test_flags_and_the_files_of_other_libraries_stay():
    Path("armed").write_text("yes")
    marks = mark_logs(), journal.mark(0)
    Path("empty").write_text("")
    mailbox.Maildir("letters")
    Path("earlier").write_text("1")
    journal.step_begins()
    Path("killed").write_text("at step 1")
    Path("armed").unlink()
    Path("half").write_text(LARGE)
    go_back(marks, is_lost=True)
    assert set(os.listdir()) == {"scratch", "empty", "killed", "letters"}


def test_old_copies_are_let_go(tmp_path):
    for index in range(20):
        journal.mark(0)
        history(index)
    assert len(os.listdir(tmp_path / "scratch" / "journal-0")) <= 5
