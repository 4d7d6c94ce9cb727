"""A resumed job's set-up overwrites and removes what the steps had written. All of it must come back."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from closeranks.checkpoint import Folder
from closeranks.files.undo import MOST_BYTES
from tests.support.harness import Run

SCRIPT = Path(__file__).parent / "scripts" / "own_files.py"
EPOCHS = SCRIPT.with_name("own_files_in_epochs.py")


def launched(work, name, *arguments, status=0, script=SCRIPT):
    with Run(work / name, script, work, *arguments, ranks=2, spares=0) as run:
        assert run.wait() == status, run.output
    return run.output


def alone(work, name, *arguments, status=0):
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SCRIPT, work, *arguments], env=variables, capture_output=True)
    assert done.returncode == status, done.stderr.decode()


def files_of(work):
    """An HDF5 file holds times, so `result.json` has its contents."""
    paths = (path for path in (work / "out").rglob("*") if path.is_file() and path.suffix != ".h5")
    return {str(path.relative_to(work)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    work = tmp_path_factory.mktemp("calm")
    launched(work, "only")
    return files_of(work)


def test_after_a_lost_rank_two_sigterms_and_a_run_with_nothing_left_to_do(calm, tmp_path):
    launched(tmp_path, "first", "--lose=5", "--stop=term", status=143)
    (tmp_path / "out" / "STOP").write_text("at once\n")
    launched(tmp_path, "second", "--stop=term", "--at=9", status=143)
    launched(tmp_path, "third", "--lose=11")
    assert files_of(tmp_path) == calm
    launched(tmp_path, "fourth")
    assert files_of(tmp_path) == calm


def test_from_the_checkpoint_that_the_agent_has_saved(calm, tmp_path):
    assert "Step 5 is safe" in launched(tmp_path, "first", "--stop=bug", "--at=5", status=1)
    launched(tmp_path, "second")
    assert files_of(tmp_path) == calm


def test_a_damaged_copy_sends_the_job_to_the_checkpoint_before(calm, tmp_path):
    launched(tmp_path, "first", "--stop=term", status=143)
    for copy in Folder(tmp_path / "checkpoints").path_of(8).glob("*.file"):
        copy.write_bytes(copy.read_bytes()[::-1])
    assert "at step 6" in launched(tmp_path, "second")
    assert files_of(tmp_path) == calm


def test_a_file_that_is_too_large_to_keep_stops_the_resume_by_name(tmp_path):
    launched(tmp_path, "first", "--stop=term", status=143)
    with (tmp_path / "out" / "samples" / "video.bin").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    assert "samples/video.bin, which the steps had written" in launched(tmp_path, "second", status=1)


def test_with_a_loop_for_each_epoch(tmp_path):
    launched(tmp_path / "calm", "only", script=EPOCHS)
    launched(tmp_path / "rough", "first", "--lose", "--stop", script=EPOCHS, status=143)
    launched(tmp_path / "rough", "second", script=EPOCHS)
    assert files_of(tmp_path / "rough") == files_of(tmp_path / "calm")


def test_a_set_up_that_builds_on_what_the_steps_saved_is_refused(tmp_path):
    launched(tmp_path, "first", "--stop", "--warm", script=EPOCHS, status=143)
    output = launched(tmp_path, "second", "--warm", script=EPOCHS, status=1)
    assert "model.pt, which the steps had written, and `reference.weight`" in output
    (Folder(tmp_path / "checkpoints").path_of(8) / "resume-anyway").touch()
    launched(tmp_path, "third", "--warm", script=EPOCHS)


def test_without_the_launcher(tmp_path):
    alone(tmp_path / "calm", "only")
    alone(tmp_path / "rough", "first", "--stop=term", status=143)
    alone(tmp_path / "rough", "second")
    assert files_of(tmp_path / "rough") == files_of(tmp_path / "calm")
