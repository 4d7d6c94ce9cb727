"""Each writer of a shared log takes out what it wrote since a snapshot, whatever the others do."""

import os
import random
from collections import Counter
from pathlib import Path

import pytest

from closeranks.files.shared_logs import Piece, is_whole_end, take_out


def append(path, data):
    with open(path, "ab") as file:
        start = file.tell()
        file.write(data)
    return Piece.of(data, start)


@pytest.mark.parametrize("seed", range(200))
def test_what_is_left_is_what_was_written_before_each_writers_mark(seed, tmp_path):
    chooser = random.Random(seed)
    path = str(tmp_path / "log")
    Path(path).touch()
    marks = [chooser.randrange(20) for _ in range(3)]
    pieces = [[] for _ in marks]
    kept = []
    for at in range(40):
        rank = chooser.randrange(3)
        line = chooser.choice([b"5\n", b"15\n", b"evaluating\n", b"rank %d: %s\n" % (rank, b"x" * at)])
        piece = append(path, line)
        (kept if at < marks[rank] else pieces[rank]).append(line if at < marks[rank] else piece)
    for own in chooser.sample(pieces, 3):
        assert take_out(path, own) == os.path.getsize(path)
    assert Counter(Path(path).read_bytes().splitlines(keepends=True)) == Counter(kept)


def test_the_lines_of_another_program_stay_in_their_order(tmp_path):
    path = str(tmp_path / "log")
    append(path, b"header\n")
    ours = [append(path, b"1,")]
    append(path, b"theirs\n")
    ours.append(append(path, b"2\n" * (1 << 20)))
    append(path, b"more\n" * (1 << 19))
    assert not is_whole_end(path, ours, 7)
    take_out(path, ours)
    assert Path(path).read_bytes() == b"header\ntheirs\n" + b"more\n" * (1 << 19)


def test_a_piece_that_a_kill_kept_from_the_file_or_that_landed_later(tmp_path):
    path = str(tmp_path / "log")
    append(path, b"theirs\nours\n")
    take_out(path, [Piece.of(b"ours\n", 0), Piece.of(b"never written\n", 12)])
    assert Path(path).read_bytes() == b"theirs\n"
