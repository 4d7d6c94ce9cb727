"""What a script keeps outside its state dicts recovers too, and a fault never makes it `break`."""

import gzip
import zipfile

import pytest

from tests.support.harness import Run, fault, kill, launch


@pytest.mark.parametrize(
    ("data", "false_breaks"),
    [
        ("generator", [kill(1, "start", 7), kill(1, "updated", 9)]),
        ("dataset", []),
        ("stateful", []),
        ("curriculum", []),
    ],
    ids=["generator", "dataset", "stateful", "curriculum"],
)
def test_frozen_layers_kept_groups_and_the_loaders_own_state(data, false_breaks, tmp_path):
    calm = launch(tmp_path / "calm", "edges.py", data, ranks=2, spares=0)
    faults = [kill(1, "backward", 1), kill(0, "backward", 4), *false_breaks]
    with Run(tmp_path / "rough", "edges.py", data, ranks=2, spares=0, faults=faults) as rough:
        rough.check_finished()
    assert rough.results() == calm.results()
    # A survivor that has left the loop for a made-up value is replaced. After the commit it gets none.
    assert rough.lost_ranks() == [1, 0] + [1, 0, 1] * bool(false_breaks)


@pytest.mark.parametrize("fork", [False, True])
def test_a_file_that_the_script_never_closes_is_whole(fork, tmp_path):
    run = launch(
        tmp_path, "unclosed.py", ranks=2, spares=0, fork=fork, faults=[fault("raise", 1, "start", 5)]
    )
    for rank in range(2):
        assert (tmp_path / f"log{rank}").read_text().splitlines() == [*"012345", str([*"012345", "end"])]
        assert gzip.decompress((tmp_path / f"notes{rank}.gz").read_bytes()) == b"end\n"
        assert zipfile.Path(tmp_path / f"archive{rank}.zip", "notes").read_text() == "end"
    assert run.output.count("the tracker is closed") >= 2
