"""Runs a script undisturbed, twice, and then under chaos, and compares its protected state at every step."""

import itertools
import json
import multiprocessing
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from closeranks.launcher import job
from closeranks.launcher.config import Config, LaunchError
from closeranks.launcher.wording import counted

_FAULTS = 6
"""About as many are aimed at, unless a rate is given."""
_SEEDS_TRIED = 3

Digests = dict[tuple[int, int], dict[str, str]]
"""By step and rank."""


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    keys: list[str]

    def __str__(self) -> str:
        when = "before the first step" if self.step == 0 else f"after step {self.step - 1}"
        more = f" (and {len(self.keys) - 1} more)" * (len(self.keys) > 1)
        return f"The first difference is {when}, on rank {self.rank}: {self.keys[0]}{more}."


def read_digests(folder: Path) -> Digests:
    digests: Digests = {}
    for path in folder.glob("rank*.jsonl"):
        for line in path.read_text().splitlines():
            with suppress(ValueError):  # A line that a kill cut off is written again.
                entry = json.loads(line)
                digests[entry["step"], int(path.stem.removeprefix("rank"))] = entry["digests"]
    return digests


def first_difference(ours: Digests, theirs: Digests) -> Difference | None:
    for place in sorted(ours.keys() | theirs.keys()):
        if place not in ours or place not in theirs:
            return Difference(*place, ["only one of the runs got this far"])
        left, right = ours[place], theirs[place]
        if keys := [key for key in left | right if left.get(key) != right.get(key)]:
            return Difference(*place, keys)
    return None


def _exit_with_job(config: Config) -> None:
    try:
        sys.exit(job.run(config))
    except LaunchError as error:
        sys.exit(f"closeranks: {error}")


class Drill:
    def __init__(self, config: Config, folder: Path, say: Callable[[str], None]) -> None:
        if config.stock_backend or config.nodes > 1:
            raise LaunchError(
                "a drill runs on one host, and needs recovery: leave --nnodes and --backend out"
            )
        self._config, self._folder, self._say = config, folder, say

    def _run(self, name: str, seed: int | None = None, rate: float | None = None) -> Digests | None:
        """None if the job failed."""
        digests = self._folder / name / "digests"
        digests.mkdir(parents=True, exist_ok=True)
        for stale in digests.glob("rank*.jsonl"):
            stale.unlink()
        config = replace(
            self._config, run_dir=self._folder / name, digest_dir=digests, chaos=seed, chaos_rate=rate
        )
        if seed is None:
            config = replace(config, spares=0)
        launcher = multiprocessing.get_context("fork").Process(target=_exit_with_job, args=(config,))
        launcher.start()
        try:
            launcher.join()
        finally:
            launcher.terminate()
        return None if launcher.exitcode else read_digests(digests)

    def _losses(self, name: str) -> int:
        lines = (self._folder / name / "events.jsonl").read_text().splitlines()
        return sum(json.loads(line)["event"] == "recovered" for line in lines)

    def run(self) -> int:
        """Returns 0 if the script ends the same under chaos, 1 if not, and 2 if that cannot be told."""
        say = self._say
        say("1 of 3: undisturbed.")
        calm = self._run("undisturbed")
        if not calm:
            say(
                "The script failed without any fault."
                if calm is None
                else "The script ran no job.steps loop."
            )
            return 2
        say("2 of 3: undisturbed again, to see whether the script repeats itself.")
        again = self._run("undisturbed-again")
        if again is None or (difference := first_difference(calm, again)):
            cause = "The second run failed." if again is None else str(difference)
            say(
                f"The script is not deterministic by itself, so a drill can prove nothing. {cause} Seed "
                "every generator, use torch.use_deterministic_algorithms(True) on a GPU, and do not resume "
                "from a checkpoint."
            )
            return 2
        steps = max(step for step, _ in calm) - min(step for step, _ in calm)
        rate = self._config.chaos_rate or min(0.4, _FAULTS / max(steps, 1))
        for seed in itertools.islice(itertools.count(self._config.chaos or 0), _SEEDS_TRIED):
            say(f"3 of 3: with --chaos {seed} --chaos-rate {rate:.3g}.")
            rough = self._run("chaos", seed, rate)
            if rough is None:
                say("The script did not survive the faults; see above.")
                return 1
            if losses := self._losses("chaos"):
                return self._verdict(first_difference(calm, rough), steps, losses)
        say("No rank was lost, so nothing was shown. Run more steps, or raise --chaos-rate.")
        return 2

    def _verdict(self, difference: Difference | None, steps: int, losses: int) -> int:
        if difference is None:
            recoveries = counted(losses, "recovery", "recoveries")
            self._say(f"Passed: after {recoveries}, every bit of state was the same in all {steps} steps.")
            return 0
        self._say(f"Failed. {difference} Something that this depends on is missing from state=.")
        return 1
