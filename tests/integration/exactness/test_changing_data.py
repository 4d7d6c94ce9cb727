"""Data that the script changes in the middle of a pass gives the same batches after a fault."""

from pathlib import Path

import pytest

from tests.support.harness import kill, launch

SCRIPT = Path(__file__).parent / "scripts" / "changing_data.py"
CHANGES = "labels order record swapped appended weights module mining stream trainer global"


@pytest.mark.parametrize("workers", [0, 1])
def test_each_way_of_changing_it(workers, tmp_path):
    faults = [kill(number % 2, name, 4 + number % 2) for number, name in enumerate(CHANGES.split())]
    calm = launch(tmp_path / "calm", SCRIPT, workers, ranks=2, spares=0)
    assert (
        launch(
            tmp_path / "rough", SCRIPT, workers, ranks=2, faults=faults, flags=["--max-restarts=20"]
        ).results()
        == calm.results()
    )
