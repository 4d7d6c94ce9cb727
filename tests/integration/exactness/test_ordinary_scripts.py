"""The ordinary scripts of the shared data, with a kill at every step, on the two ranks in turn."""

import os
import re

import pytest

from tests.support.harness import Run

NAMES = """
    add_param_group after_loop attribute best_loss big_buffer counter data_rows data_swap early_stop
    ema_forgotten final_save first_pause harmless head_only_clip loader_changed local_sgd optimizer_forgotten
    own_rng powersgd rare_branch scaler_forgotten scheduler teacher
"""
MOST_STEPS = 40


def start(folder, script, kills=()):
    variables = {"OUT": str(folder), "FAULT": ",".join(kills), "PYTHONDONTWRITEBYTECODE": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(script.parent), os.environ.get("PYTHONPATH")])
    )
    return Run(folder, script, ranks=2, spares=int(bool(kills)), flags=["--max-restarts=99"], env=variables)


def results(folder, script, kills=()):
    with start(folder, script, kills) as run:
        run.check_finished()
    assert len(run.lost_ranks()) == len(list(folder.glob("fault-*"))) >= bool(kills), run.output
    return {path.name: path.read_text() for path in folder.glob("result-*")}


@pytest.mark.parametrize("name", NAMES.split())
def test_a_kill_at_every_step_changes_nothing(name, shared_data, tmp_path):
    script = shared_data / "scripts" / f"{name}.py"
    rank, step, phase = re.match(r"# fault=(\d+):(\d+):(\w+)", script.read_text()).groups()
    kills = [f"{(int(rank) + int(step) + each) % 2}:{each}:{phase}" for each in range(MOST_STEPS)]
    calm = results(tmp_path / "calm", script)
    assert calm and results(tmp_path / "rough", script, kills) == calm


def test_an_iterator_of_the_scripts_own_is_refused_by_name(shared_data, tmp_path):
    with start(tmp_path, shared_data / "scripts" / "own_iterator.py") as run:
        assert run.wait() != 0
    assert "`batches` is an iterator" in run.output
