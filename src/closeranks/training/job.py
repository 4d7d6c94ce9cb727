"""`cr.init`, and the job that it returns."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

import torch
import torch.distributed as dist

from closeranks._compat import accelerate, kernels, lightning
from closeranks._compat.dtensors import local_of
from closeranks._compat.nccl import library_of, prepare_environment
from closeranks._util.imports import after_import
from closeranks.backend import adoption, registration
from closeranks.backend.devices import CPU, accelerator_type, default_device
from closeranks.backend.options import BackendOptions
from closeranks.backend.registry import GroupRegistry, current_registry, install
from closeranks.control import environment
from closeranks.control.client import connect
from closeranks.control.messages import Paused, Traits
from closeranks.control.timing import Activity
from closeranks.files import interception
from closeranks.groups import GroupOptions, Groups, job_groups, set_current_groups
from closeranks.program.folder import generation
from closeranks.recorder import Recorder
from closeranks.state.data.feed import Feed, OnResize, OnUneven
from closeranks.state.data.persistent import restart_workers_for_each_pass
from closeranks.state.data.prepared import make_feed
from closeranks.state.discovery import Finder
from closeranks.state.entries import unwrapped
from closeranks.state.protected import ProtectedState
from closeranks.training import resize
from closeranks.training.config import LoopConfig, OnNonFinite
from closeranks.training.loop import Loop, say
from closeranks.training.recoverable_loop import RecoverableLoop
from closeranks.training.rehearsal import Rehearsal
from closeranks.training.reload import why_not_reloadable
from closeranks.training.replicate import WrapperWatch, check_wrappers
from closeranks.training.seat import Seat
from closeranks.training.sequence import LoopSequence
from closeranks.training.standby import wait_for_seat
from closeranks.training.step import Step, Steps

_DEFAULT_TIMEOUT = timedelta(minutes=30)


class Job:
    """This process's part in a training job. `cr.init` makes it."""

    def __init__(self, groups: Groups, device: torch.device, seat: Seat | Rehearsal | None) -> None:
        self.groups, self.device = groups, device
        self.rank: int = groups.world.rank()
        self.world_size: int = groups.world.size()
        self.is_replacement = seat is not None and seat.is_replacement
        """Whether the set-up has run for this rank before. If so, skip its effects other than files."""
        self.is_rehearsal = isinstance(seat, Rehearsal)
        """Whether this is a spare that plays the rank for one step, with made-up values."""
        self._seat = seat if isinstance(seat, Seat) else None
        self._rehearsal = seat if isinstance(seat, Rehearsal) else None
        self._wrappers = WrapperWatch()
        self._finder = Finder(device, can_go_back=self._seat is not None, generation=generation())
        weakref.finalize(self, self._finder.close)
        self._sequence = LoopSequence()
        self._loop: Loop | None = None
        self._is_paused = False
        self._is_excused = False

    def steps(
        self,
        n: int | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        data: Iterable[Any] | None = None,
        microbatches: int = 1,
        global_batch: int | None = None,
        on_resize: OnResize = "exact",
        on_uneven: OnUneven = "stop",
        snapshot_every: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        checkpoint_keep: int = 3,
        on_nonfinite: OnNonFinite = "stop",
        audit_every: int | None = None,
        until: Callable[[], bool] | None = None,
    ) -> Steps:
        """Yield steps 0 to `n` - 1, or until `break`. After a fault, a step may be yielded again.

        Whatever the loop changes is found and protected. `state` gives objects with `state_dict` and
        `load_state_dict` their names in a checkpoint.
        `data` is read pass after pass, `microbatches` batches to a step. Several loops may follow each other.
        `until` ends the loop at the first boundary at which it is true, which must be the same on every rank.
        docs/data.md has `global_batch`, `on_resize` and `on_uneven`.

        A fault goes back to the last snapshot. Those are paced to cost about 1% of the job, or are taken on
        every `snapshot_every`-th step; 0 turns them off.

        With `checkpoint_dir` the loop resumes from the newest whole checkpoint there,
        and writes one every `checkpoint_every` steps, after step `n` - 1, and on SIGTERM, when it then raises
        `SystemExit(143)`. The newest `checkpoint_keep` are kept.

        An update that is not finite is run again. If it recurs, `on_nonfinite` says whether to "stop" or to
        "skip" its batch; "keep" turns that check off. Every `audit_every`-th step is run twice, to find wrong
        arithmetic. See docs/integrity.md.
        """
        if n is not None:
            _check_count("n", n, 0)
        _check_count("microbatches", microbatches, 1)
        if data is None and microbatches != 1:
            raise ValueError(f"microbatches={microbatches} needs data=")
        if global_batch is not None:
            _check_count("global_batch", global_batch, 1)
            if data is None or microbatches != 1:
                raise ValueError(
                    f"global_batch={global_batch} needs data=, and takes the place of microbatches="
                )
        if snapshot_every is not None:
            _check_count("snapshot_every", snapshot_every, 0)
        _check_count("checkpoint_keep", checkpoint_keep, 1)
        if checkpoint_every is not None:
            _check_count("checkpoint_every", checkpoint_every, 1)
            if checkpoint_dir is None:
                raise ValueError(f"checkpoint_every={checkpoint_every} needs checkpoint_dir=")
        self._check_integrity_options(on_nonfinite, audit_every, snapshot_every)
        wanted = LoopConfig(
            snapshot_every=snapshot_every,
            checkpoint_dir=None if checkpoint_dir is None else _usable_folder(checkpoint_dir),
            checkpoint_every=checkpoint_every,
            checkpoint_keep=checkpoint_keep,
            on_nonfinite=on_nonfinite,
            audit_every=audit_every,
            until=until,
            sequence=self._sequence,
            excused=self._excused,
        )
        state = {} if state is None else state
        unwrapped(state)
        accelerate.check_supported(self.world_size)
        restart_workers_for_each_pass()
        feed = None
        if data is not None:
            resize.agree_on_batch(self._seat, data, global_batch)
            feed = make_feed(
                data,
                microbatches,
                self.device,
                global_batch=global_batch,
                on_resize=on_resize,
                on_uneven=on_uneven,
            )
            if n is not None:
                feed.expect(n)
            can_go_back = self._seat is not None or checkpoint_dir is not None
            feed.announce(say, is_worth_a_notice=can_go_back and self.rank == 0 and not self.is_replacement)
        self._finder.note_caller()
        return Steps(partial(self._run, n, state, data, feed, wanted), n)

    def _check_integrity_options(
        self, on_nonfinite: OnNonFinite, audit_every: int | None, snapshot_every: int | None
    ) -> None:
        if on_nonfinite not in get_args(OnNonFinite):
            raise ValueError(f"on_nonfinite must be 'stop', 'skip' or 'keep', not {on_nonfinite!r}")
        if audit_every is None:
            return
        _check_count("audit_every", audit_every, 1)
        if snapshot_every == 0:
            raise ValueError("audit_every= goes back to a snapshot, and snapshot_every=0 turns those off")
        if self._seat is None and not self.is_rehearsal and self.rank == 0:
            say("No step is audited: audit_every= needs `closeranks run` and its own backend, to go back.")

    def _run(
        self, count: int | None, state: Mapping[str, Any], data: Any, feed: Feed | None, config: LoopConfig
    ) -> Iterator[Step]:
        """It starts when the first step is asked for. Only then is the frame that runs the loop known."""
        earlier = self._loop
        if earlier is not None and not earlier.has_ended:
            raise RuntimeError(
                "a loop of job.steps began before the last had ended. Let each run to its end, or leave it "
                "by `break`."
            )
        self._sequence.reach_loop()
        wrappers = self._wrappers.pinned()
        is_saved = self._seat is not None or (config.checkpoint_dir is not None and not self.is_rehearsal)
        protected = ProtectedState(
            state,
            feed,
            wrappers,
            device=self.device,
            world_size=self.world_size,
            finder=self._finder if is_saved else None,
            data=data if feed is None else feed.root,
        )
        if self._rehearsal is not None:
            self._loop = self._rehearsal.loop(protected, wrappers, count, config)
        elif self._seat is None:
            registry = current_registry()
            self._loop = Loop(protected, wrappers, count, registry.recorder if registry else None, config)
        else:
            check_wrappers(wrappers)
            resize.check_resizable(self._seat, feed, config.snapshot_every, self.groups)
            problem = _check_recoverable(self._seat, protected, is_first=earlier is None)
            unreloadable = why_not_reloadable(config.snapshot_every)
            self._seat.client.send(Traits(config.checkpoint_dir is not None, problem, unreloadable))
            self._loop = RecoverableLoop(protected, wrappers, count, self._seat, config, earlier)
        if earlier is not None and earlier.checkpoints.was_told_to_stop:  # In its last step.
            self._loop.checkpoints.tell_to_stop()
        yield from self._loop.run()

    def protect(self, *, packages: Iterable[str] = (), **objects: Any) -> None:
        """Before the loop, widen the search for state, which starts from the script's own variables.

        It also starts from `objects`. The frames, globals and classes of `packages` count as the script's.
        """
        if self._loop is not None and self._loop.is_running:
            raise RuntimeError("job.protect must be called before the loop")
        for package in [packages] if isinstance(packages, str) else packages:
            self._finder.scope.add(package)
        self._finder.extra |= objects

    def pause(self, reason: str = "") -> AbstractContextManager[None]:
        """Long work on purpose, such as evaluation or saving: no hang or straggler verdict meanwhile.

        If a fault cuts it short, it is run again. It leaves the random generators as it found them.
        """
        return self._pause(str(reason))

    def long_work(self, reason: str) -> AbstractContextManager[None]:
        """As `pause`, but the work is part of the step like any other: what it draws or changes stays."""
        return self._long_work(str(reason))

    @contextmanager
    def _long_work(self, reason: str) -> Iterator[None]:
        loop = self._loop
        is_timed = loop is not None and loop.is_running and not self._is_excused
        with self._excused(reason), loop.clock.spent(Activity.PAUSE) if loop and is_timed else nullcontext():
            yield

    @contextmanager
    def _pause(self, reason: str) -> Iterator[None]:
        if self._is_paused:
            yield
            return
        loop = self._loop
        self._is_paused = True
        try:
            with (
                self._excused(reason or "paused"),
                loop.pause() if loop is not None and loop.is_running else nullcontext(),
            ):
                yield
        finally:
            self._is_paused = False

    @contextmanager
    def _excused(self, reason: str) -> Iterator[None]:
        """The agent hears of the outermost only."""
        if self._is_excused or (client := connect()) is None:
            yield
            return
        self._is_excused = True
        client.send(Paused(reason))
        try:
            yield
        finally:
            self._is_excused = False
            client.send(Paused(None))

    def __repr__(self) -> str:
        return f"Job(rank={self.rank}, world_size={self.world_size}, device={str(self.device)!r})"


_current: Job | None = None


def current_job() -> Job | None:
    """The one that `init` made, for the trainers' adapters."""
    return _current if dist.is_initialized() else None


def _usable_folder(given: str | os.PathLike[str]) -> Path:
    """Better to hear of a bad path now than at the first checkpoint, hours on."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"checkpoint_dir must be a path, not {given!r}")
    if not os.fspath(given) or "://" in os.fspath(given):
        raise ValueError(f"checkpoint_dir must be a folder on a mounted file system, not {given!r}")
    folder = Path(given).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"checkpoint_dir={str(folder)!r} cannot be made a folder: {error.strerror}"
        ) from error
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise ValueError(f"checkpoint_dir={str(folder)!r} cannot be read and written by this user")
    return folder


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def _check_recoverable(seat: Seat, state: ProtectedState, *, is_first: bool) -> str:
    """Returns why no other process could take this seat, if none could."""
    adoption.check_all_recoverable()
    _, tensors = state.bulk()
    for device in {local_of(tensor).device for tensor in tensors} - {CPU, state.device}:
        raise ValueError(f"some state is on {device}, but this rank runs on {state.device}. Use job.device.")
    problem = seat.set_up.reach_loop(state.values_in_reach() if is_first else {})
    if problem:
        seat.notice(f"{problem} The job will not survive the loss of this rank.")
    return problem


def init(
    *,
    tp: int = 1,
    cp: int = 1,
    ep: int = 1,
    pp: int = 1,
    gtp_remat: int = 1,
    replicas: int = 1,
    expt_tp: int | None = None,
    expt_gtp_remat: int = 1,
    only: Iterable[str] | None = None,
    options: Mapping[str, GroupOptions] | None = None,
    device: str | None = None,
    timeout: timedelta = _DEFAULT_TIMEOUT,
    symmetric_memory: bool = False,
) -> Job:
    """Join the job, and initialise torch's default group. A spare waits in here until it gets a seat.

    The sizes are those of the grid's axes, and dp takes what remains. `only` names the groups to make, and
    `options` gives any of them its own. `device` is a type, such as "cpu"; by default it is the host's
    accelerator, if it has one.
    """
    global _current
    if dist.is_initialized():
        raise RuntimeError(
            "cr.init initialises torch.distributed itself, so call it once, and not init_process_group"
        )
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    device_type = _device_type(device)
    interception.install()
    client = connect()
    seat = None
    if not environment.wants_stock_backend():
        kernels.choose_without_timing(say)
        kernels.hash_closures_by_name()
        seat = None if client is None else wait_for_seat(client, device_type, timeout)
    chosen = seat.device if seat else _own_device(device_type)
    if chosen.type != "cpu":
        torch.accelerator.set_device_index(chosen.index)
    _init_default_group(seat, chosen, timeout, BackendOptions(symmetric_memory=symmetric_memory))
    if isinstance(seat, Seat):
        experts = (tp if expt_tp is None else expt_tp, ep, expt_gtp_remat)
        resize.agree_on_grid(seat, replicas, (tp, gtp_remat, cp, pp), (*experts, pp))
    groups = job_groups(
        tp=tp,
        cp=cp,
        ep=ep,
        pp=pp,
        gtp_remat=gtp_remat,
        replicas=replicas,
        expt_tp=expt_tp,
        expt_gtp_remat=expt_gtp_remat,
        only=only,
        options=options,
        timeout=timeout,
        device_type=chosen.type,
    )
    set_current_groups(groups)
    accelerate.point_at(chosen, groups.world.size(), is_second_run=_current is not None)
    if _current is None:
        after_import(
            "accelerate.accelerator", partial(accelerate.let_saves_repeat, has_gone_back=_has_gone_back)
        )
    lightning.tell_rank(groups.world.rank())
    _current = Job(groups, chosen, seat)
    return _current


def _has_gone_back() -> bool:
    """Whether the files may hold what the script has yet to do."""
    if (job := _current) is None:
        return False
    has_recovered = job._seat is not None and job._seat.registry.term > 0
    return job.is_replacement or has_recovered or job._sequence.has_resumed


def _device_type(asked: str | None) -> str:
    available = accelerator_type()
    if asked is None or str(asked) in ("cpu", available):
        return str(asked or available or "cpu")
    raise ValueError(f"device={asked!r}: this host has {'cpu and ' + available if available else 'only cpu'}")


def _own_device(device_type: str) -> torch.device:
    device = CPU if device_type == "cpu" else default_device()
    if device.type != device_type:
        raise RuntimeError(
            f"this host has fewer {device_type} devices than ranks; or call cr.init(device='cpu')"
        )
    return device


def _init_default_group(
    seat: Seat | Rehearsal | None, device: torch.device, timeout: timedelta, options: BackendOptions
) -> None:
    registration.register()
    backend = registration.NAME
    place: dict[str, Any] = {}
    if seat is not None:
        seat.registry.default_options = options
        # A prefix for each term, so that a newcomer's set-up finds nothing of the first run's in the store.
        store: dist.Store = dist.PrefixStore(f"script/{seat.first_term}", seat.store())
        place = {"store": store, "rank": seat.rank, "world_size": seat.world_size}
    elif environment.wants_stock_backend():
        backend = "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{library_of(device)}"
    else:
        prepare_environment(recoverable=False)
        install(GroupRegistry(device, Recorder())).default_options = options
    if "WORLD_SIZE" not in os.environ:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        place = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(backend, timeout=timeout, **place)
    adoption.adopt_new_groups()
