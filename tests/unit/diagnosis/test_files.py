"""Files as users have them."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import pickle
import posix
import shutil
import zipfile

import pytest
from xopen import xopen

from closeranks.diagnosis import InputError, diagnose_paths
from tests.unit.diagnosis.helpers import outcome
from tests.unit.diagnosis.simulate import Job, as_json, as_pickle, stuck_job, write

ABSENT = ("absent", [2])


@pytest.fixture(scope="module")
def dumps():
    return stuck_job().dumps()


@pytest.mark.parametrize("recorder", ["nccl", "old_gloo"])
@pytest.mark.parametrize(
    "name",
    [
        "nccl_trace_rank_node01_{rank}",
        "nccl_trace_rank_{host}_{rank}.pkl",
        "rank_{rank}_node0{host}.pickle",
        "trace_{rank}_20261225.pkl",
        "trace-{rank:05}-pid{pid}",
        "job77/host{host}/_dump_{rank}",
        "node{host}/.cache/torch/comm_lib_trace_rank_{rank}",
        "rank{rank}/trace_v2.pkl",
        "10.0.0.{host}/local_rank{local}_{rank}",
        "{rank}",
    ],
)
def test_any_naming(tmp_path, name, recorder):
    for rank, dump in stuck_job(recorder=recorder).dumps().items():
        write(tmp_path, {rank: dump}, name.format(rank=rank, host=rank // 2, local=rank % 2, pid=4000 + rank))
    diagnosis = diagnose_paths([tmp_path])
    assert (outcome(diagnosis), diagnosis.warnings) == (ABSENT, [])


def test_names_with_local_ranks_are_read_from_the_groups(tmp_path, dumps):
    for rank, dump in dumps.items():
        write(tmp_path, {rank % 2: dump}, "ab"[rank // 2] + "/rank_{}")
    assert outcome(diagnose_paths([tmp_path])) == ABSENT


@pytest.mark.parametrize(
    "encode",
    [
        lambda dump: pickle.dumps(dump, protocol=5),
        lambda dump: pickle.dumps(dump, protocol=0),
        lambda dump: gzip.compress(as_pickle(dump)),
        lambda dump: bz2.compress(as_json(dump)),
        lambda dump: lzma.compress(as_json(dump)),
        lambda dump: codecs.BOM_UTF8 + as_json(dump),
        lambda dump: as_json(dump).decode().encode("utf-16"),
        lambda dump: json.dumps(json.loads(as_json(dump)), indent=2).replace("\n", "\r\n").encode(),
    ],
)
def test_any_encoding(tmp_path, dumps, encode):
    assert outcome(diagnose_paths([write(tmp_path, dumps, "rank_{}.json.bz2", encode)])) == ABSENT


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_with_unrelated_files(tmp_path, dumps, kind):
    folder = write(tmp_path / "job", dumps, "host/trace_{}.gz", lambda dump: gzip.compress(as_pickle(dump)))
    write(folder, dumps, "__MACOSX/._trace_{}", lambda _: b"\0\5\x16\7")
    (folder / "config_1.json").write_text('{"entries": 3, "lr": 0.1}')
    (folder / "train_rank_0.log").write_text("step 1\n")
    (folder / "metrics_2.pkl").write_bytes(pickle.dumps([1.0, 2.0]))
    (folder / "model_0.pt").write_bytes(pickle.dumps(ValueError()))
    archive = shutil.make_archive(tmp_path / "job12", kind, folder)
    os.mkfifo(folder / "pipe_0.pipe")
    (folder / "loop").symlink_to(folder)
    for path in (archive, folder):
        diagnosis = diagnose_paths([path])
        assert (outcome(diagnosis), diagnosis.warnings) == (ABSENT, [])


@pytest.mark.parametrize("encode", [as_pickle, as_json, lambda dump: gzip.compress(as_pickle(dump))])
@pytest.mark.parametrize("kept", [0, 1, 400])
def test_an_empty_or_cut_off_dump_is_named_and_counts_as_missing(tmp_path, dumps, encode, kept):
    write(tmp_path, dumps, encode=encode)
    os.truncate(tmp_path / "trace_2", kept)
    diagnosis = diagnose_paths([tmp_path])
    assert outcome(diagnosis) == ("dead", [2])
    assert diagnosis.warnings[0].startswith(f"{tmp_path}/trace_2 was not used: ")


def test_copies_of_a_dump_count_once(tmp_path, dumps):
    write(write(tmp_path, dumps), dumps, "trace_{}.json", as_json)
    diagnosis = diagnose_paths([tmp_path, tmp_path / "trace_0"])
    assert outcome(diagnosis) == ABSENT
    assert "two files for ranks 0-3" in diagnosis.warnings[0]
    assert "train.py:16" in diagnosis.summary[0]


def test_two_different_files_for_one_rank_are_an_error(tmp_path, dumps):
    write(tmp_path / "run1", dumps)
    write(tmp_path / "run2", Job().dumps())
    with pytest.raises(InputError, match=r"two different files for rank 0: .*run1.* and .*run2.*two runs"):
        diagnose_paths([tmp_path])


@pytest.mark.parametrize("shape", [{"steps": 9}, {"steps": 1}, {"dp": 4}])
def test_the_leftovers_of_an_earlier_run_do_not_hide_a_dead_rank(tmp_path, dumps, shape):
    earlier = Job(**shape)
    earlier.run()
    old = earlier.dumps()
    for entry in (entry for dump in old.values() for entry in dump["entries"]):
        entry["time_created_ns"] -= 600 * 10**9
    diagnosis = diagnose_paths([write(tmp_path, old | {rank: dumps[rank] for rank in (0, 1, 3)})])
    assert outcome(diagnosis) == ("dead", [2])
    assert "two runs" in diagnosis.warnings[0]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_that_names_a_class_is_refused_and_not_run(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return posix.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.10", "entries": [Trap()]}, protocol))
    with pytest.raises(InputError, match=r"refused.*posix\.mkdir"):
        diagnose_paths([tmp_path])
    assert not (tmp_path / "ran").exists()


def nested_gzip():
    data = as_pickle({})
    for _ in range(5):
        data = gzip.compress(data)
    return data


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b'{"entries":' + b"[" * 100_000, "nested past the limit"),
        (nested_gzip, "limit of 3 layers"),
        (lambda: gzip.compress(b"\x80\x02") + gzip.compress(bytes(1 << 20)) * 200, "limit of 64 MB"),
        (lambda: b"\x80\x02]r\xff\xff\xff\x7f.", "more memory than the limit"),
        (lambda: b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.", "limits of nesting"),
        (lambda: as_pickle({"version": "3.0", "entries": []}), "format 3.0"),
        (lambda: as_pickle({"pg_config": {"0": {"ranks": "[0, 99999999]"}}}), "outside the limit"),
    ],
)
def test_a_file_past_a_limit_costs_only_itself(tmp_path, dumps, make, message):
    (write(tmp_path, dumps) / "trace_1_extra").write_bytes(make())
    diagnosis = diagnose_paths([tmp_path])
    assert outcome(diagnosis) == ABSENT
    (warning,) = diagnosis.warnings
    assert "trace_1_extra was not used" in warning and message in warning


def test_an_archive_is_read_on_after_a_member_that_kills_the_reader(tmp_path, dumps):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for rank, dump in dumps.items():
            archive.writestr(f"trace_{rank}", as_pickle(dump))
            if rank == 1:
                archive.writestr("deep", b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.")
    diagnosis = diagnose_paths([tmp_path])
    assert (outcome(diagnosis), len(diagnosis.warnings)) == (ABSENT, 1)


def test_many_files_are_shared_out_and_counted(tmp_path):
    calls = []
    diagnosis = diagnose_paths(
        [write(tmp_path, stuck_job(dp=20).dumps())], progress=lambda *c: calls.append(c)
    )
    assert outcome(diagnosis) == ABSENT
    assert calls == [(done, 40) for done in range(1, 41)]


def test_zstd_is_read_and_a_damaged_file_is_named(tmp_path, dumps):
    for rank, dump in dumps.items():
        with xopen(tmp_path / f"trace_{rank}.zst", "wb", threads=0) as file:
            file.write(as_pickle(dump))
    assert outcome(diagnose_paths([tmp_path])) == ABSENT
    (tmp_path / "trace_2.zst").write_bytes(b"\x28\xb5\x2f\xfd" + b"\xff" * 40)
    assert "trace_2.zst was not used: it is cut off or damaged" in diagnose_paths([tmp_path]).warnings[0]
