"""What a pass had taken in before a fault is the same when the pass is opened again, or the job stops."""

from pathlib import Path

from tests.support.harness import kill, launch, launch_to_failure

SCRIPT = Path(__file__).parent / "scripts" / "reread_data.py"


def assert_as_if_undisturbed(folder, cases, faults):
    calm = launch(folder / "calm", SCRIPT, *cases, ranks=2, spares=0)
    rough = launch(folder / "rough", SCRIPT, *cases, ranks=2, faults=faults, flags=["--max-restarts=30"])
    for ours, theirs in zip(rough.results(), calm.results(), strict=True):
        assert [name for name in theirs if ours[name] != theirs[name]] == []


def two_kills(case, first=0):
    """The second takes the survivor of the first, whose stream is then a batch ahead of its steps."""
    return [kill(1, case, 6), kill(0, f"{case} again", 6, after=first)]


def test_workers_that_read_what_an_update_writes(tmp_path):
    cases = ["no_moments_yet", "moments", "gradient", "parameter", "alias", "shape", "subclass", "collator"]
    assert_as_if_undisturbed(tmp_path, cases, [kill(n % 2, case, 5) for n, case in enumerate(cases)])


def test_a_weight_that_workers_reach_in_no_known_way_is_named(tmp_path):
    run = launch_to_failure(tmp_path, SCRIPT, "library", ranks=2, faults=[kill(1, "library", 5)])
    assert "a worker has read `model.module.wide`" in run.output


def test_a_moment_that_had_no_room_is_named(tmp_path):
    run = launch_to_failure(tmp_path, SCRIPT, "moments", "no_room", ranks=2, faults=[kill(1, "no_room", 5)])
    assert "a worker has read `data.dataset.read:optimizer.state[2]['exp_avg']`" in run.output


def test_steps_that_steer_their_stream_otherwise_when_repeated_go_on(tmp_path):
    launch(tmp_path, SCRIPT, "unrepeatable", ranks=2, faults=[kill(1, "unrepeatable", 6)])


def test_a_repeated_step_that_gets_another_batch_stops_the_job(tmp_path):
    run = launch_to_failure(tmp_path, SCRIPT, "transient", ranks=2, faults=[kill(1, "transient", 6)])
    assert "batch 5 of pass 0 is not the one that its step had before the fault" in run.output


def test_a_stream_after_a_second_fault_within_the_repeated_steps(tmp_path):
    assert_as_if_undisturbed(tmp_path, ["behind", "unread"], two_kills("behind") + two_kills("unread", 2))
