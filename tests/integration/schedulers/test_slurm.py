"""The example batch script under a real Slurm. Only its size and its ranks' device are changed, by flags."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.integration.cluster.harness import Job
from tests.integration.cluster.network import SCRIPTS, Network
from tests.integration.schedulers.slurm import Slurm
from tests.support.harness import wait_until

EXAMPLE = Path(__file__).parents[3] / "examples/cluster/train.sbatch"


class BatchJob(Job):
    """Its agents are Slurm's children, so only their files show what they do."""

    def __init__(self, slurm, folder, *arguments, hosts, spare_hosts):
        super().__init__(folder, "train.py", nodes=hosts)
        self.slurm = slurm
        variables = self.variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        flags = [f"--nnodes={hosts}", "--nproc-per-node=1", "--spares=0", "--start-method=forkserver"]
        size = [f"--nodes={hosts + spare_hosts}", "--time=30", "--output=output.txt"]
        command = ["sbatch", "--parsable", *size, EXAMPLE, *flags, SCRIPTS / "train.py", *arguments]
        self.allow(0)
        self.number = slurm.run(*command, env=variables, cwd=self.folder).strip()
        self.run_dir = self.folder / "runs" / self.number

    @property
    def output(self):
        path = self.folder / "output.txt"
        return path.read_text(errors="replace") if path.exists() else str(self.slurm.job(self.number))

    def until(self, condition, what):
        def check():
            has_ended = self.events("job_ended")
            found = condition()
            assert found or not has_ended, f"the job ended before {what}"
            return found

        return wait_until(check, what, 120)

    def update(self, *fields):
        self.slurm.run("scontrol", "update", f"JobId={self.number}", *fields)

    def next_state(self):
        def left():
            time.sleep(0.3)  # Each look starts a process.
            fields = self.slurm.job(self.number)
            return fields["JobState"] not in ("RUNNING", "COMPLETING") and fields

        return wait_until(left, "the job's end in Slurm", 120)

    def finish(self):
        self.allow(1 << 30)
        fields = self.next_state()
        assert (fields["JobState"], fields["ExitCode"]) == ("COMPLETED", "0:0")
        return [json.loads((self.folder / f"result{rank}.json").read_text()) for rank in range(self.nodes)]


@pytest.fixture
def slurm():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # Short: a socket's path may have 108 bytes.
        Network() as network,
        Slurm(Path(folder), network.switch, nodes=5) as made,
    ):
        yield made


def test_a_job_that_outlives_an_eviction_and_a_lost_node_completes(slurm, calm, tmp_path):
    with BatchJob(slurm, tmp_path / "job", "fsdp", hosts=3, spare_hosts=2) as job:
        job.wait_for("spare_host_ready", 2)
        job.run_to(step := 2)
        assert slurm.job(job.number)["MinMemoryNode"] == "0"

        evict = "-m", "closeranks", "evict", job.run_dir, "--host", slurm.nodes[1], "--no-wait"
        slurm.run(sys.executable, *evict)
        while not job.events("recovered"):
            job.run_to(step := step + 1)
        job.run_to(step + 2)
        job.until(lambda: "This host is excluded" in job.output, "the evicted host's end")

        worker = [entry.pid for entry in job.log("held") if entry.rank == 2][-1]
        slurm.lose_node(slurm.nodes[2], psutil.Process(worker).ppid())
        assert job.finish() == calm("fsdp")
        assert [(fault["cause"], fault["host"].rpartition("-")[0]) for fault in job.events("fault")] == [
            ("evicted", slurm.nodes[1]),
            ("host_lost", slurm.nodes[2]),
        ]
        assert f"{slurm.nodes[1]}: task 1: Exited with exit code" not in job.output


def test_the_time_limit_ends_in_a_checkpoint_and_the_requeued_job_resumes(slurm, calm, tmp_path):
    arguments = "fsdp", "--loader-workers=1", "--checkpoints", tmp_path / "checkpoints"
    with BatchJob(slurm, tmp_path / "job", *arguments, hosts=3, spare_hosts=1) as job:
        job.run_to(step := 5)
        job.update("TimeLimit=2")
        while not job.events("job_ended"):
            assert step < 55, "the time limit's signal never came"
            job.allow(step := step + 1)
            time.sleep(1.5)  # Slurm looks at time limits every 30 s. Until then the job trains slowly.
        fields = job.next_state()
        assert (fields["JobState"], fields["Restarts"]) == ("PENDING", "1")
        (saved,) = (tmp_path / "checkpoints").glob("step-*")
        (job.folder / "log").unlink()

        # Slurm would wait two minutes. A node refuses the job within the second in which it last ended it.
        job.update("TimeLimit=30", "StartTime=now+2")
        wait_until(lambda: job.log("held"), "the requeued job")
        assert job.finish() == calm("fsdp")
        assert min(entry.step for entry in job.log("committed")) == int(saved.name.removeprefix("step-")) >= 5
