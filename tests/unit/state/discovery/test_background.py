"""No snapshot passes work that a replacement would not do again, and no endless thread holds one up."""

import multiprocessing
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from multiprocessing.pool import ThreadPool

import pytest

from closeranks.files import journal
from closeranks.files.overlay import SCRATCH
from closeranks.files.undo import LostFileError
from closeranks.state.discovery import background as module
from closeranks.state.discovery import queues, transient


@pytest.fixture
def work(monkeypatch, tmp_path):
    fresh = module.Background()
    for user in (module, queues):
        monkeypatch.setattr(user, "background", fresh)
    monkeypatch.setattr(module, "_ROUND_SECONDS", 0.0)
    monkeypatch.setenv(SCRATCH, str(tmp_path))
    queues.watch()
    fresh.open(lambda _: nullcontext(), 600)
    yield fresh
    journal._journals.clear()


class Save:
    """It lasts until it is let go."""

    def __init__(self):
        self.disk = threading.Lock()
        self.disk.acquire()
        self.is_done = False

    def __call__(self):
        with self.disk:
            self.is_done = True

    @contextmanager
    def letting_go(self, reason):
        self.disk.release()
        yield


def by_queue(save):
    def serve():
        while job := jobs.get():
            job()

    jobs = queue.Queue()
    threading.Thread(target=serve).start()
    while not jobs.not_empty._waiters:
        time.sleep(0.001)
    module.background.finish()
    jobs.put(save)
    return lambda: jobs.put(None)


def by_executor(save):
    pool = ThreadPoolExecutor(1)
    pool.submit(save)
    return pool.shutdown


def by_pool(save):
    pool = ThreadPool(1)
    pool.apply_async(save)
    return pool.terminate


def by_thread(save):
    thread = threading.Thread(target=save)
    thread.start()
    return thread.join


@pytest.mark.parametrize("hand_over", [by_executor, by_pool, by_queue, by_thread])
def test_a_snapshot_is_put_off_once_and_then_waits(work, hand_over):
    save = Save()
    end = hand_over(save)
    work.open(save.letting_go, 600)
    assert not work.allows_snapshot(3, is_needed=False, is_live=False)
    assert work.puts_off_snapshot()
    assert work.allows_snapshot(3, is_needed=False, is_live=False)
    assert save.is_done
    assert not work.puts_off_snapshot()
    end()


def test_a_snapshot_waits_for_a_process_that_a_step_has_started(work, tmp_path):
    os.mkfifo(disk := tmp_path / "disk")
    process = multiprocessing.get_context("fork").Process(target=disk.write_text, args=["weights"])
    process.start()
    work.open(lambda _: nullcontext(disk.read_text()), 600)
    assert work.allows_snapshot(3, is_needed=True, is_live=False)
    assert process.exitcode == 0


def test_services_hold_up_no_snapshot(work):
    def monitor():
        while not over.is_set():
            time.sleep(0.001)

    over = threading.Event()
    marked = Save()
    pool = ThreadPoolExecutor(1)
    pool.submit(monitor)
    for target in (monitor, over.wait, lambda: over.wait()):
        threading.Thread(target=target).start()
    transient(threading.Thread(target=marked)).start()
    work.open(lambda _: nullcontext(), 20)
    journal.mark(0)
    assert work.allows_snapshot(3, is_needed=True, is_live=False)
    assert not journal._journals[0].unfinished
    over.set()
    marked.disk.release()
    pool.shutdown()


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("has_ended", [False, True])
def test_work_that_outlasts_the_wait_stops_only_a_replacement_that_lacks_it(work, is_live, has_ended):
    work.open(lambda _: nullcontext(), 600 if is_live else 0.01)
    journal.mark(0)
    save = Save()
    end = by_executor(save)
    assert work.allows_snapshot(3, is_needed=True, is_live=is_live)
    mark = journal.mark(0)
    assert journal.rewind(0, mark, set(), print) == []
    save.disk.release()
    end()
    if has_ended:
        journal.step_begins()
    journal._journals.clear()
    named = pytest.raises(LostFileError, match=r"test_background\.py:\d+ handed to a thread")
    with nullcontext() if has_ended else named:
        assert journal.rewind(0, mark, set(), print) == []
