"""A worker's side of the membership protocol: it gets a seat, and moves from term to term."""

import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import NoReturn

import torch.distributed as dist

from closeranks._util.threads import in_background
from closeranks.backend.errors import FaultError
from closeranks.backend.peer_sockets import PeerSockets
from closeranks.backend.registry import GroupRegistry, install
from closeranks.backend.rendezvous import delete_earlier_terms, store_of_term
from closeranks.backend.step_replay import StepRecording
from closeranks.control import environment
from closeranks.control.client import Client
from closeranks.control.messages import Leaving, Notice, Site, Traits
from closeranks.control.seat_memory import SET_UP
from closeranks.membership import messages
from closeranks.membership.messages import (
    Fatal,
    Fence,
    Fenced,
    Plan,
    Release,
    Reloaded,
    Tried,
    Trouble,
)
from closeranks.program import folder
from closeranks.program.record import SetUpRecord
from closeranks.program.runner import current_runner
from closeranks.recorder import Recorder
from closeranks.training import health, rehearsal
from closeranks.training.set_up import SetUp


class Seat:
    """`cr.init` makes one when the agent has given this process a seat. The loop asks it for each term."""

    def __init__(
        self, client: Client, given: messages.Seat, record: SetUpRecord, device_type: str, timeout: timedelta
    ) -> None:
        self.client = client
        self.timeout = timeout
        client.send(Traits(group_timeout=timeout.total_seconds()))
        self.seated_at = time.monotonic()
        self.rank = given.rank
        self.is_replacement = given.replacement
        self.trial = folder.trial()
        """Set while this is new code that has not yet run a step on every rank."""
        self.handover = client.latest(messages.Handover)
        """Set from a resize until the old size's state is loaded."""
        self.has_resumed = False
        """Whether a loop has taken up the job's state in this process."""
        self.has_reloaded = bool(folder.generation())
        self.device = health.device_at(device_type, given.device)
        os.environ.update(self._site().environment)
        self.world_size = int(os.environ["WORLD_SIZE"])
        recorder = Recorder(client.ring)
        recorder.identify(rank=self.rank, world_size=self.world_size, host=os.environ[environment.HOST])
        self.registry = install(
            GroupRegistry(self.device, recorder, lambda *news: client.send(Trouble(*news)))
        )
        self.sockets: PeerSockets | None = None
        self._stores: dict[tuple[str, int], dist.TCPStore] = {}
        self.first_term = given.term
        self._tried_term = given.term - 1
        self.set_up = SetUp(record, self.registry, current_runner())
        """Its first stretch has begun. Between two loops, call its `begin`, and then `keep_set_up` again."""
        self._first_step: StepRecording | None = None
        self.set_up.begin()
        if self.is_replacement:
            self.registry.term = -1
            self.registry.fence(given.term, "this rank has not joined its peers yet")
        client.on(Fence, self._on_fence)
        client.on(Release, lambda release: self.registry.release(release.term))
        if not self.is_replacement:
            self.begin_term(given.term)

    def _site(self) -> Site:
        site = self.client.latest(Site)
        assert site is not None
        return site

    def _on_fence(self, fence: Fence) -> None:
        fault = fence.fault
        self.registry.fence(
            fence.term, fault.detail if fault.rank is None else f"rank {fault.rank} {fault.detail}"
        )
        self.client.send(Fenced(fence.term))

    def store(self) -> dist.TCPStore:
        """A client of the job's store. Connecting blocks if the store is not up."""
        variables = self._site().environment
        address = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        if address not in self._stores:
            self._stores = {address: dist.TCPStore(*address, timeout=self.timeout)}
        return self._stores[address]

    def begin_term(self, term: int) -> None:
        """Connect every group, and the sockets for votes. Raises `FaultError` if the term ends first."""
        self._tried_term = term
        site, registry = self._site(), self.registry
        if self.sockets is not None:
            self.sockets.close()
        secret, seconds = f"{site.token}/{term}".encode(), self.timeout.total_seconds()
        sockets = self.sockets = PeerSockets(
            registry, rank=self.rank, host=site.address, secret=secret, timeout=seconds
        )

        def publish() -> dist.Store:
            store = store_of_term(self.store(), term)
            store.set(f"sockets/{self.rank}", sockets.address)
            return store

        store = registry.interruptibly(publish, term)
        registry.begin_term(term, store)
        if self.rank == 0 and term > 0:
            in_background(partial(delete_earlier_terms, self.store(), term))
        sockets.open(lambda rank: registry.interruptibly(lambda: store.get(f"sockets/{rank}").decode(), term))

    def keep_set_up(self) -> None:
        """The set-up is over. Collectives are real from here on, and a newcomer can be answered."""
        was_replayed = self.set_up.is_replayed
        self.set_up.end()
        if was_replayed:
            return
        self.set_up.record.write(descriptor := self.client.borrow(SET_UP))
        os.close(descriptor)
        if folder.rehearses() and len(self.set_up.record.sections) == 1:
            self.registry.set_up = self._first_step = StepRecording()
            rehearsal.publish(self._first_step, self.set_up.record, is_early=True)

    def keep_first_step(self) -> None:
        """An attempt has ended. If it was this process's first, spares can now rehearse against it."""
        if self._first_step is not None:
            self.registry.set_up = None
            if self.registry.fault is None:
                rehearsal.publish(self._first_step, self.set_up.record)
            self._first_step = None

    def pass_trial(self) -> None:
        """Wait until the new code has come this far on every rank. Raises `FaultError` if it fails on one."""
        if self.trial is None:
            return
        client = self.client
        client.send(Tried(self.registry.term, folder.generation()))
        client.wait_for(lambda: client.latest(Reloaded) or self._latest_term() > self._tried_term or None)
        self.trial = None  # If it has failed, the agent is ending this process.
        self.registry.check()

    def _latest_term(self) -> int:
        fence = self.client.latest(Fence)
        return max(self.first_term, fence.term if fence else 0)

    def ask_for_plan(self, report: Callable[[], messages.RankReport]) -> Plan:
        """Report in each new term, until the coordinator decides in one."""
        client = self.client
        while True:
            client.wait_for(lambda: self._latest_term() > self._tried_term or None)
            term: int = self._latest_term()
            client.send(messages.Report(term, report()))

            def outcome(term: int = term) -> Plan | int | None:
                latest = client.latest(Plan)
                if latest is not None and latest.term == term:
                    return latest
                return self._latest_term() if self._latest_term() > term else None

            found = client.wait_for(outcome)
            if not isinstance(found, int):
                return found

    def await_fault(self) -> NoReturn:
        self.client.wait_for(lambda: self._latest_term() > self._tried_term or None)
        raise FaultError(str(self.registry.fault))

    def notice(self, text: str) -> None:
        self.client.send(Notice(text))

    def leave(self, reason: str) -> NoReturn:
        """Give the seat up. The agent ends this process."""
        self._await_end(Leaving(reason))

    def condemn(self, reason: str) -> NoReturn:
        """Give the seat up at once, and have its device banned. On CPUs it counts against the host."""
        health.condemn(self.client, reason)

    def end_job(self, reason: str) -> NoReturn:
        self._await_end(Fatal(f"Rank {self.rank}: {reason}"))

    def end_job_for_all(self, reason: str) -> NoReturn:
        """For a reason that every rank gives, and that is not about this one."""
        self._await_end(Fatal(reason))

    def _await_end(self, message: Leaving | Fatal) -> NoReturn:
        self.client.send(message)
        while True:
            threading.Event().wait()
