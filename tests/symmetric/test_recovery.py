"""Under the launcher, training ends with the same bits however a collective was cut short."""

from pathlib import Path

import pytest

from tests.recovery.harness import fault, kill, launch
from tests.symmetric.processes import DEVICES, needs_x86

pytestmark = needs_x86
SCRIPT = Path(__file__).parent / "scripts" / "train.py"


def _results(folder, device, *arguments, **options):
    """Each rank's digests, and the kinds of communicator at the end."""
    run = launch(folder, SCRIPT, *arguments, gpu=device == "cuda", **options)
    results = run.results()
    return results, {library for result in results for library in result.pop("libraries")}, run.output


def _shares_memory(libraries):
    return any(library.startswith("symmetric") for library in libraries)


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp2_survives_deaths_and_a_freeze_in_mid_collective(device, tmp_path):
    calm, _, _ = _results(tmp_path / "calm", device, "shard", spares=0)
    faults = [kill(1, "forward collective", 2), kill(0, "backward collective", 5)]
    faults.append(fault("freeze", 2, "backward collective", 8))
    flags = ["--heartbeat-timeout=2"]
    rough, libraries, _ = _results(tmp_path / "rough", device, "shard", faults=faults, flags=flags, spares=3)
    assert rough == calm
    assert _shares_memory(libraries)


@pytest.mark.parametrize("device", DEVICES)
def test_ddp_keeps_its_sums_also_when_a_seat_moves_to_another_host(device, tmp_path):
    calm, libraries, _ = _results(tmp_path / "calm", device, "replicate", spares=0)
    assert _shares_memory(libraries)
    faults = [kill(0, "backward collective", 2), kill(2, "backward collective", 7)]
    arguments = ["replicate", "--move=2"]
    rough, libraries, output = _results(tmp_path / "rough", device, *arguments, faults=faults, spares=2)
    assert rough == calm
    assert not _shares_memory(libraries)
    assert output.count("has lost symmetric memory, and is slower: it spans hosts") == 1


@pytest.mark.gpu
def test_a_zero_cta_group_is_made_and_warmed_again_after_a_recovery(tmp_path):
    arguments = ["replicate", "--zero-cta"]
    calm, _, _ = _results(tmp_path / "calm", "cuda", *arguments, spares=0, ranks=2)
    rough, libraries, _ = _results(
        tmp_path / "rough", "cuda", *arguments, faults=[kill(1, "update", 4)], ranks=2
    )
    assert rough == calm
    assert "nccl+zero_cta" in libraries
