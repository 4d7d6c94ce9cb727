"""State in caches, tables, databases, maps, threads and files comes back, or is refused by name."""

import re

import pytest

from closeranks.files.undo import LostFileError
from closeranks.state import UnrestorableError
from tests.support import loops
from tests.support.loops import Kind
from tests.unit.state.discovery.simulation import check, run

IMPORTS = """
import bz2, concurrent.futures, contextlib, csv, multiprocessing.pool
import gzip, tarfile, zipfile
import queue, shelve, sqlite3, tempfile, weakref, zlib
from closeranks import transient
HERE = os.path.dirname(__file__)
class Tally(threading.Thread):
    def __init__(self):
        super().__init__()
        self.count, self.seen, self.lines = 0, [], iter(range(9))
    def run(self):
        next(self.lines)
class Item:
    pass
@contextlib.contextmanager
def warm_up():
    yield
class Helper:
    pool = None
    def __init__(self, **parts):
        vars(self).update(parts)
    def __enter__(self):
        return self
    def __exit__(self, *_):
        self.was_left = True
def child(target, *arguments):
    multiprocessing.get_context('fork').Process(target=target, args=arguments, daemon=True).start()
def fill(box):
    [box.put(n) for n in range(9)]
def send(end):
    [end.send(n) for n in range(9)]
def answer(asked, box):
    [box.put(n) for n in iter(asked.get, None)]
"""


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(loops, "STEPS", 5)


def script(setup, step, result="None"):
    return loops.source([Kind(setup, after=step, result=result, outside=IMPORTS)], "function")


RESTORED = {
    "long_cache": (
        "draw = functools.cache(lambda n: random.random())",
        "[draw(n) for n in range(400 * i)]",
        "draw(3), draw(1100), random.random()",
    ),
    "weak_set": (
        "items = [Item() for _ in range(9)]\nbox = weakref.WeakSet(items[:2])",
        "items.append(Item())\nbox ^= {items[i], items[-1]}",
        "[item in box for item in items]",
    ),
    "simple_queue": (
        "box = queue.SimpleQueue()\nbox.put(None)",
        "box.put(i)\nbox.put([box.get()])",
        "[box.get() for _ in range(box.qsize())]",
    ),
    "event": (
        "box = threading.Event()\nseen = []",
        "seen.append(box.is_set())\nif i == 2:\n    box.set()",
        "seen",
    ),
    "event_of_the_loop": (
        "box, seen = None, []",
        "box = threading.Event() if i == 1 else box\nseen.append(box and box.is_set())\ni == 3 and box.set()",
        "seen",
    ),
    **{
        f"{kind}_of_the_loop": (
            "box = {}",
            f"if i == 1:\n    box['q'] = queue.{kind}()\ni and box['q'].put(-i % 3)",
            "[box['q'].get() for _ in range(box['q'].qsize())]",
        )
        for kind in ("Queue", "LifoQueue", "PriorityQueue", "SimpleQueue")
    },
    "local_of_the_loop": ("", "if not i:\n    box = threading.local()\n    box.n = 0\nbox.n += i", "box.n"),
    "threads_of_the_loop": (
        "box = []",
        "box.append(threading.Thread(target=int))\nbox[-1].start()\nbox[-1].join()",
        "[each.is_alive() for each in box]",
    ),
    "map_of_the_loop": (
        "box = None",
        "if box is None:\n    box = np.lib.format.open_memmap(HERE + '/m.npy', 'w+', float, (5, 2), True)\n"
        "box[i] = i + 1\nbox.flush()",
        "np.load(HERE + '/m.npy').tolist(), box.shape",
    ),
    "event_beside_a_thread": (
        "box, over = None, threading.Event()\nthreading.Thread(target=lambda: over.wait()).start()",
        "box = box or threading.Event()\ni == 2 and box.set()",
        "box.is_set(), over.set()",
    ),
    "view_of_a_map": (
        "box = None",
        "if box is None:\n    box = np.memmap(HERE + '/m', float, 'w+', shape=(5, 2))[:, 1]\n"
        "box[i] = os.urandom(1)[0] + 1.0\nbox.flush()\nlast = np.fromfile(HERE + '/m')[2 * i + 1]\n"
        "box[i] = 0",
        "last > 0, np.fromfile(HERE + '/m').tolist()",
    ),
    **{
        f"helper_with_{name}": (
            "box = None",
            f"box = box or Helper(pool={pool})",
            "list(box.pool.map(abs, [-1]))",
        )
        for name, pool in {
            "threads": "concurrent.futures.ThreadPoolExecutor(1)",
            "processes": "concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('fork'))",
            "a_pool": "multiprocessing.pool.ThreadPool(1)",
        }.items()
    },
    "pool_with_an_initializer": (
        "box = Helper()",
        "box.pool = box.pool or multiprocessing.pool.ThreadPool(1, int)\nlast = box.pool.map(abs, [-i])",
        "last",
    ),
    "result_of_a_pool": (
        "pool = multiprocessing.pool.ThreadPool(1)\nbox = pool.apply_async(int)",
        "box = pool.apply_async(int, [box.get() + 1])\nbox.wait()",
        "box.get()",
    ),
    "helper_with_a_database": (
        "box = None",
        "box = box or Helper(rows=sqlite3.connect(HERE + '/db').cursor(), shelf=shelve.open(HERE + '/s'))\n"
        "box.shelf['i'] = i",
        "box.rows.execute('select 7').fetchall(), box.shelf['i']",
    ),
    "images": (
        "from PIL import Image\nbox = []",
        "box.append(Image.new('RGB', (3, 2), (i, 50, 9)).convert('1PL'[i % 3]))",
        "[(each.mode, each.convert('RGB').tobytes()) for each in box]",
    ),
    "stack": (
        "box, seen = contextlib.ExitStack(), []",
        "seen.append(box.enter_context(Helper()))\ni == 1 and box.close()",
        "[len(vars(each)) for each in seen], box.close(), [each.was_left for each in seen]",
    ),
    "thread": ("box = Tally()\nbox.start()", "box.count += 1\nbox.seen.append(i)", "box.count, box.seen"),
    "database_in_memory": (
        "box = sqlite3.connect(':memory:').cursor()",
        "box.execute('create table if not exists t (n)')\nbox.execute('insert into t values (?)', [i])",
        "box.execute('select * from t').fetchall()",
    ),
    "closed_file": (
        "text, data, seen = open(__file__), open(__file__, 'rb'), []",
        "for box in (text, data):\n    seen.append(box.closed or box.readline())\n    i == 2 and box.close()",
        "seen",
    ),
    "unbound": ("seen = []", "seen.append('late' in locals())\nif i == 2:\n    late = 1", "seen"),
    "table": (
        "import pandas as pd\nbox = pd.DataFrame({'seen': [[], []]})\nbox.attrs['n'] = 0\n"
        "grown = pd.Series([1])\ngrown.attrs['unit'] = 's'",
        "box.attrs['n'] += 1\nbox['seen'][i % 2].append(i)\ngrown[i + 1] = i\nlast = box.copy()",
        "box.attrs, box.to_csv(), grown.attrs, len(grown), last.attrs",
    ),
}


@pytest.mark.parametrize("name", RESTORED)
def test_it_comes_back(tmp_path, name):
    if name == "table":
        pytest.importorskip("pandas")
    check(tmp_path, script(*RESTORED[name]), [4], {(3, "top"): 1, (1, "top"): 0})


DATABASE = "box = sqlite3.connect(HERE + '/db')\nbox.executescript('create table t (n); create table u (n)')"
MAP = "box = np.memmap(HERE + '/map', float, 'w+', shape=(9, 2))"
ROWS = "db = sqlite3.connect(HERE + '/db')\nSOME = 'values (1), (2), (3), (4), (5), (6)'\n"
UNDER = MAP.replace("box", "whole") + "\n"
FILL = "threading.Thread(target=lambda: [box.put(n) for n in range({})]).start()"
REFUSED = {
    "zlib": ("box = zlib.compressobj()", "box.compress(b'a')"),
    "bz2": ("box = bz2.BZ2Compressor()", "box.compress(b'a')"),
    "zlib_of_the_loop": ("box = None", "box = box or zlib.decompressobj()"),
    "database": (DATABASE, "box.execute('INSERT INTO t VALUES (1)')\nbox.execute('SELECT count(*) FROM t')"),
    "cursor": (ROWS + "box = db.execute(SOME)", "box.fetchone()"),
    "cursor_as_an_iterator": (ROWS + "box = db.cursor().execute(SOME)", "next(box)"),
    "array_over_a_map": (UNDER + "box = np.asarray(whole)", "box[0] += 1"),
    "array_over_a_map_of_the_loop": (UNDER + "box = None", "box = box if i else np.asarray(whole)\nbox += 1"),
    "tensor_over_a_map": (UNDER + "box = None", "box = box if i else torch.from_numpy(whole)\nbox += 1"),
    "tensor_over_a_file": ("box = None", "box = box if i else torch.from_file(HERE + '/t', True, 2)"),
    "map_that_a_tensor_changes": (MAP, "torch.from_numpy(box[0]).add_(1)"),
    "map": (MAP, "box[0, 0] += 1"),
    "row_of_map": (MAP, "box[i] = 1\ntorch.tensor(box[0])"),
    "map_of_the_loop": ("box = None", f"if box is None:\n    {MAP}\nbox[0, 0] += 1"),
    "database_of_the_loop": ("box = None", "box = box or sqlite3.connect(':memory:')"),
    "process": ("box = multiprocessing.Queue()\nchild(fill, box)", "box.get()"),
    "process_with_a_simple_queue": ("box = multiprocessing.SimpleQueue()\nchild(fill, box)", "box.get()"),
    "process_with_a_pipe": ("box, end = multiprocessing.Pipe()\nchild(send, end)", "box.recv()"),
    "process_that_is_asked_until_it_answers": (
        "box = multiprocessing.Queue()\nchild(fill, box)",
        "while True:\n    try:\n        box.get(timeout=0.1)\n        break\n"
        "    except queue.Empty:\n        continue",
    ),
    "stack": ("box = contextlib.ExitStack()", "i or box.enter_context(warm_up())"),
    "closed_stack": ("box = contextlib.ExitStack()\nbox.enter_context(torch.autocast('cpu'))", "box.close()"),
    "stack_of_the_loop": ("box = None", "box = box or contextlib.ExitStack()\nbox.callback(lambda: 0)"),
    "map_in_a_function": (MAP, "np.dot(box, [1, 1])\nbox[i] = 1"),
    "map_as_an_output": (MAP, "np.add(box, 1, out=box)"),
    "gzip": ("box = gzip.open(HERE + '/z', 'wt')", "box.write('a')"),
    "gzip_of_the_loop": ("box = None", "box = box or gzip.open(HERE + '/z', 'at')"),
    "bz2_file": ("box = bz2.open(HERE + '/z', 'wb')", "box.write(b'a')"),
    "zip": ("box = zipfile.ZipFile(HERE + '/z', 'w')", "box.writestr(str(i), 'a')"),
    "tar": ("box = tarfile.open(HERE + '/z', 'w')", "box.add(__file__)"),
    "imap": ("pool = multiprocessing.pool.ThreadPool(1)\nbox = pool.imap(abs, range(9))", "next(box)"),
    "late_prefetcher": (
        "box = queue.Queue()",
        f"i or {FILL.format(9)}\nbox.get(), box.get() if not i else 0",
    ),
    "queue_of_the_loop": (
        "box = None",
        f"if not box:\n    box = queue.Queue()\n    {FILL.format(9)}\n    box.get()\nbox.get()",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name(tmp_path, name):
    snapshots = run(tmp_path, script(*REFUSED[name])).snapshots
    assert not snapshots[0].unrestorable
    assert snapshots[1].unrestorable.startswith("`box` is a")


CONNECT = "with contextlib.closing({}(sqlite3.connect({}))) as db:\n"
COUNT = """    db.executescript('create table if not exists t (n); insert into t values (1)')
    db.execute('select count(*) from t')"""
LMDB = "import lmdb\nbox = lmdb.open(HERE + '/db')"
HDF5 = "import h5py\nbox = h5py.File(HERE + '/db', 'w').create_dataset('n', (9,), int)"
READ_BACK = {
    "database": ("", CONNECT.format("", "HERE + '/db'") + COUNT),
    "shelf": ("box = shelve.open(HERE + '/db')", "box['n'] = box.get('n', 0) + 1"),
    "lmdb": (LMDB, "with box.begin(write=True) as txn:\n    txn.put(b'n', txn.get(b'n', b'') + b'1')"),
    "shelf_of_a_step": (
        "",
        "with shelve.open(HERE + '/db', writeback=True) as db:\n    db.setdefault('n', [])",
    ),
}


@pytest.mark.parametrize("name", READ_BACK)
def test_a_file_that_is_read_back_is_refused_by_its_path(tmp_path, name):
    snapshots = run(tmp_path, script(*READ_BACK[name])).snapshots
    assert not snapshots[0].unrestorable
    assert snapshots[1].unrestorable.startswith(f"{tmp_path}/db is a database that the loop writes and reads")


LEFT_OPEN = {
    "hdf5": (HDF5, "box[i] = 1"),
    "hdf5_of_the_loop": ("import h5py\nbox = None", "box = box or h5py.File(HERE + '/db', 'w')"),
    "lmdb": (LMDB + "\ntxn = box.begin(write=True)", "txn.put(b'%d' % i, b'')"),
    "sqlite": (DATABASE, "box.execute('savepoint a')\nbox.execute('insert into t values (1)')"),
}


@pytest.mark.parametrize("name", LEFT_OPEN)
def test_a_file_that_a_kill_would_spoil_is_refused_by_its_path(tmp_path, name):
    snapshots = run(tmp_path, script(*LEFT_OPEN[name])).snapshots
    assert not snapshots[0].unrestorable
    assert re.search(rf"{tmp_path}/db .* stays open .*from step to step", snapshots[1].unrestorable)


def test_a_replacement_reads_no_cursor_that_has_lost_its_rows(tmp_path):
    text = script(ROWS + "box = db.cursor()", "i == 2 and box.execute(SOME)\ni > 2 and box.fetchone()")
    with pytest.raises(LostFileError, match="reads an SQLite cursor"):
        run(tmp_path, text, start=run(tmp_path, text).snapshots[3])


def test_a_fault_stops_the_job_if_a_file_was_first_read_back_since_the_snapshot(tmp_path):
    text = script("box = shelve.open(HERE + '/db')", "if i == 3:\n    box['n'] = len(box)")
    with pytest.raises(UnrestorableError, match="/db is a database"):
        run(tmp_path, text, faults={(4, "top"): 2})


BETWEEN = """
import contextlib, queue, sqlite3, threading, torch
from loop_kit import finish, job, point
for step in job.steps(2):
    pass
flag, lines, db, seen = threading.Event(), queue.Queue(), sqlite3.connect(":memory:"), []
stack = contextlib.ExitStack()
stack.enter_context(torch.enable_grad())
for step in job.steps(5):
    with step:
        point(step, "top")
        db.executescript("create table if not exists t (n); insert into t values (1)")
        lines.put(step.index)
        seen.append((flag.is_set(), lines.qsize(), db.execute("select * from t").fetchall()))
        step.index == 102 and flag.set()
finish(seen=seen)
"""


def test_plumbing_that_is_made_between_two_loops_comes_back(tmp_path):
    check(tmp_path, BETWEEN, [104], {(104, "top"): 101})


def test_a_queue_whose_thread_is_lost_takes_nothing_in_silence(tmp_path):
    step = "if not i:\n    box = Helper(lines=queue.Queue())\n"
    step += "    threading.Thread(target=lambda: list(iter(box.lines.get, 4))).start()\n"
    step += "box.lines.put(i)\nwhile box.lines.qsize():\n    pass"
    text = script("", step)
    with pytest.raises(UnrestorableError, match=r"`box\.lines` is a queue or a pool that the loop made"):
        run(tmp_path, text, start=run(tmp_path, text).snapshots[3])


def test_no_decision_rests_on_what_was_lost_with_a_process(tmp_path):
    step = "if not i:\n    box = threading.Event()\n    threading.Thread(target=box.set).start()\nbox.wait()"
    text = script("", step, "1 if box.is_set() else 0")
    with pytest.raises(UnrestorableError, match="goes by the answer"):
        run(tmp_path, text, start=run(tmp_path, text).snapshots[3])


LEFT_ALONE = {
    "marked_database": ("", CONNECT.format("transient", "HERE + '/db'") + COUNT),
    "passing_database": (
        "",
        "folder = tempfile.TemporaryDirectory()\n"
        + CONNECT.format("", "folder.name + '/db'")
        + f"{COUNT}\nfolder.cleanup()",
    ),
    "written_shelf": ("box = shelve.open(HERE + '/db')", "box[str(i)] = i"),
    "marked_shelf": ("box = transient(shelve.open(HERE + '/db'))", "box['n'] = box.get('n', 0) + 1"),
    "stack_of_files": (
        "box = contextlib.ExitStack()",
        "box.callback(box.enter_context(open(__file__)).close)\n"
        "i == 1 and box.enter_context(torch.profiler.record_function('a'))\ni == 3 and box.close()",
    ),
    "process_that_answers": (
        "asked, box = multiprocessing.Queue(), multiprocessing.Queue()\nchild(answer, asked, box)",
        "asked.put(i)\nbox.get()",
        "asked.put(None)",
    ),
    **{
        f"process_that_is_drained_{name}": (
            "box = multiprocessing.Queue()\nchild(fill, box)\nbox._reader.poll(None)",
            drain,
        )
        for name, drain in {
            "by_asking": "while not box.empty():\n    print(box.get())",
            "by_count": "print([box.get() for _ in range(box.qsize())])",
            "by_trying": "try:\n    while True:\n        print(box.get(timeout=0.01))\n"
            "except queue.Empty:\n    pass",
        }.items()
    },
    "process_that_answers_by_pipe": (
        "box, end = multiprocessing.Pipe()\nchild(lambda end: [*map(end.send, iter(end.recv, None))], end)",
        "box.send(i)\nbox.recv()",
        "box.send(None)",
    ),
    "process_of_one_step": ("box = multiprocessing.Queue()", "child(lambda q: q.put(1), box)\nbox.get()"),
    "tracker": (
        DATABASE,
        "box.execute('insert into t values (1)')\nbox.execute('update t set n = 2 where n = 1')\n"
        "box.execute('select * from u')\nbox.commit()",
    ),
    "cursor_of_each_step": (ROWS + "box = db.cursor()", "box.execute(SOME)\nbox.fetchone()"),
    "cursor_for_the_end": (ROWS + "box = db.execute(SOME)", "pass", "box.fetchall()"),
    "written_lmdb": (LMDB, "with box.begin(write=True) as txn:\n    txn.put(b'%d' % i, b'')"),
    "read_hdf5": (HDF5, "box[i]"),
    "read_array_over_a_map": (UNDER + "box = np.asarray(whole)", "last = torch.from_numpy(box[i])"),
    "written_map": (MAP, "box[i] = 1\nbox[i][:1] = 2\nbox.flush()"),
    "map_that_functions_write": (
        MAP,
        "box[i:][0][:] = 1\nnp.copyto(box[i], 2)\nnp.add([1, 2], 2, out=box[i])\nnp.zeros_like(box)",
    ),
    "gzip_of_one_step": ("", "with gzip.open(HERE + '/z', 'at') as box:\n    box.write('a')"),
    "gzip_for_the_end": ("box = gzip.open(HERE + '/z', 'wt')", "pass", "box.write('a')"),
    "read_map": (MAP, "row = box[[i]]\nrow += box[i] * 2"),
    "fresh_compressor": ("", "box = zlib.compressobj()\nbox.compress(b'a')"),
    "thread_of_one_step": ("box = queue.Queue()", f"{FILL.format(2)}\nbox.get(), box.get()"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_it_stops_no_job(tmp_path, name):
    assert run(tmp_path, script(*LEFT_ALONE[name]), faults={(4, "top"): 2}).results


def test_an_event_that_another_thread_has_set_stays_set(tmp_path):
    step = "if i == 2 and not os.path.exists(HERE + '/once'):\n    os.mkdir(HERE + '/once')\n"
    step += "    threading.Thread(target=box.set).start()\n    box.wait()"
    text = script("box = threading.Event()", step, "box.is_set()")
    assert run(tmp_path, text, faults={(4, "top"): 1}).results["result0"] == "True"


def test_only_edited_code_may_lack_a_place_for_what_the_loop_changed(tmp_path):
    text = script("box = {'first': [0]}", "for tally in box.values():\n    tally[0] += 1")
    start = run(tmp_path, text).snapshots[3]
    other = text.replace("'first'", "'second'")
    with pytest.raises(UnrestorableError, match=r"has changed `box\['first'\]`, and a replacement's"):
        run(tmp_path, other, start=start)
    assert run(tmp_path, other, start=start, generation="1").results
