"""One host's agent. It feeds what it sees to the `Host`, and does what that decides."""

import asyncio
import errno
import os
import resource
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec.structs import replace as changed

from closeranks.control.messages import (
    Borrow,
    Condemn,
    Dumped,
    Exiting,
    Finding,
    Hello,
    LastSave,
    Leaving,
    Notice,
    Paused,
    Raised,
    Rehearsed,
    SavesTo,
    Site,
    StepTimes,
    Traits,
    Upward,
    UsesDevice,
    Vacate,
)
from closeranks.launcher.children import Children
from closeranks.launcher.config import Config, LaunchError
from closeranks.launcher.device_watch import DeviceWatch
from closeranks.launcher.event_log import EventLog
from closeranks.launcher.events import EventReporter, sentence
from closeranks.launcher.health_check import run_health_check
from closeranks.launcher.kept_snapshots import KeptSnapshots
from closeranks.launcher.monitor.local_host import SeatedWorker
from closeranks.launcher.monitor.monitor import Monitor
from closeranks.launcher.probing import Prober
from closeranks.launcher.process import Process
from closeranks.launcher.program import PinnedProgram
from closeranks.launcher.rescue import Rescue
from closeranks.launcher.shutdown import GRACE_SECONDS, stop_workers
from closeranks.launcher.tasks import background, until
from closeranks.launcher.worker_env import Placement, seat_variables
from closeranks.launcher.workers import Workers
from closeranks.membership.actions import (
    Action,
    Banned,
    CheckHealth,
    Fetch,
    Keep,
    Kill,
    MoveOff,
    Promote,
    Say,
    Send,
    Start,
    Tell,
)
from closeranks.membership.host import TROUBLE_GRACE, Host, HostSummary, Request
from closeranks.membership.host_devices import UNFIT_DETAIL
from closeranks.membership.messages import (
    Begin,
    Cause,
    End,
    Fatal,
    Fault,
    Fence,
    FromHost,
    Leave,
    Parting,
    Place,
    Ready,
    Recovered,
    Release,
    Reload,
    Resized,
    Seat,
    Standby,
    Stop,
    ToHost,
    Wait,
    Yield,
)
from closeranks.membership.roster import Roster
from closeranks.program.runner import Role
from closeranks.recorder import Ending, Recording

_PROBE_SECONDS = 0.02
_EXIT_SECONDS = 30.0
_SAVE_RINGS_SECONDS = 10.0


class Agent:
    def __init__(
        self,
        config: Config,
        placement: Placement,
        children: Children,
        journal: EventLog,
        send: Callable[[FromHost], None],
        post: Callable[[str | None, bytes], None],
    ) -> None:
        self.config, self.placement, self.journal = config, placement, journal
        pinned = len(config.pinned_devices or ())
        roster = Roster(config.ranks_per_host, share_devices=config.share_gpu, pinned_devices=pinned)
        # A failed operation may be explained by a lost host, which takes longer to show than a lost worker.
        grace = TROUBLE_GRACE + (2 * config.heartbeat_timeout if config.nodes > 1 else 0)
        self.host = Host(
            roster,
            spares=config.spares,
            trouble_grace=grace,
            is_only_host=config.nodes == 1,
            checks_health=bool(config.health_check),
        )
        self._children = children
        self._devices = DeviceWatch(lambda *unfit: self.perform(self.host.on_unfit(*unfit)))
        self.workers = Workers(config, children, journal, self._on_message, self._on_exit)
        self.narrator = EventReporter(config, journal)
        self.kept = KeptSnapshots(self.workers)
        self._rescue = Rescue(
            config, children, self.workers.memory, self.kept, lambda: self.placement, journal
        )
        self.send = send
        self.is_essential = config.nodes == 1
        """The job cannot go on without this agent."""
        # A job on several hosts replaces these.
        self.fetch: Callable[[int], None] = lambda term: None
        self.keep_alive: Callable[[], None] = lambda: None
        self.share_evidence: Callable[[int, list[Recording], Fault], None] = lambda term, tails, fault: (
            self.narrator.diagnose(tails, fault)
        )
        self._fenced_term = -1
        self._prober = Prober(self.workers, config.heartbeat_timeout, self._on_death, self._on_freeze)
        self._retirement: Leave | None = None
        self._end: asyncio.Future[End] = asyncio.get_running_loop().create_future()
        self._signals: list[int] = []
        self._endings: dict[int, Ending] = {}
        self._evidence: list[Recording] = []
        self.watch = Monitor(self, config, journal, post)

    async def run(self) -> int:
        """Serve until the job has ended and its workers have had their grace. Returns the exit code."""
        self.narrator.job_started()
        save_at = time.monotonic() + _SAVE_RINGS_SECONDS
        while not self._end.done():
            await asyncio.wait([self._end], timeout=_PROBE_SECONDS)
            now = time.monotonic()
            self._probe(now)
            self.watch.tick(now)
            if now > save_at and not self.journal.is_behind:
                save_at = now + _SAVE_RINGS_SECONDS
                for process in self.workers.seated():
                    self.workers.save_ring(process)
        end = self._end.result()
        self._devices.close()
        await self._wind_down(end)
        end = await self._rescue.at_end(end, lambda: signal.SIGINT in self._signals[1:])
        self.narrator.job_ended(end, self.placement.host)
        await self.watch.close()
        return end.exit_code

    @property
    def end(self) -> End | None:
        return self._end.result() if self._end.done() else None

    @property
    def nodes(self) -> int:
        return self.placement.nodes or self.config.nodes

    @property
    def was_signalled(self) -> bool:
        return bool(self._signals)

    def on_signal(self, number: int) -> None:
        """A job with a range of sizes outlives a host's SIGTERM."""
        is_dispensable = self.config.least_nodes is not None and not self.is_essential
        if number == signal.SIGTERM and is_dispensable and self._rescue.has_folder:
            self.perform(self.host.announce_departure())
        self.halt(number)

    def halt(self, number: int) -> None:
        """The workers get this signal. A second call cuts their grace short."""
        self._signals.append(number)
        reason = f"The launcher got {signal.Signals(number).name}."
        self.on_order(End(128 + number, reason, alone=not self.is_essential))

    def on_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A bug in a callback would otherwise leave the job waiting for ever."""
        if os.strerror(errno.EMFILE) in str(context.get("exception")):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            reason = f"The launcher needs more than {limit} open files. Raise the hard limit (ulimit -Hn)."
        else:
            loop.default_exception_handler(context)
            reason = "The launcher failed; please report the error above."
        self.on_order(End(1, reason, alone=not self.is_essential))

    def move_to(self, placement: Placement) -> None:
        """Call this only when a term is about to begin."""
        if placement == self.placement:
            return
        self.placement = placement
        self.perform(self.host.drop_newcomers())
        for process in self.workers.seated():
            if process.enlisted and process.rank is not None:
                process.tell(self._site(process.rank))

    def _site(self, rank: int) -> Site:
        placement = replace(self.placement, node=rank // self.config.ranks_per_host)
        return Site(seat_variables(self.config, placement, rank), placement.address, placement.token)

    def on_order(self, order: ToHost) -> None:
        if self._end.done() or not self._switch_code(order):
            return
        match order:
            case Begin(term, node, restarts, fault, reason):
                self.placement = replace(self.placement, node=node, restarts=restarts)
                self.workers.memory.forget()
                self.program.role_of_ranks = Role.FIRST if order.handover is None else Role.RESTARTED
                if order.handover is None:
                    self.narrator.starting_at(term, self.nodes)
                if fault is not None:
                    self.narrator.fault(term - 1, fault)
                    self.journal.say(f"all workers start again (restart {restarts}).")
                elif reason:
                    self.narrator.starting_again(term, reason)
            case Place(node, nodes=nodes):
                self.placement = replace(self.placement, node=node, nodes=nodes)
            case Stop(term, fault=Fault() as fault):
                self.narrator.fault(term - 1, fault, with_traceback=bool(fault.traceback))
            case Yield(term):
                self.narrator.growing(term)
            case Wait(reason=reason):
                self.narrator.waiting(self.host.term, reason)
            case Resized(nodes=nodes):
                self.placement = replace(self.placement, nodes=nodes)
                self.kept.free()
                for process in self.workers.seated():  # Or a diagnosis would find only the old size's.
                    self.workers.save_ring(process)
                self.narrator.resized(order)
            case Recovered():
                self.narrator.recovered(order)
            case End():
                self._end.set_result(order)
        actions = self.host.on_order(order)
        if self.host.memory_of is None and isinstance(order, Fence):
            self.workers.memory.forget()  # Another newcomer must not fetch what is left of an earlier node.
        self.perform(actions)
        if isinstance(order, Fence):  # After the workers have been told, since they are waiting.
            if order.term <= self._fenced_term:  # The coordinator's own agent hears of it early.
                return
            self._fenced_term = order.term
            for fault in (order.fault, *order.others):
                self.narrator.fault(
                    order.term - 1, changed(fault, step=self._step()[0]) if fault.ranks else fault
                )
            self.share_evidence(order.term, self._take_evidence(), order.fault)
        if isinstance(order, Begin | Fence | Reload):
            self.note_seated(actions, is_recovery=isinstance(order, Fence))
        self._rescue.on_order(order)
        self.watch.on_order(order)

    @property
    def program(self) -> PinnedProgram:
        return self.workers.program

    def _switch_code(self, order: ToHost) -> bool:
        """Returns whether to obey. Two versions must never train together, so a host may stand back."""
        if self.program.follow(order):
            return True
        if isinstance(order, Reload) and self.host.roster.node is not None:
            detail = f"Host {self.placement.host} has joined since the new code was read."
            self.send(Fault(cause=Cause.STALLED, detail=detail, seen_in=order.term, in_trial=True))
            self.watch.on_order(order)
            return False
        if isinstance(order, Begin | Fence) and self.host.place is not None:
            self.perform(self.host.leave(Leave(Parting.RETURNS, Cause.EVICTED, "lacked the job's new code")))
        return True

    def note_seated(self, actions: list[Action], *, is_recovery: bool) -> None:
        filled = [a for a in actions if isinstance(a, Start | Promote) and a.rank is not None]
        seated = [self.workers.alive[a.worker] for a in filled if a.worker in self.workers.alive]
        if seated or self.config.nodes == 1:
            by_spare = [isinstance(action, Promote) for action in filled if is_recovery]
            self.narrator.term_started(self.host.term, seated, by_spare)

    def retire(self, reason: str) -> None:
        """Give all seats to a spare host between two steps, and take no further part in the job."""
        self._retirement = Leave(Parting.EXCLUDED, Cause.EVICTED, reason)
        if self.host.roster.node is None:
            self.perform(self.host.leave(self._retirement))
        for process in self.workers.seated():
            process.tell(Vacate(reason))

    def _step(self) -> tuple[int, int]:
        """The latest step and attempt that a worker here has begun."""
        tails = [process.ring.read(last=0) for process in self.workers.seated()]
        return max(((tail.step, tail.attempt) for tail in tails), default=(-1, 0))

    def summary(self) -> HostSummary:
        return self.host.summary()

    def seated_workers(self) -> list[SeatedWorker]:
        seats = {worker.number: worker for worker in self.host.roster.seats.values()}
        return [
            SeatedWorker(process, worker.device, worker.replacement)
            for process in self.workers.seated()
            if (worker := seats.get(process.number)) is not None
        ]

    def is_fetching_mirrors(self) -> bool:
        return not self.workers.mirrors_are_in.is_set()

    def request(self, request: Request) -> None:
        self.perform(self.host.on_request(request))

    def report(self, message: Fault | Fatal) -> None:
        self.send(message)

    def mirror_lag(self) -> int | None:
        """How many finished steps the loss of this host would repeat. None if it needs no snapshots."""
        lags = []
        for process in self.workers.seated():
            assert process.rank is not None
            index = self.workers.memory.index(process.rank)
            if index.safe is not None:
                lags.append(max(0, process.ring.read(last=0).step - index.safe))
        return max(lags, default=None)

    def perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Start(number, rank):
                    self._start(number, rank)
                    self.keep_alive()  # Many starts in a row take long.
                case Fetch(term):
                    self.fetch(term)
                case Keep():
                    background(self._keep(action))
                case Send(message):
                    self.send(message)
                case Say(text):
                    self.journal.say(text)
                case CheckHealth():
                    self._check_health()
                case Banned(device, reason):
                    self.journal.event(
                        "device_banned", host=self.placement.host, device=device, reason=reason
                    )
                    self.journal.say(f"device {device} of host {self.placement.host} is unfit: {reason}.")
                case Promote() | Kill() | Tell() | MoveOff() if process := self.workers.alive.get(
                    action.worker
                ):
                    self._act_on(process, action)

    async def _keep(self, keep: Keep) -> None:
        snapshots = await self.kept.keep(keep, lambda: self.host.roster.node is None)
        self.perform(self.host.on_kept(keep.stop.term, snapshots))

    def _check_health(self) -> None:
        def on_result(problem: str | None) -> None:
            self.perform(self.host.on_health_checked(problem))

        assert self.config.rendezvous is not None
        run_health_check(
            self.config.health_check, self._children, self.config.rendezvous.host_timeout, on_result
        )

    def _device_of(self, number: int) -> int | None:
        worker = self.host.roster.find(number)
        return None if worker is None else worker.device

    def _start(self, number: int, rank: int | None) -> None:
        worker = self.host.roster.find(number)
        is_replacement = worker is not None and worker.replacement
        try:
            self.narrator.worker_started(
                self.workers.start(number, rank, self.placement, self._device_of(number), is_replacement)
            )
        except LaunchError as error:
            self.send(Fatal(str(error)))

    def _act_on(self, process: Process, action: Promote | Kill | Tell | MoveOff) -> None:
        if isinstance(action, Tell) and isinstance(action.message, Seat | Standby):
            self.workers.bind_cpus(process, self._device_of(process.number))
        match action:
            case MoveOff(reason=reason, at_once=True):
                self.lose(process, process.fault(Cause.UNFIT, reason))
            case MoveOff(reason=reason):
                process.tell(Vacate(reason))
            case Promote(rank=rank):
                process.rank = process.output.rank = rank
            case Kill():
                process.ending = process.ending or Ending()
                self.workers.kill(process)
            case Tell(message=Seat() as seat):
                process.tell(self._site(seat.rank))
                if (
                    seat.device is not None
                    and not self.config.share_gpu
                    and not self._has_new_device(process)
                ):
                    process.held = []
                    self.workers.after_predecessor(process, process.let_go)
                process.tell(seat)
            case Tell(message=message):
                process.tell(message)

    def _has_new_device(self, process: Process) -> bool:
        worker = self.host.roster.find(process.number)
        return worker is not None and worker.has_free_device

    def _on_message(self, process: Process, message: Upward) -> None:
        self._rescue.on_message(process, message)
        self.watch.on_message(process, message)
        match message:
            case Borrow():
                self.workers.lend(process, message)
            case Exiting():
                process.exits_by = time.monotonic() + _EXIT_SECONDS
            case Raised():
                process.raised = message
                if process.enlisted:  # Its peers are waiting, and its exit may take long.
                    self.lose(process, process.fault_of_exit(1))
            case Leaving() if self._retirement is not None and process.ending is None:
                self.perform(self.host.leave(self._retirement))
            case Leaving(reason):
                self._probe(time.monotonic())  # It may have seen a death first, which is then the cause.
                self.lose(process, process.fault(Cause.EVICTED, reason))
            case Condemn(reason):
                self.lose(
                    process, changed(process.fault(Cause.UNFIT, "", "unfit"), detail=UNFIT_DETAIL + reason)
                )
            case UsesDevice(uuid):
                if (device := self._device_of(process.number)) is not None:
                    self._devices.add(device, uuid)
            case Paused(reason):
                process.paused = reason
            case Notice(text):
                self.journal.say(text, once=True)
            case Finding():
                self.narrator.finding(message)
            case Rehearsed():
                self.narrator.spare_rehearsed(process, message)
            case Dumped():
                process.has_dumped = True
            case Hello() | Traits() | SavesTo() | LastSave() | StepTimes():
                pass
            case _:
                if isinstance(message, Ready):
                    self.narrator.spare_ready(process)
                self.perform(self.host.on_message(process.number, message, time.monotonic()))

    def _on_exit(self, process: Process, status: int) -> None:
        if status:
            self._on_death(process, status)
        elif process.ending is None:
            self.perform(self.host.on_exit(process.number))

    def _on_death(self, process: Process, status: int) -> None:
        self.lose(process, process.fault_of_exit(status), status)

    def _on_freeze(self, process: Process, fault: Fault) -> None:
        if self.host.enlisted and self.watch.can_replace(process):
            self.lose(process, fault)
        else:  # Nothing could take its place, and it may be under a debugger.
            self.journal.say(sentence(fault), once=True)

    def lose(self, process: Process, fault: Fault, status: int | None = None) -> None:
        """Take a worker off its seat, and end it if it is still there."""
        if process.ending is not None or self._end.done():
            return
        seated = self.workers.seated()
        process.ending = Ending(status, fault.cause, fault.detail)
        if process.rank is not None:
            self._endings[process.rank] = process.ending
            self._evidence = [self.workers.tail(other) for other in seated]
        self.perform(self.host.on_loss(process.number, fault))

    def _take_evidence(self) -> list[Recording]:
        """The rings' tails at the moment of the latest loss here, or else as they are now."""
        evidence, self._evidence = self._evidence, []
        return evidence or [self.workers.tail(process) for process in self.workers.seated()]

    def _probe(self, now: float) -> None:
        self._prober.probe(now)
        # A worker that is exiting explains its peers' trouble, once its status is known.
        if self.host.has_trouble and all(process.exits_by < now for process in self.workers.seated()):
            self.perform(self.host.tick(now, *self._step()))

    async def _wind_down(self, end: End) -> None:
        workers = self.workers
        for spare in [process for process in workers.alive.values() if process.rank is None]:
            spare.ending = spare.ending or Ending()
            workers.kill(spare)
        if end.patient and end.fault is not None:
            for process in workers.seated():
                process.tell(Fence(self.host.term + 1, end.fault))
                process.tell(Release(self.host.term + 1))
            await until(lambda: not workers.seated() or self._signals, GRACE_SECONDS * 2)
        elif end.exit_code and not self._signals:
            await workers.ask_for_evidence()
        if end.fault is not None:
            self.narrator.fault(self.host.term, end.fault, with_traceback=self.host.enlisted)
            self.share_evidence(self.host.term + 1, self._take_evidence(), end.fault)
            if not self.host.enlisted:
                self.narrator.diagnose_torch_dumps(self._endings)
        await stop_workers(workers, self._signals, self._rescue)
