"""An agent's decisions: it fills its host's seats, and speaks for their workers to the coordinator."""

from dataclasses import dataclass

from msgspec.structs import replace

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
from closeranks.membership.host_devices import UNFIT_DETAIL, HostDevices
from closeranks.membership.messages import (
    Available,
    Begin,
    Cause,
    Closed,
    Contact,
    Departing,
    Dismiss,
    Done,
    End,
    Enlist,
    Fatal,
    Fault,
    Fence,
    Fenced,
    Fits,
    FromHost,
    FromWorker,
    Handover,
    Hardware,
    Join,
    KeptSnapshot,
    Leave,
    Parting,
    Place,
    Plan,
    RankReport,
    Ready,
    Recovered,
    Release,
    Reload,
    Reloaded,
    Report,
    Reports,
    Resign,
    Resized,
    Running,
    Seat,
    Standby,
    Stop,
    Stopped,
    ToHost,
    ToWorker,
    Tried,
    Trouble,
    Yield,
    Yielded,
    slowest_phases,
)
from closeranks.membership.roster import Roster, Worker
from closeranks.membership.spare_pool import SparePool

TROUBLE_GRACE = 1.0
"""Seconds for which a failed operation waits to be explained by a loss, before it counts as a fault."""


@dataclass(frozen=True)
class KeepSpares:
    count: int


@dataclass(frozen=True)
class AvoidDevice:
    """The worker is about to be evicted, and its device is not to be used again."""

    worker: int


Request = KeepSpares | AvoidDevice
"""What the monitor may ask for."""


@dataclass(frozen=True, kw_only=True)
class HostSummary:
    term: int
    enlisted: bool
    holds_seats: bool
    spares_wanted: int
    spares_ready: int
    has_device: bool
    """A newcomer would not need its predecessor's device."""
    has_spare: bool
    """And a spare is ready there."""
    nodes: int | None = None


class Host:
    """The agent passes it every order, message, exit and loss, and performs the actions that it returns."""

    def __init__(
        self,
        roster: Roster,
        *,
        spares: int,
        trouble_grace: float = TROUBLE_GRACE,
        is_only_host: bool = False,
        checks_health: bool = False,
    ) -> None:
        self.roster = roster
        self.spares = SparePool(roster, spares)
        self.term = 0
        self.enlisted = False
        """Whether the script is one that calls `cr.init`."""
        self.ended = False
        self.place: Place | None = None
        self.nodes: int | None = None
        """The job's size, once a coordinator has said it."""
        self.memory_of: int | None = None
        """The node whose seat memory the agent has. A host that has just taken a node must fetch it."""
        self._trouble_grace = trouble_grace
        self._devices = HostDevices(roster)
        self._is_only_host = is_only_host
        self._checks_health = checks_health
        self._is_being_checked = False
        self._has_trained = False
        """The job's loop has opened."""
        self._trial: str | None = None
        """The new code that its workers are trying."""
        self._tried: set[int] = set()
        self._is_resizing = False
        self._handover: Handover | None = None
        self._fits: set[Fits] = set()
        self._is_spare = False
        self._has_left = False
        """It has given its node up, and the coordinator's orders do not show that yet."""
        self._to_restate: list[FromHost] = []
        self._recovering = False
        self._closed: Closed | None = None
        self._loop = 0
        self._sent: set[type] = set()
        """What has been said for all seats in this term."""
        self._trouble: tuple[float, Fault] | None = None

    def on_order(self, order: ToHost) -> list[Action]:
        if self.ended or (self._has_left and not isinstance(order, Dismiss | End)):
            return []
        match order:
            case Place():
                self.place = order
                self.nodes = order.nodes
            case Yield() if order.term == self.term and self._trial is None:
                return self._to_seated(order)
            case Stop():
                return self._stop(order)
            case Resized():
                return self._on_resized(order)
            case Dismiss(reason):
                return self._stand_by(reason)
            case Resign(leave):
                return self.leave(leave)
            case Begin():
                return self._begin(order)
            case Reload() if self.roster.node is not None:
                return self._reload(order)
            case Reloaded() if self._trial is not None:
                self._trial = None
                return [*self._to_seated(order), *self.refill()]
            case Fence() if order.term > self.term and (self.place or self.roster.node is not None):
                return [*self._end_trial(order.code), *self._fence(order)]
            case Release() if order.term == self.term and self._lacks_memory:
                return [Fetch(order.term)]  # Only now is it certain that no step will change the mirrors.
            case Release() | Plan() if order.term == self.term:
                return self._to_seated(order)
            case Recovered() if order.plan.term == self.term:
                self._recovering = False
                return self.refill()
            case End():
                self.ended = True
        return []

    def _enter(self, term: int) -> None:
        self.term, self._trouble = term, None
        self._sent.clear()
        self._to_restate = [said for said in self._to_restate if isinstance(said, Closed | Done | Fatal)]

    def _send(self, message: FromHost) -> Send:
        """For what a new coordinator must be told again."""
        self._to_restate.append(message)
        return Send(message)

    def join(self, wanted: int | None, contact: Contact | None = None) -> list[Action]:
        """Tell a coordinator that knows nothing of this host how it stands."""
        join = Join(wanted, contact, self.roster.node, self.term, self._recovering)
        return [Send(join), *self._describe_hardware(), *map(Send, [*self._fits, *self._to_restate])]

    def _describe_hardware(self) -> list[Action]:
        return [Send(Hardware(self._devices.on_cpu))] if self.enlisted and not self._is_only_host else []

    def announce_departure(self) -> list[Action]:
        """Before its workers are told to save and stop, so that the job may go on without this host."""
        return [] if self.ended or self.roster.node is None else [self._send(Departing())]

    def leave(self, leave: Leave) -> list[Action]:
        """Give the node up, or as a spare host, leave the pool."""
        if self._has_left:
            return []
        self._has_left = True
        return [*self._drop_node(), self._send(leave)]

    def _drop_node(self) -> list[Action]:
        seated = list(self.roster.seats.values())
        for worker in seated:
            self.roster.remove(worker)
        self.roster.take_node(None)
        self._trial = None
        self._enter(self.term)
        self.place, self._recovering, self._closed, self._to_restate = None, False, None, []
        return [Kill(worker.number) for worker in seated]

    def _stand_by(self, reason: str) -> list[Action]:
        was_spare = self._is_spare
        self._is_spare = True
        self._has_left = False
        self._is_resizing = False
        actions = self._drop_node()
        if reason:
            actions.append(Say(reason))
        if self.roster.is_short:
            return [*actions, *self._give_up()]
        if self._checks_health and not was_spare and not self._is_being_checked:
            self._is_being_checked = True
            return [*actions, *self.spares.drop(), CheckHealth()]  # A check may want the devices to itself.
        return [*actions, *self.refill(), *self._offer()]

    def renew_spares(self) -> list[Action]:
        """The job has taken new code or another size, which the spares lack."""
        self.spares.forget_failures()
        return [*self.spares.drop(), *self.refill()]

    def on_health_checked(self, problem: str | None) -> list[Action]:
        self._is_being_checked = False
        if self.ended:
            return []
        if problem is not None:
            return self.leave(Leave(Parting.EXCLUDED, Cause.UNFIT, f"is unfit: --health-check {problem}"))
        return [*self.refill(), *self._offer()]

    def _offer(self) -> list[Action]:
        """A spare host is available once it has a warm and healthy spare for each seat, or never will."""
        is_due = self._is_spare and not (self._has_left or self._is_resizing) and Available not in self._sent
        if self._is_being_checked or not is_due or not self.spares.is_settled:
            return []
        self._sent.add(Available)
        return [Send(Available())]

    @property
    def takes_part(self) -> bool:
        """It holds a node, or is in a resize, in which no host does for a while."""
        return self.roster.node is not None or self._is_resizing

    @property
    def is_done(self) -> bool:
        return Done() in self._to_restate

    @property
    def is_waiting(self) -> bool:
        """Whether its workers cannot go on without the coordinator."""
        has_spoken = any(isinstance(said, Fault | Fatal | Done) for said in self._to_restate)
        return self.roster.node is None or self._recovering or self.has_trouble or has_spoken

    @property
    def _lacks_memory(self) -> bool:
        return self.memory_of != self.roster.node

    def _begin(self, begin: Begin) -> list[Action]:
        self._enter(begin.term)
        self._trial = None
        old = self.roster.everyone()
        for worker in old:
            self.roster.remove(worker)
        self.roster.take_node(begin.node)
        self.memory_of, self._to_restate = begin.node, []
        self._is_spare = self._recovering = self._has_trained = False
        self._closed = None
        self._loop = 0
        self._handover = begin.handover
        self._is_resizing = begin.handover is not None
        if self.roster.is_short:
            return [*(Kill(worker.number) for worker in old), *self._give_up()]
        started = [Start(self.roster.add(rank).number, rank) for rank in self.roster.ranks]
        return [*(Kill(worker.number) for worker in old), *started, *self.refill()]

    def _stop(self, stop: Stop) -> list[Action]:
        keep = Keep(stop, self.roster.node)
        kills = [*self.spares.drop(), *self._drop_node()]
        self._enter(stop.term)
        self.memory_of = None
        self._is_resizing = True
        return [*kills, keep]

    def on_kept(self, term: int, snapshots: tuple[KeptSnapshot, ...]) -> list[Action]:
        return [Send(Stopped(term, snapshots))] if term == self.term and not self._has_left else []

    def _on_resized(self, resized: Resized) -> list[Action]:
        is_stale = resized.nodes != self.nodes  # Spares have the old size in their environment.
        self.nodes = resized.nodes
        self._handover = None
        if self.roster.node is not None:
            self._is_resizing = False
            return self.refill()
        return self.renew_spares() if is_stale and self.roster.spares else []

    def _reload(self, reload: Reload) -> list[Action]:
        self._enter(reload.term)
        kills = self._drop_everyone()
        self._trial = reload.code
        self._tried.clear()
        self.spares.forget_failures()
        self.roster.take_node(self.roster.node)
        if self.roster.is_short:
            return [*kills, *self._give_up()]
        return [*kills, *(Start(self.roster.add(rank).number, rank) for rank in self.roster.ranks)]

    def _drop_everyone(self) -> list[Action]:
        everyone = self.roster.everyone()
        for worker in everyone:
            self.roster.remove(worker)
        return [Kill(worker.number) for worker in everyone]

    def _end_trial(self, code: str) -> list[Action]:
        has_failed = self._trial not in (None, code)
        self._trial = None
        return self._drop_everyone() if has_failed else []

    def _fail_trial(self, worker: Worker, detail: str) -> list[Action]:
        return [self._report(Fault(cause=Cause.EXCEPTION, rank=worker.rank, detail=detail))]

    def _fence(self, fence: Fence) -> list[Action]:
        self._enter(fence.term)
        self._recovering = self._has_trained = True
        self._reopen(0)
        for worker in self.roster.seats.values():
            worker.standing = None
        if self.place is not None and self.roster.node is None:
            if not (self.place.is_back and self.memory_of == self.place.node):
                self.memory_of = None
            self.roster.take_node(self.place.node)
            self._is_spare = False
        if self._lacks_memory:
            self._sent.add(Fenced)
            return [Send(Fenced(self.term))]
        return [*self._drop_those_outside(), *self._to_seated(fence), *self._fill_seats()]

    def _drop_those_outside(self) -> list[Action]:
        """Only a newcomer can go back into a loop that they have left."""
        outside = [worker for worker in self.roster.seats.values() if worker.is_outside_loop]
        for worker in outside:
            self.roster.remove(worker)
        return [Kill(worker.number) for worker in outside]

    def _reopen(self, loop: int) -> None:
        self._loop = loop
        if self._closed is None or not self._closed.is_final:
            self._closed = None
            self._to_restate = [said for said in self._to_restate if not isinstance(said, Closed | Done)]

    def drop_newcomers(self) -> list[Action]:
        """Before a Fence that comes with a new store. One that has not reported may be stuck on the old."""
        stuck = [w for w in self.roster.seats.values() if w.replacement and w.running < 0 and not w.standing]
        for worker in stuck:
            self.roster.remove(worker)
        return [Kill(worker.number) for worker in stuck]

    def on_fetched(self, term: int, *, is_whole: bool) -> list[Action]:
        """`is_whole` says whether every seat's memory was found."""
        if term != self.term or self.ended or self.roster.node is None:
            return []
        if not is_whole:
            return [Send(Reports(term, {rank: RankReport(bare=True) for rank in self.roster.ranks}))]
        self.memory_of = self.roster.node
        return self._fill_seats()

    def _fill_seats(self) -> list[Action]:
        if self.roster.is_short and self.roster.vacancies():
            return self._give_up()
        actions: list[Action] = []
        for rank in self.roster.vacancies():
            spare = self.roster.promote(rank)
            worker = spare or self.roster.add(rank, replacement=True)
            actions.append(Promote(worker.number, rank) if spare else Start(worker.number, rank))
            if worker.enlisted:
                actions.append(self._seat(worker))
        return actions + self._speak()

    def _seat(self, worker: Worker) -> Tell:
        assert worker.rank is not None
        worker.fenced = self.term  # It has no communicators yet.
        device = self._devices.index_for(worker)
        seat = Seat(term=self.term, rank=worker.rank, device=device, replacement=worker.replacement)
        return Tell(worker.number, seat)

    def _to_seated(self, message: ToWorker) -> list[Action]:
        return [Tell(worker.number, message) for worker in self.roster.seats.values() if worker.enlisted]

    def refill(self) -> list[Action]:
        """Start the missing spares, unless they would slow a recovery down or could not be used."""
        if self._recovering or self._closed or self._has_left:
            return []
        if self._is_being_checked or self._trial is not None or self._is_resizing:
            return []
        return self.spares.fill(for_every_seat=self._is_spare)

    def on_request(self, request: Request) -> list[Action]:
        if isinstance(request, AvoidDevice):
            self.roster.avoid_device_of(request.worker)
            return []
        return [*self.spares.want(request.count), *self.refill()]

    def summary(self) -> HostSummary:
        roster = self.roster
        return HostSummary(
            term=self.term,
            enlisted=self.enlisted,
            holds_seats=bool(roster.ranks),
            spares_wanted=self.spares.wanted,
            spares_ready=sum(spare.ready for spare in roster.spares),
            has_device=any(map(roster.has_other_device, [None, *roster.spares])),
            nodes=self.nodes,
            has_spare=any(spare.ready and roster.has_other_device(spare) for spare in roster.spares),
        )

    def on_message(self, number: int, message: FromWorker, now: float) -> list[Action]:
        worker = self.roster.find(number)
        if worker is None or self.ended:
            return []
        match message:
            case Enlist(devices):
                was_known = self.enlisted
                actions = self._enlist(worker, devices)
                return actions if was_known else [*self._describe_hardware(), *actions]
            case Ready():
                worker.ready = True
                self.spares.forget_failures()
                return self._offer()
            case Fenced(term):
                worker.fenced = max(worker.fenced, term)
            case Report(term, standing) if term == self.term:
                worker.standing = standing
            case Running(term, phases, loop) if term == self.term:
                worker.running, worker.phases = term, phases
                worker.is_outside_loop = False
                self._has_trained = True
                if self._closed is not None and loop > self._closed.loop:
                    self._reopen(loop)
                    self._to_restate = [said for said in self._to_restate if not isinstance(said, Running)]
                    return [self._send(message), *self.refill(), *self._speak()]
                self._loop = max(self._loop, loop)
                if not self._recovering and Running not in self._sent:  # The opening vote proves it for all.
                    self._sent.add(Running)
                    return [self._send(message)]
            case Trouble(term, reason) if term == self.term and self._trouble is None:
                detail = f"Rank {worker.rank} saw that {reason}"
                fault = Fault(cause=Cause.STALLED, detail=detail, enlisted=True, seen_in=term)
                self._trouble = now + self._trouble_grace, fault
            case Closed():
                return self._close(worker, message)
            case Fits() if message not in self._fits:
                self._fits.add(message)
                return [Send(message)]
            case Yielded(term) if term == self.term:
                return [self._send(message)]
            case Tried(term) if term == self.term:
                self._tried.add(number)
                return [self._send(message)] if len(self._tried) == len(self.roster.ranks) else []
            case Fatal(reason) if self._trial is not None:
                return self._fail_trial(
                    worker, f"stopped: {reason.partition(': ')[2] or reason}".removesuffix(".")
                )
            case Fatal():
                return [self._send(message)]
        return self._speak()

    def _enlist(self, worker: Worker, devices: int) -> list[Action]:
        roster = self.roster
        detail = self._devices.note_count(worker, devices, is_first=not self.enlisted)
        self.enlisted = worker.enlisted = True
        if detail:
            if worker.rank is None and not self._is_spare:
                return [Kill(worker.number), *self._lose_spare(worker, detail, hopeless=False)]
            return self._give_up(f"is unfit: a new process {detail}")
        if (
            roster.is_pinned and self._devices.on_cpu and devices
        ):  # The first to enlist was the one on a lost device.
            return self._give_up("is unfit: one of its processes sees no device, though another does")
        if worker.rank is None and not (roster.is_short and self._is_spare):
            return [Tell(worker.number, Standby(self._devices.index_for(worker)))]
        if roster.is_short and worker.device is None:
            return self._give_up()
        if self._handover is not None and not worker.replacement:
            return [Tell(worker.number, self._handover), self._seat(worker)]
        return [self._seat(worker)]

    def _close(self, worker: Worker, closed: Closed) -> list[Action]:
        worker.is_outside_loop = not closed.is_final
        if worker.is_outside_loop and self._recovering and worker.running < self.term:
            return [*self._drop_those_outside(), *self._fill_seats()]
        if closed.loop < self._loop or self._closed == closed or (self._closed and self._closed.is_final):
            return []
        self._closed = closed
        return [self._send(closed)]

    def _speak(self) -> list[Action]:
        """Say what now holds for every seat of a host in recovery, once in each term."""
        if not self._recovering or self.roster.vacancies():
            return []
        seats = self.roster.seats
        workers, term = seats.values(), self.term
        news: list[FromHost] = []
        if all(worker.fenced >= term or not worker.enlisted for worker in workers):
            news.append(Fenced(term))
        standings = {rank: worker.standing for rank, worker in seats.items() if worker.standing is not None}
        if len(standings) == len(seats):
            news.append(Reports(term, standings))
        if all(worker.running == term for worker in workers):
            news.append(Running(term, slowest_phases(worker.phases for worker in workers), self._loop))
        news = [message for message in news if type(message) not in self._sent]
        self._sent.update(map(type, news))
        return [Send(message) for message in news]

    def on_exit(self, number: int) -> list[Action]:
        """A worker exited with status 0."""
        worker = self.roster.find(number)
        if worker is None or self.ended:
            return []
        if worker.rank is None:
            return self._lose_spare(worker, "ran to its end without calling cr.init", hopeless=True)
        if self._trial is not None:
            self.roster.remove(worker)
            return self._fail_trial(worker, "exited without having run a step")
        worker.exited = True
        if self._recovering and worker.running < 0:
            return [self._send(Fatal(f"Rank {worker.rank} exited during a recovery."))]
        has_left_by_itself = worker.running >= 0 and not worker.is_outside_loop  # As by `sys.exit` in a step.
        closing = self._close(worker, Closed(self._loop, is_final=False)) if has_left_by_itself else []
        done = not self.roster.vacancies() and all(seated.exited for seated in self.roster.seats.values())
        return [*closing, *([self._send(Done())] if done else [])]

    def on_loss(self, number: int, fault: Fault) -> list[Action]:
        """A worker died, or must: it is frozen, hung or evicted, or has condemned its device."""
        worker = self.roster.find(number)
        if worker is None or self.ended:
            return []
        actions = [Kill(number), *self._devices.blame(worker, fault)]
        if worker.device in self.roster.devices.unfit:
            return [*actions, *self._lose_with_device(worker, fault)]
        if worker.rank is None:
            hopeless = not worker.enlisted and fault.cause in (Cause.EXCEPTION, Cause.EXIT)
            return [*actions, *self._lose_spare(worker, fault.detail, hopeless=hopeless)]
        self.roster.remove(worker)
        # A spare starts without a rank, which may be all that is wrong with it.
        signature = "" if worker.was_spare and not worker.enlisted else fault.signature
        return [*actions, self._report(replace(fault, signature=signature))]

    def _report(self, fault: Fault) -> Send:
        # A failure in the set-up is cured by any later Begin.
        in_trial = self._trial is not None
        seen_in = None if self._has_trained and not in_trial else self.term
        return self._send(replace(fault, enlisted=self.enlisted, seen_in=seen_in, in_trial=in_trial))

    # Unfit devices.

    def _lose_with_device(self, worker: Worker, fault: Fault) -> list[Action]:
        roster = self.roster
        roster.remove(worker)
        if worker.rank is None:
            return self._after_ban()
        if self._has_trained and roster.is_short:
            return self._give_up()
        if self._has_trained:  # Another device may well not fail in the same way.
            return [self._report(replace(fault, cause=Cause.UNFIT, signature=""))]
        if fault.cause is not Cause.UNFIT:
            return [self._report(fault)]
        # It failed its check in `cr.init`, where all other ranks are waiting for it.
        if roster.is_short:
            return self._give_up()
        dropped = self.spares.drop(roster.spares_in_the_way(starting=1))
        return [*dropped, Start(roster.add(worker.rank).number, worker.rank), *self.refill()]

    def on_unfit(self, device: int, reason: str) -> list[Action]:
        """The driver has condemned this device, though the worker on it may not have noticed."""
        if self.ended or not self.roster.ban(device, reason):
            return []
        banned = Banned(device, reason)
        worker = self.roster.worker_on(device)
        if worker is None:
            return [banned, *self._after_ban()]
        if worker.rank is None:
            self.roster.remove(worker)
            return [banned, Kill(worker.number), *self._after_ban()]
        at_once = not worker.enlisted or (worker.replacement and worker.running < 0)  # It holds no state.
        return [banned, MoveOff(worker.number, UNFIT_DETAIL + reason, at_once)]

    def _after_ban(self) -> list[Action]:
        roster = self.roster
        if not roster.is_short:
            return [*self.spares.drop(roster.spares_in_the_way()), *self.refill()]
        is_moving = any(worker.device in roster.devices.unfit for worker in roster.seats.values())
        return [] if is_moving else self._give_up()

    def _give_up(self, detail: str = "") -> list[Action]:
        """This host cannot fill its seats."""
        detail = detail or self._devices.shortage()
        if self._is_only_host:
            return [self._send(Fatal(f"This host {detail}."))]
        return [*self.spares.drop(), *self.leave(Leave(Parting.EXCLUDED, Cause.UNFIT, detail))]

    def _lose_spare(self, spare: Worker, detail: str, *, hopeless: bool) -> list[Action]:
        had_given_up = self.spares.has_given_up
        self.spares.lose(spare, hopeless=hopeless)
        if not self.spares.has_given_up:
            return [Say(f"A spare {detail}. Another takes its place."), *self.refill()]
        if self._is_spare and not hopeless:
            return self.leave(Leave(Parting.EXCLUDED, Cause.EVICTED, f"is unfit: its last spare {detail}"))
        advice = (
            "The job goes on without spares, and starts a fresh process for a lost rank. "
            "A spare has no RANK or LOCAL_RANK until cr.init returns."
        )
        return [] if had_given_up else [Say(f"A spare {detail}. {advice}"), *self._offer()]

    @property
    def has_trouble(self) -> bool:
        return self._trouble is not None

    def tick(self, now: float, step: int, attempt: int) -> list[Action]:
        """Call this now and then, with the step that the host's workers are in."""
        if self._trouble is None or now < self._trouble[0] or self.ended:
            return []
        fault, self._trouble = self._trouble[1], (float("inf"), self._trouble[1])
        return [self._send(replace(fault, step=step, attempt=attempt, signature="stalled"))]
