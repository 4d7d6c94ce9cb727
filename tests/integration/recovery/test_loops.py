"""Loops that change state around their commit still end with the same bits, or the job says why it cannot."""

import pytest

from tests.support.harness import Run, fault, kill, launch, launch_to_failure

FAULTS = {
    "gan": [kill(0, "second_backward", 0), kill(1, "second_backward", 4), kill(0, "backward", 8)],
    "meter": [kill(1, "updated", 0), kill(0, "updated", 5), kill(1, "vote", 8)],
    "plateau": [kill(1, "updated", 0), kill(0, "updated", 6)],
    "early": [kill(1, "backward", 0), kill(0, "backward", 6)],
    "frozen": [kill(0, "backward", 6)],
    "momentum": [kill(1, "backward", 6)],
    "differing": [kill(1, "backward", 3), kill(1, "backward", 6)],
    "after_block": [kill(1, "backward", 6)],
    "swapping": [kill(1, "evaluation", 5)],
    "seldom": [kill(1, "updated", 5)],
}


@pytest.mark.parametrize("kind", FAULTS)
def test_state_may_change_at_any_moment(kind, tmp_path):
    calm = launch(tmp_path / "calm", "loops.py", kind, ranks=2, spares=0)
    assert len(calm.output.splitlines()) == 1, calm.output
    rough = launch(tmp_path / "rough", "loops.py", kind, ranks=2, faults=FAULTS[kind])
    assert rough.results() == calm.results()


@pytest.mark.parametrize("kind", ["own_ddp", "plain_ddp", "late_group", "quiet", "masked"])
def test_what_the_user_made_themselves_recovers(kind, tmp_path):
    faults = [kill(0, "start", 0), kill(1, "backward", 4), kill(0, "start", 8)]
    rough = launch(tmp_path / "rough", "loops.py", kind, ranks=2, faults=faults)
    assert rough.results() == launch(tmp_path / "calm", "loops.py", kind, ranks=2, spares=0).results()


@pytest.mark.parametrize(
    ("kind", "faults", "message"),
    [
        ("static_graph", [], "cannot take static_graph=True"),
        ("stock_group", [], "Leave backend= out"),
        ("uneven", [], "Every rank must run the same steps"),
        ("unrepeatable", [kill(1, "backward", 3)], "data= cannot be replayed"),
        ("plateau", [kill(1, "updated", 3)], "The state of rank 1 is lost"),
        ("differing", [kill(1, "backward", 3)], "The state of rank 1 is lost"),
        ("momentum", [kill(1, "backward", 6)], "The state of rank 1 is lost"),
        ("swapping", [kill(1, "evaluation", 5)], "The state of rank 1 is lost"),
        ("plain", [kill(1, "after_loop")], "The loop was already over"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_job_that_cannot_go_on_exactly_stops_and_says_why(kind, faults, message, tmp_path):
    run = launch_to_failure(
        tmp_path, "loops.py", kind, "--snapshot-every=0", ranks=2, spares=0, faults=faults
    )
    assert message in run.output
    assert not run.events("recovered")


@pytest.mark.parametrize("where", ["short above", "short inside"])
def test_a_break_where_one_ranks_data_ends_stops_the_job_at_once(where, tmp_path):
    run = launch_to_failure(tmp_path, "leaving.py", where, ranks=2, spares=0)
    assert "data= ended on some ranks before the others: in step 3" in run.output
    assert not run.events("fault")


@pytest.mark.parametrize("way", ["raise", "exit"])
def test_a_loss_in_the_step_that_an_exception_ends(way, tmp_path):
    with Run(tmp_path / "rough", "leaving.py", way, ranks=2, faults=[kill(0, "below", 6)]) as rough:
        rough.check_finished()
    assert rough.results() == launch(tmp_path / "calm", "leaving.py", way, ranks=2, spares=0).results()


def test_without_snapshots_a_small_state_still_survives_a_loss_in_the_first_step(tmp_path):
    job = "loops.py", "plateau", "--snapshot-every=0"
    rough = launch(tmp_path / "rough", *job, ranks=2, faults=[kill(1, "updated", 0)])
    assert rough.results() == launch(tmp_path / "calm", *job, ranks=2, spares=0).results()


def test_the_same_failure_twice_at_one_step_ends_the_job_with_its_traceback(tmp_path):
    run = launch_to_failure(
        tmp_path, "loops.py", "plain", ranks=2, faults=[fault("raise", 1, "start", 5, times=9)]
    )
    ending = run.output[run.output.rindex("closeranks: rank 1") :]
    assert 'raise ArithmeticError("a planted bug")' in ending
    assert "The same failure happened twice at step 5" in ending
    assert run.lost_ranks() == [1, 1]


def test_max_restarts_bounds_the_replacements(tmp_path):
    faults = [kill(1, "start", 2), kill(0, "start", 5)]
    run = launch_to_failure(tmp_path, "loops.py", "plain", ranks=2, faults=faults, flags=["--max-restarts=1"])
    assert len(run.events("recovered")) == 1 and "--max-restarts" in run.output
