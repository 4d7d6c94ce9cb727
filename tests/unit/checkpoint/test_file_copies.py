"""A checkpoint's copies of large files. tests/integration/checkpoint/test_own_files.py has whole jobs."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from closeranks.checkpoint import DiskStorage, Folder, file_copies
from closeranks.files.outputs import Outputs


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(file_copies, "BLOCK_BYTES", 64)
    folder = Folder(tmp_path / "checkpoints")
    folder.path.mkdir()

    def save(step, path, **options):
        draft = DiskStorage(folder.draft(step, 0))
        (copy,) = file_copies.write(draft, Outputs(changed=[os.fsencode(path)]), **options).copies
        draft.path.mkdir(exist_ok=True)
        return copy, folder.publish(draft.path, step, keep=9) / copy.name

    return save


def test_one_that_has_not_changed_is_linked_and_one_that_has_is_copied(save, tmp_path):
    (path := tmp_path / "best.pt").write_bytes(old := os.urandom(1000))
    (_, first), (_, second) = save(1, path), save(2, path)
    assert first.samefile(second) and not first.samefile(path)
    path.write_bytes(new := os.urandom(1001))
    assert (save(3, path)[1].read_bytes(), second.read_bytes()) == (new, old)


def test_a_write_through_a_map_is_seen(save, tmp_path):
    values = np.memmap(path := tmp_path / "predictions", np.uint8, "w+", shape=1000)
    for step in (1, 2):
        values[0] = step
        assert save(step, path)[1].read_bytes() == values.tobytes()


def test_a_log_is_copied_as_far_as_it_had_come(save, tmp_path):
    (path := tmp_path / "log").write_bytes(text := os.urandom(1000))
    assert save(1, path, sizes={os.fsencode(path): 100})[1].read_bytes() == text[:100]


def test_without_room_the_save_goes_on_and_says_so_once(save, tmp_path, monkeypatch):
    monkeypatch.setattr(file_copies.shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    (path := tmp_path / "best.pt").write_bytes(bytes(1000))
    said = []
    assert [save(step, path, say=said.append)[0].digest for step in (1, 2)] == ["", ""]
    assert len(said) == 1 and "best.pt: the disk has too little room" in said[0]
