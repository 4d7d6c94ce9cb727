"""A newcomer runs the code that the job started with, comes to the same values, and spoils no file."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import harness
from tests.support.harness import Run, fault, kill, launch, wait_until

SCRIPTS = Path(__file__).parent / "scripts"
LOOP = """import saboteur, torch, closeranks as cr
job = cr.init()
print(f"stamp {job.rank} {STAMP}\\n", end="")
model = cr.replicate(torch.nn.Linear(1, 1), groups=job.groups)
for step in job.steps(4):
    with step:
        saboteur.enter(step)
        saboteur.reach("kill")
"""


def with_ready_spares(folder, text, *, spares, **options):
    (script := folder / "train.py").write_text(text)
    faults = [fault("wait", 0, "start", 1, file="go"), kill(1, "kill", 2)]
    with Run(folder, script, ranks=2, spares=spares, faults=faults, **options) as run:
        run.wait_for("spare_ready", spares)
        (folder / "go").touch()
        return run.check_finished()


def stamps_of_rank_1(run):
    lines = [line for line in run.output.splitlines() if line.startswith("stamp 1")]
    assert len(lines) == 2, run.output
    return set(lines)


@pytest.mark.parametrize("spares", [0, 1])
def test_a_careless_set_up_comes_out_the_same_after_everything_was_edited(spares, tmp_path):
    script = Path(shutil.copy(SCRIPTS / "careless.py", tmp_path))
    for name in ("helper", "late"):
        (tmp_path / f"{name}.py").write_text("VERSION = 'one'")
    (tmp_path / "settings.json").write_text('{"rate": 1}')
    faults = [fault("wait", 0, "start", 3, file="edited"), kill(0, "kill", 3), kill(1, "kill", 6)]
    with Run(tmp_path, script, ranks=2, spares=spares, faults=faults) as run:
        wait_until(lambda: (tmp_path / "fault0").exists() or run.process.poll() is not None, "step 3")
        if spares:
            run.wait_for("spare_ready")
        script.write_text(script.read_text().replace("script one", "script two"))
        (tmp_path / "helper.py").unlink()
        (tmp_path / "late.py").write_text("VERSION = 'the second'")
        (tmp_path / "settings.json").write_text('{"rate": 2}')
        (tmp_path / "edited").touch()
        run.check_finished()
    assert run.lost_ranks() == [0, 1], run.output
    said = [json.loads(line) for line in run.output.splitlines() if line.startswith("[")]
    for rank in range(2):
        first, newcomer = (values for values in said if values[0] == rank)
        assert newcomer == first
        out = tmp_path / f"out{rank}"
        assert (out / "log.txt").read_text().split() == ["header", *"01234567"]
        assert torch.load(out / "best.pt") == "trained"
        assert (out / "late.txt").read_text() == "one"
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_a_package_that_pip_put_on_the_path_is_a_library(tmp_path):
    """Each of its modules refuses a second import, as native ones do. The user's own lie beside them."""
    once = "import sys\nassert __name__ not in vars(sys)\nvars(sys)[__name__] = 1\n"
    for name in ("vendor/__init__.py", "single.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(once)
    (tmp_path / "vendor-1.0.dist-info").mkdir()
    (tmp_path / "vendor-1.0.dist-info/RECORD").write_text("vendor/__init__.py,,\r\n\r\nsingle.py,,\r\n")
    (tmp_path / "vendor_tools.py").write_text("import time\nSTAMP = time.time()")
    script = "import vendor, single, vendor_tools\n" + LOOP.replace("STAMP", "vendor_tools.STAMP")
    path = os.pathsep.join(map(str, filter(None, [tmp_path, harness.SCRIPTS, os.environ.get("PYTHONPATH")])))
    run = with_ready_spares(tmp_path, script, spares=1, fork=False, env={"PYTHONPATH": path})
    assert run.lost_ranks() == [1], run.output
    assert len(stamps_of_rank_1(run)) == 1


def test_a_script_that_cannot_run_twice_in_a_process_gets_a_fresh_one(tmp_path):
    script = "import prometheus_client, time\nprometheus_client.Counter('steps', '')\nSTAMP = time.time()\n"
    run = with_ready_spares(tmp_path, script + LOOP, spares=2)
    assert run.lost_ranks() == [1, 1, 1], run.output
    assert run.output.count("as its script ran for a second time") == 2
    assert len(stamps_of_rank_1(run)) == 1


def test_a_spare_does_nothing_beside_a_script_that_never_calls_init(tmp_path):
    script = tmp_path / "plain.py"
    script.write_text(
        "import os, time\n"
        f"open(f'{tmp_path}/ran-{{os.getpid()}}', 'w').close()\n"
        "time.sleep(1)  # A spare that was going to run has had its chance.\n"
    )
    run = launch(tmp_path, script, ranks=1, fork=False)
    assert len(run.events("worker_started")) == 2
    assert [file.name for file in tmp_path.glob("ran-*")] == [f"ran-{run.pids()[0]}"]


@pytest.mark.parametrize("flags", [["--spares=0"], ["--rehearse"]])
def test_what_the_loop_keeps_in_the_set_ups_temporary_places_outlives_a_kill_and_an_exception(
    flags, tmp_path
):
    (temporary := tmp_path / "tmp").mkdir()
    faults = [fault("wait", 0, "start", 2, file="go"), kill(0, "start", 3), fault("raise", 1, "start", 4)]
    with Run(tmp_path, SCRIPTS / "temporary.py", ranks=2, faults=faults, flags=flags) as run:
        if "--rehearse" in flags:
            run.wait_for("spare_rehearsed")
        (tmp_path / "go").touch()
        run.check_finished()
    assert run.lost_ranks() == [0, 1], run.output
    assert all(result["found"] == [result["expected"]] * 5 for result in run.results())
    kept = [path for path in temporary.rglob("*") if path.is_file() and b"trained since" in path.read_bytes()]
    assert len(kept) == 4, "only those of mkdtemp and mkstemp stay"


def test_no_removed_file_of_the_set_up_comes_back_and_none_of_a_failure_stays(tmp_path):
    """The last kill goes back to the loop's final checkpoint."""
    faults = [kill(0, "start", 6), fault("raise", 0, "start", 7), kill(1, "start", 5), kill(0, "after_loop")]
    run = launch(tmp_path, SCRIPTS / "rotating.py", tmp_path / "checkpoints", ranks=2, faults=faults)
    files = {"old": "trained" * 99, "status": "running", "log": "once"}
    assert [(result["seen"], result["files"]) for result in run.results()] == [("trained" * 99, files)] * 2
