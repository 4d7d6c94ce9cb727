"""Runs the demo's two jobs, and shows them."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

RANKS, VICTIM = 3, 1


@dataclass(frozen=True)
class Demo:
    text: bytes
    steps: int
    gpu: bool
    folder: Path

    def run(self) -> bool:
        """Returns whether every rank ended with the same weights in both jobs."""
        console = Console(highlight=False, markup=False, soft_wrap=True)
        (self.folder / "text.txt").write_bytes(self.text)
        fatal_step = self.steps // 2
        console.print(
            f"A small GPT learns {len(self.text):,} bytes of text, in {self.steps} steps on {RANKS} ranks."
        )
        console.print("\nFirst, undisturbed.", style="bold")
        calm = self._train(console, "undisturbed")
        console.print(
            f"\nThen again, and rank {VICTIM} gets SIGKILL in step {fatal_step}'s backward pass.",
            style="bold",
        )
        rough = self._train(console, "disturbed", str(VICTIM), str(fatal_step))
        console.print(
            f"\nSHA-256 of the weights\n  undisturbed  {', '.join(calm)}\n  recovered    {', '.join(rough)}"
        )
        is_same = calm == rough and len(calm) == 1
        verdict = "The weights match, bit for bit." if is_same else "The weights DIFFER."
        console.print(verdict, style="bold green" if is_same else "bold red")
        return is_same

    def _train(self, console: Console, name: str, *fault: str) -> list[str]:
        """Returns the distinct digests of the ranks' weights."""
        command = [
            sys.executable,
            "-m",
            "closeranks",
            "run",
            f"--nproc-per-node={RANKS}",
            "--start-method=forkserver",
        ]
        command += [
            f"--spares={int(bool(fault))}",
            f"--run-dir={self.folder / name}",
            *["--share-gpu"] * self.gpu,
        ]
        command += ["-m", "closeranks.demo.train", str(self.folder / "text.txt"), str(self.steps)]
        command += ["cuda" if self.gpu else "cpu", *fault]
        variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **os.environ}
        digests = []
        columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
        with (
            Progress(*columns, console=console) as progress,
            subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables
            ) as job,
        ):
            bar, first_loss = progress.add_task("starting", total=self.steps), None
            for line in job.stdout or ():
                if not line.startswith("{"):
                    console.print(line.rstrip())
                elif "weights" in (report := json.loads(line)):
                    digests.append(report["weights"])
                else:
                    first_loss = first_loss or report["loss"]
                    losses = f"loss {first_loss:.2f} -> {report['loss']:.2f}"
                    progress.update(bar, completed=report["step"] + 1, description=losses)
        if job.returncode or len(digests) != RANKS:
            raise ChildProcessError(f"the {name} job failed with status {job.returncode}")
        return sorted(set(digests))
