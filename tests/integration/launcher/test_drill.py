"""A drill passes a sound script, names what was lost, and says when it can prove nothing."""

import os
import re
import subprocess
import sys

from tests.integration.exactness.jobs import prepare
from tests.support import loops
from tests.support.harness import DEADLINE, SCRIPTS
from tests.support.loops import Kind


def drill(folder, script, *arguments, **more):
    flags = ["--nproc-per-node=2", "--spares=1", "--start-method=forkserver", "--heartbeat-timeout=0.5"]
    command = [sys.executable, "-m", "closeranks", "drill", *flags, SCRIPTS / script, *arguments]
    variables = os.environ | {"TEST_FOLDER": str(folder), "CUDA_VISIBLE_DEVICES": ""} | more
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=DEADLINE, check=False
    )
    return done.returncode, done.stdout + done.stderr


def test_a_sound_script_passes(tmp_path):
    status, output = drill(tmp_path, "ddp.py", "--scaler")
    assert status == 0 and "every bit of state was the same in all 30 steps" in output, output


def test_found_state_is_listed_and_a_lost_variable_is_named(tmp_path):
    lossy = Kind(
        "cache = cr.transient([])",
        after="cache.append(i)\ntally = len(cache)",
        outside="import closeranks as cr",
    )
    arrays = Kind("drawn = []", after="drawn.append(np.full((2, 2), i, 'f'))")
    text = loops.source(["averaged_model", "hooks", "junk", "containers", arrays, lossy], declared=False)
    script, variables = prepare(tmp_path, text)
    status, output = drill(tmp_path, script, **variables)
    assert status == 1 and re.search(
        r"The first difference is after step \d+, on rank \d: tally\.", output
    ), output
    listed, clocks = (
        output.partition(heading)[2].splitlines()[0] for heading in ("and compared:", "not compared:")
    )
    assert {"model,", "opt,", "history,", "ema.n_averaged,"} <= set(listed.split()), output
    assert clocks == " began.", output


def test_a_script_that_does_not_repeat_itself_is_told_so(tmp_path):
    status, output = drill(tmp_path, "loops.py", "unrepeatable")
    assert status == 2 and "not deterministic by itself" in output and "the batch" in output, output
