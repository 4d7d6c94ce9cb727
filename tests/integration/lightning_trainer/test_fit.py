"""Our Trainer ends as the stock one does: weights, metrics, events, logs and checkpoints, faults or none."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import harness
from tests.support.harness import fault, kill
from tests.support.ports import free_port

HERE = Path(__file__).parent
SCRIPT = HERE / "scripts" / "fit.py"
PATHS = [HERE / "preload", harness.SCRIPTS, *filter(None, [os.environ.get("PYTHONPATH")])]
ENV = {"PYTHONPATH": os.pathsep.join(map(str, PATHS)), "OMP_NUM_THREADS": "1"}
CASES = ["ddp", "manual", "stream", "begun", "resumed", "twice", "fp16", "fsdp", "fsdp_resumed"]
ORIGINS = {"resumed": "begun", "fsdp_resumed": "fsdp"}
REHEARSED = ["fp16", "fsdp"]
ON_GPU = {"gpu": True, "fork": False}
FAULTS = {
    "ddp": [
        (0, "backward", 0),
        (1, "validation_batch_end", 1),
        (1, "save_checkpoint", 1),
        (0, "logged", 2),
        (1, "train_epoch_end", 3),
        (0, "saved", 4),
        (0, "train_epoch_end", 6),
        (1, "backward", 8),
    ],
    "manual": [(1, "backward", 3), (0, "train_epoch_start", 8), (1, "validation_end", 16), (0, "logged", 32)],
    "stream": [(0, "train_batch_end", 1), (1, "saved", 4), (0, "backward", 5), (0, "train_end", 8)],
    "resumed": [(0, "backward", 5), (1, "train_batch_start", 7), (0, "backward", 12)],
    "twice": [(0, "backward", 3), (1, "backward", 6), (0, "saved", 10), (1, "backward", 14)],
    "fp16": [(1, "train_batch_start", 2), (0, "backward", 4), (0, "saved", 10)],
    "fsdp": [
        (1, "backward", 2),
        (1, "save_checkpoint", 3),
        (0, "validation_batch_end", 4),
        (1, "backward of batch 3", 4),  # After a validation in the middle of an update.
        (0, "saved", 6),
    ],
    "fsdp_resumed": [(0, "backward", 6), (1, "saved", 9)],
}


def start(folder, *cases, **options):
    return harness.Run(folder, SCRIPT, "ours", *cases, ranks=2, env=ENV, **options)


def run_with_kills(folder, *cases, **options):
    """With `--rehearse`, the first kill waits until a spare has."""
    kills = [kill(rank, f"{case}:{point}", step) for case in cases for rank, point, step in FAULTS[case]]
    rehearses = cases[0] in REHEARSED
    waits = [fault("wait", 1, f"{cases[0]}:train_batch_start", 2, file="go")] * rehearses
    with start(folder, *cases, faults=waits + kills, flags=["--rehearse"] * rehearses, **options) as run:
        if rehearses:
            assert not run.wait_for("spare_rehearsed")["problem"]
            (folder / "go").touch()
        run.check_finished()
    assert sorted(run.lost_ranks()) == sorted(each["rank"] for each in kills), run.output


def run_under_torchrun(folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", SCRIPT, *arguments]
    env = {**os.environ, **ENV, "TEST_FOLDER": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_same(folder, reference, *cases):
    for name in (f"{case}{rank}.json" for case in cases for rank in range(2)):
        ours, theirs = (json.loads((each / name).read_text()) for each in (folder, reference))
        assert ours == theirs, name


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    run_under_torchrun(folder, "stock", *CASES)
    return folder


def test_with_no_fault_and_then_sigterm_on_one_rank(reference, tmp_path):
    cases = ["ddp", "begun", "resumed", "fsdp"]
    with start(tmp_path, *cases, "stopped", spares=0) as run:
        assert run.wait() == 143, run.output
    assert "told to stop" in run.output
    assert_same(tmp_path, reference, *cases)
    assert torch.load(tmp_path / "stopped" / "on_exception.ckpt")["global_step"] == 3


def test_under_torchrun(reference, tmp_path):
    run_under_torchrun(tmp_path, "ours", "ddp")
    assert_same(tmp_path, reference, "ddp")


@pytest.mark.parametrize("cases", ["ddp manual", "stream twice resumed fsdp_resumed", *REHEARSED])
def test_kills_of_either_rank(reference, cases, tmp_path):
    """Both ranks are replacements by the time that a job's second trainer begins."""
    cases = cases.split()
    for case in ORIGINS.keys() & cases:
        shutil.copytree(reference / ORIGINS[case] / "saved", tmp_path / case / "saved")
    run_with_kills(tmp_path, *cases)
    assert_same(tmp_path, reference, *cases)


@pytest.mark.gpu
@pytest.mark.parametrize("case", REHEARSED)
def test_on_nccl_with_a_spare_that_has_rehearsed(case, tmp_path):
    """The stock trainer needs a GPU for each rank, so the reference is ours with no fault."""
    with start(tmp_path / "calm", case, spares=0, **ON_GPU) as calm:
        run_with_kills(tmp_path / "rough", case, spares=2, **ON_GPU)
        calm.check_finished()
    assert_same(tmp_path / "rough", tmp_path / "calm", case)


@pytest.mark.parametrize("case", ["train_start", "epoch_start", "setup", "trainer"])
def test_workers_begin_again_from_what_they_saw_before_the_hooks(case, tmp_path):
    """Lightning starts the first epoch's workers before `on_train_start`."""
    script = HERE / "scripts" / "hooked_data.py"
    faults = [kill(1, case, 2), kill(0, case, 4), kill(1, case, 28)]
    harness.launch(tmp_path / "calm", script, case, ranks=2, spares=0, env=ENV)
    harness.launch(tmp_path / "rough", script, case, ranks=2, faults=faults, env=ENV)
    assert_same(tmp_path / "rough", tmp_path / "calm", case)
