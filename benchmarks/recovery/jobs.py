"""Starts and watches each contender's job."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

WORKLOADS = str(Path(__file__).with_name("workloads.py"))


def enter_private_network():
    """torchrun and torchft listen on every interface, so everything runs again in a namespace of its own."""
    if "BENCHMARK_NETWORK" not in os.environ:
        os.environ |= {"BENCHMARK_NETWORK": "private", "GLOO_SOCKET_IFNAME": "lo"}
        os.execvp(
            "unshare", ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-", *sys.orig_argv]
        )


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the job made no progress; see console.txt in its folder")
        time.sleep(0.1)
    return found


def read_lines(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


class Job(ExitStack):
    def __init__(
        self, contender, folder, *arguments, ranks=3, spares=1, flags=(), peer_python=sys.executable
    ):
        super().__init__()
        self.contender, self.folder, self.ranks, self.spares = (
            contender,
            Path(folder, contender),
            ranks,
            spares,
        )
        self.folder.mkdir(parents=True)
        self._python = peer_python
        self._script = [WORKLOADS, contender, str(self.folder), *map(str, arguments)]
        self._console = self.enter_context((self.folder / "console.txt").open("a"))
        self._read, self._steps = 0, []
        common = [f"--nproc-per-node={ranks}", "--max-restarts=1000"]
        if contender == "closeranks":
            ours = [f"--spares={spares}", f"--run-dir={self.folder / 'run'}", *flags]
            self._start([sys.executable, "-m", "closeranks", "run", *common, *ours, *self._script])
        elif contender == "torchrun":
            self._start(
                [
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    *common,
                    "--master-addr=127.0.0.1",
                    *self._script,
                ]
            )
        else:
            tuned = ["--heartbeat_timeout_ms=300", "--join_timeout_ms=200", "--quorum_tick_ms=10"]
            lighthouse = [str(Path(peer_python).with_name("torchft_lighthouse")), "--bind=127.0.0.1:29510"]
            self._start(
                [*lighthouse, f"--min_replicas={max(ranks - 1, 2)}", *tuned * (contender == "torchft-tuned")]
            )
            for rank in range(ranks):
                self.start_replica(rank)

    def _start(self, command, **variables):
        variables = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        process = subprocess.Popen(command, stdout=self._console, stderr=self._console, env=variables)
        self.callback(self._stop, process)

    @staticmethod
    def _stop(process):
        process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()

    def start_replica(self, rank):
        source = str(Path(__file__).resolve().parents[2] / "src")
        place = {
            "REPLICA": str(rank),
            "REPLICAS": str(self.ranks),
            "TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510",
        }
        self._start([self._python, *self._script], PYTHONPATH=source, **place)

    def steps(self):
        """The committed steps so far. Only what is new is parsed, to keep out of the job's way."""
        with suppress(FileNotFoundError), (self.folder / "steps.jsonl").open("rb") as file:
            file.seek(self._read)
            whole, _, _ = file.read().rpartition(b"\n")
            self._read += len(whole) + bool(whole)
            self._steps += map(json.loads, whole.splitlines())
        return self._steps

    def events(self, name):
        return [event for event in read_lines(self.folder / "run" / "events.jsonl") if event["event"] == name]

    def kill(self, rank):
        """SIGKILL the process that last committed for `rank`. Returns the time and its id."""
        pid = next(line["pid"] for line in reversed(self.steps()) if line["rank"] == rank)
        killed_at = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        if self.contender.startswith("torchft"):  # As an orchestrator would.
            self.start_replica(rank)
        return killed_at, pid
