"""Data that the script changes in the middle of a pass gives the same batches after a fault."""

from pathlib import Path

import pytest

from tests.support.harness import kill, launch, launch_to_failure

SCRIPT = Path(__file__).parent / "scripts" / "changing_data.py"
CHANGES = "labels order record swapped appended weights module mining stream trainer global"
CHANGES += " rebound unread behind model_object model_layer model_number teacher rate count mixture"


@pytest.mark.parametrize("workers", [0, 1])
def test_each_way_of_changing_it(workers, tmp_path):
    faults = [kill(number % 2, name, 4 + number % 2) for number, name in enumerate(CHANGES.split())]
    calm = launch(tmp_path / "calm", SCRIPT, workers, ranks=2, spares=0)
    assert (
        launch(
            tmp_path / "rough", SCRIPT, workers, ranks=2, faults=faults, flags=["--max-restarts=30"]
        ).results()
        == calm.results()
    )


def test_a_buffer_that_no_reading_makes_again_is_named(tmp_path):
    run = launch_to_failure(tmp_path, SCRIPT, 0, "both", ranks=2, faults=[kill(1, "both", 5)])
    assert "had kept some of it from before: `buffer` in Documents.__iter__" in run.output
