"""The agent's plumbing, with no torch."""

import asyncio
import os
import signal
import socket
import time

import psutil
import pytest

from closeranks.control.channel import Channel
from closeranks.control.messages import Downward, Lent, Refused
from closeranks.launcher.config import Config
from closeranks.launcher.event_log import EventLog
from closeranks.launcher.worker_server import PatientChannel
from tests.support.harness import Run, wait_until

ENLIST = """
import os, pathlib, time
from closeranks.control.client import connect
from closeranks.membership.messages import Enlist, Seat
client, folder = connect(), pathlib.Path(os.environ["TEST_FOLDER"])
client.send(Enlist(0))
client.wait_for(lambda: client.latest(Seat))
(folder / "seated").touch()
while not (folder / "go").exists():
    time.sleep(0.01)
"""
LEAVER = (
    ENLIST.replace('"seated"', 'f"seated{os.getpid()}"')
    + """
if os.environ["RANK"] == "0":
    from closeranks.control.messages import Leaving
    client.send(Leaving("had left the loop"))
    (folder / "left").touch()
client.wait_for(lambda: None)
"""
)
STUCK_NEWCOMER = """import os, pathlib, signal, time
from closeranks.control.client import connect
from closeranks.membership import messages as m
(client := connect()).send(m.Enlist(0))
seat = client.wait_for(lambda: client.latest(m.Seat))
while seat.replacement:
    signal.pause()
from closeranks.control.seat_memory import SET_UP
from closeranks.program import folder, record
record.SetUpRecord(folder.generation(), 0, {}, {}, []).write(client.borrow(SET_UP))
(folder := pathlib.Path(__file__).parent).joinpath(f"seated{seat.rank}").touch()
while len(list(folder.glob("seated*"))) < int(os.environ["WORLD_SIZE"]):  # In place of the opening vote.
    time.sleep(0.01)
client.send(m.Running(0))
if seat.rank == int(os.environ["WORLD_SIZE"]) - 1:
    raise SystemExit(3)
client.on(m.Fence, lambda fence: client.send(m.Report(fence.term, m.RankReport())))
client.wait_for(lambda: None)
"""


def test_a_message_larger_than_the_socket_arrives_whole_and_so_does_the_next():
    large = Refused(os.urandom(10_000_000).hex())

    def receive(channel):
        messages = []
        while len(messages) < 2:
            messages += channel.receive()
        return messages

    async def exchange():
        ours, theirs = socket.socketpair()
        theirs.settimeout(30)
        agent, worker, memory = PatientChannel(ours), Channel(theirs, Downward), os.memfd_create("test")
        os.write(memory, b"kept")
        agent.send(large)
        agent.send(Lent("records"), [memory])
        os.close(memory)
        try:
            return await asyncio.to_thread(receive, worker)
        finally:
            agent.close()
            worker.close()

    (first, _), (second, (lent,)) = asyncio.run(exchange())
    assert (first, second, os.pread(lent, 4, 0)) == (large, Lent("records"), b"kept")
    os.close(lent)


def test_events_are_still_written_after_a_report_has_failed(tmp_path, capfd):
    journal = EventLog(Config(command=("train.py",), run_dir=tmp_path))
    journal.later(lambda: {}["planted"])
    journal.event("job_ended")
    journal.close(patience=30)
    assert "job_ended" in (tmp_path / "events.jsonl").read_text()
    assert "KeyError: 'planted'" in capfd.readouterr().err


def test_a_job_that_is_suspended_whole_loses_no_worker(tmp_path):
    (script := tmp_path / "train.py").write_text(ENLIST)
    with Run(tmp_path, script, ranks=1, spares=0, fork=False, flags=["--heartbeat-timeout=1.5"]) as run:
        wait_until((tmp_path / "seated").exists, "the seat")
        run.wait_for("term_started")
        agent, worker = psutil.Process(run.process.pid), psutil.Process(run.pids()[0])
        # The pauses are what is being tested: the agent sees the worker stopped, before and after its own.
        for process, number, seconds in (
            (worker, signal.SIGSTOP, 0.1),
            (agent, signal.SIGSTOP, 1.5),
            (agent, signal.SIGCONT, 0.1),
            (worker, signal.SIGCONT, 0),
        ):
            process.send_signal(number)
            time.sleep(seconds)
        (tmp_path / "go").touch()
        assert run.wait() == 0, run.output


def test_a_death_is_named_first_although_the_agent_hears_of_a_survivors_leaving_before_it(tmp_path):
    (script := tmp_path / "train.py").write_text(LEAVER)
    no_probes = "from closeranks.launcher import agent\nagent._PROBE_SECONDS = 600"  # One would come first.
    (tmp_path / "sitecustomize.py").write_text(no_probes)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with Run(tmp_path, script, ranks=2, spares=0, fork=False, env={"PYTHONPATH": path}) as run:
        wait_until(lambda: len(list(tmp_path.glob("seated*"))) == 2, "both seats")
        run.wait_for("term_started")
        agent, victim = psutil.Process(run.process.pid), psutil.Process(run.pids()[1])
        agent.suspend()
        wait_until(lambda: agent.status() == psutil.STATUS_STOPPED, "the agent's stop")
        (tmp_path / "go").touch()
        wait_until((tmp_path / "left").exists, "the message")
        victim.kill()
        wait_until(lambda: victim.status() == psutil.STATUS_ZOMBIE, "the death")
        agent.resume()
        assert run.wait_for("fault")["rank"] == 1, run.output


@pytest.mark.parametrize("ranks", [2, 1], ids=["beside a survivor", "with no survivor"])
def test_a_newcomer_that_hangs_in_its_set_up_is_replaced_and_a_second_ends_the_job(ranks, tmp_path):
    (script := tmp_path / "train.py").write_text(STUCK_NEWCOMER)
    with Run(tmp_path, script, ranks=ranks, spares=0, fork=False, flags=["--hang-timeout=0.1"]) as run:
        assert run.wait() == 1
    faults = [(fault["rank"], fault["cause"]) for fault in run.events("fault")]
    assert faults == [(ranks - 1, cause) for cause in ("exit", "hang", "hang")]
    assert "train.py:7" in run.events("fault")[-1]["detail"]
    assert "The same failure happened twice in a replacement's set-up" in run.output
