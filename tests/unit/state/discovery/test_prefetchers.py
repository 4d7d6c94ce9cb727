"""A thread that runs ahead of the loop is refused, however it hands its items over. Other threads are not."""

from textwrap import dedent, indent

import pytest

from tests.support import loops
from tests.support.loops import Kind
from tests.unit.state.discovery.simulation import run

HELPER = """
import concurrent.futures, queue
from closeranks import transient
class Helper:
    def __init__(self, items):
        self.items, self.changed, self.is_over = items, threading.Condition(), threading.Event()
        self.ready, self.free = threading.Semaphore(0), threading.Semaphore(1)
        self.has_begun = threading.Event()
        self.thread = threading.Thread(target=self.work, daemon=True)
        self.thread.start()
        self.has_begun.wait()
    def work(self):
        self.has_begun.set()
{}
        self.is_over.wait()
    def take(self):
{}
    def stop(self):
        self.is_over.set()
        self.free.release(99)
        self.thread.join()
"""
APPEND = "for n in range(9):\n    self.items.append(n)"
PUT = "for n in range(9):\n    self.items.put(n)"
DEQUE = "collections.deque()"
AHEAD = {
    "simple_queue": ("queue.SimpleQueue()", PUT, "return self.items.get()"),
    "condition": (
        DEQUE,
        "for n in range(9):\n    with self.changed:\n        self.items.append(n)\n"
        "        self.changed.notify()",
        "with self.changed:\n    self.changed.wait_for(lambda: self.items)\n    return self.items.popleft()",
    ),
    "polled_list": ("[]", APPEND, "while not self.items:\n    time.sleep(0.001)\nreturn self.items.pop(0)"),
    "retried_deque": (
        DEQUE,
        APPEND,
        "while True:\n    try:\n        return self.items.popleft()\n    except IndexError:\n        pass",
    ),
    "attribute": (
        "None",
        "for n in range(9):\n    self.free.acquire()\n    self.items = n\n    self.ready.release()",
        "self.ready.acquire()\nitem = self.items\nself.free.release()\nreturn item",
    ),
}
BESIDE = {
    "drained": (DEQUE, APPEND, "while self.items:\n    print(self.items.popleft())"),
    "drained_queue": (
        "queue.SimpleQueue()",
        PUT,
        "while not self.items.empty():\n    print(self.items.get())",
    ),
    "read": (DEQUE, APPEND, "print(list(self.items)[-1:])"),
    "marked": ("transient(queue.SimpleQueue())", PUT, "return self.items.get()"),
    "answering": (
        "queue.SimpleQueue()",
        "for _ in range(STEPS):\n    self.items.put(self.asked.get())",
        "self.asked.put(1)\nreturn self.items.get()",
    ),
}


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(loops, "STEPS", 3)


def snapshots(folder, items, work, take, setup="box = Helper({})", step="box.take()"):
    outside = HELPER.format(*(indent(dedent(each), " " * 8) for each in (work, take)))
    outside += "Helper.asked = queue.SimpleQueue()"
    kind = Kind(setup.format(items), after=step.format(items), result="box.stop()", outside=outside)
    return run(folder, loops.source([kind], "function")).snapshots


@pytest.mark.parametrize("name", AHEAD)
def test_a_prefetcher_is_named(tmp_path, name):
    assert snapshots(tmp_path, *AHEAD[name])[1].unrestorable.startswith("`box.items` is a queue that another")


def test_a_prefetcher_in_plain_variables_is_named(tmp_path):
    outside = "def fill(ahead, over):\n    for n in range(9):\n        ahead.append(n)\n    over.wait()"
    setup = "box, over = collections.deque(), threading.Event()\n"
    setup += "threading.Thread(target=fill, args=(box, over)).start()\nwhile not box:\n    pass"
    text = loops.source([Kind(setup, after="box.popleft()", result="over.set()", outside=outside)])
    assert run(tmp_path, text).snapshots[1].unrestorable.startswith("`box` is a queue that another")


@pytest.mark.parametrize("name", BESIDE)
def test_another_thread_stops_no_job(tmp_path, name):
    assert not any(
        each.unrestorable or each.early_problem for each in snapshots(tmp_path, *BESIDE[name]).values()
    )


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_a_helper_that_the_loop_makes_is_named_in_the_first_steps(tmp_path, kind):
    work = "for _ in range(STEPS):\n    self.items.get()\n    self.ready.release()"
    take = "self.items.put(1)\nself.ready.acquire()"
    found = snapshots(
        tmp_path, f"queue.{kind}()", work, take, "box = None", "box = box or Helper({})\nbox.take()"
    )
    assert found[2].early_problem.startswith("`box.items` is a queue or a pool that the loop made")
    assert not found[2].unrestorable


@pytest.mark.parametrize(
    ("setup", "step"),
    [("box = None", "box = box or {}"), ("box = {{}}", "box['pool'] = {}")],
    ids=["made_again", "made_in_each_step"],
)
def test_a_pool_that_a_newcomer_makes_too_is_not(tmp_path, setup, step):
    pool = "concurrent.futures.ThreadPoolExecutor(1, initializer=int)"
    kind = Kind(setup.format(), after=step.format(pool), outside="import concurrent.futures")
    assert not any(each.early_problem for each in run(tmp_path, loops.source([kind])).snapshots.values())
