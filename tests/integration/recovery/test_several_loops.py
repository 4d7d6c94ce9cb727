"""Recovery and resume in any of a script's loops, between them, and after the last."""

import pytest

from tests.support.harness import Run, fault, kill, launch, launch_to_failure

PAIR = {"ranks": 2, "spares": 0}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    run = launch(tmp_path_factory.mktemp("calm"), "several_loops.py", **PAIR)
    assert len(run.output.splitlines()) == 1, run.output
    return run.results()


def test_a_kill_in_each_loop_between_them_and_after_the_last(calm, tmp_path):
    faults = [
        kill(1, "epoch 0", 2),
        kill(0, "epoch 1", 0),
        kill(1, "after epoch 1"),
        kill(0, "epoch 2", 3),
        kill(0, "after epoch 2"),
        kill(1, "distilling", 4),
        kill(0, "after_loop"),
    ]
    assert launch(tmp_path, "several_loops.py", faults=faults, ranks=2).results() == calm


@pytest.mark.parametrize(("point", "step"), [("epoch 2", 2), ("after epoch 1", None), ("distilling", 5)])
def test_a_job_that_ended_there_resumes_there(point, step, calm, tmp_path):
    arguments = "several_loops.py", tmp_path / "checkpoints"
    flags = ["--max-restarts=0"]
    launch_to_failure(tmp_path / "first", *arguments, faults=[kill(1, point, step)], flags=flags, **PAIR)
    later = [kill(0, "distilling", 6), kill(1, "after_loop")]
    with Run(tmp_path / "second", *arguments, faults=later, **PAIR) as run:
        run.check_finished()
    assert "Resumed from" in run.output
    assert run.results() == calm


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("steered"), "steered_between_loops.py", **PAIR).results()


def test_newcomers_go_the_way_that_the_weights_had_decided(steered, tmp_path):
    """A kill between two loops replaces both ranks, so that no survivor is there to disagree."""
    faults = [
        kill(1, "epoch 3", 1),
        kill(0, "hard samples", 3),
        kill(1, "after hard samples"),
        kill(0, "after by a shape"),
    ]
    assert launch(tmp_path, "steered_between_loops.py", faults=faults, **PAIR).results() == steered


def test_so_does_a_resumed_job(steered, tmp_path):
    arguments = "steered_between_loops.py", tmp_path / "checkpoints"
    faults = [kill(1, "hard samples", 3)]
    launch_to_failure(tmp_path / "first", *arguments, faults=faults, flags=["--max-restarts=0"], **PAIR)
    assert launch(tmp_path / "second", *arguments, **PAIR).results() == steered


def test_the_code_between_loops_leaves_files_and_tensorboard_as_with_no_fault(tmp_path):
    """Rank 1 does as rank 0 does, and is never lost."""
    boards = pytest.importorskip("tensorboard.backend.event_processing.event_multiplexer")
    launch(tmp_path, "files_between_loops.py", faults=[kill(0, "epoch 1"), kill(0, "epoch 3")], ranks=2)

    def left_by(rank):
        runs = boards.EventMultiplexer().AddRunsFromDirectory(str(tmp_path / f"boards{rank}")).Reload()
        names = [name for name, tags in runs.Runs().items() if tags["scalars"]]
        out = tmp_path / f"out{rank}"
        values = sorted((event.step, event.value) for name in names for event in runs.Scalars(name, "bias"))
        return values, sorted(path.relative_to(out) for path in out.rglob("*"))

    assert len(left_by(1)[0]) == 4
    assert left_by(0) == left_by(1)


def test_a_bug_after_the_loop_is_tried_once_more_and_an_exit_status_is_not(tmp_path):
    bug = fault("raise", 1, "after epoch 0", times=9)
    run = launch_to_failure(tmp_path / "bug", "several_loops.py", faults=[bug], **PAIR)
    assert "The same failure happened twice" in run.output and run.lost_ranks() == [1, 1]
    run = launch_to_failure(
        tmp_path / "exit", "several_loops.py", faults=[fault("exit", 1, "after epoch 0")], **PAIR
    )
    assert "The loop was already over" in run.output and not run.events("recovered")
