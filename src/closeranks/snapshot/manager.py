"""One rank's snapshots, from the boundary at which each is taken until every rank knows it to be good.

    taken        each tensor is checksummed, trained ones are scanned, and this rank begins its copy
    whole        the copy is over, proved and finite; the seat's table lists it, and a recovery may use it
    compared     the replicas' checksums agree, so the parts that they hold fit together
    confirmed    a vote has shown it to be whole and compared everywhere; only now may the next be taken

On the CPU all that happens at the boundary. A GPU's checksums are compared at the next one, and its copy may
take several steps. Under `snapshot_every=0` a generation is taken on every step, and leaves out the
replicated tensors: its checksums are the proof that a survivor's live ones can stand in.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

import msgspec
from torch import Tensor

from closeranks import checkpoint
from closeranks._compat.dtensors import local_of
from closeranks._util.collector import paused_collector
from closeranks.backend.peer_sockets import PeerSockets
from closeranks.snapshot import sharing
from closeranks.snapshot.capacity import check_room
from closeranks.snapshot.capture import Capture, arrange
from closeranks.snapshot.cuda import DeviceCopier
from closeranks.snapshot.mirror import Mirror
from closeranks.snapshot.policy import COMPARE_EVERY, SnapshotFlags, SnapshotPolicy
from closeranks.snapshot.restore import restore
from closeranks.snapshot.schema import ELSEWHERE, Index, read_index, write_index
from closeranks.snapshot.store import GENERATIONS, Generation, SnapshotStore
from closeranks.snapshot.surroundings import Surroundings
from closeranks.state.discovery.background import background
from closeranks.state.protected import ProtectedState, SmallState
from closeranks.state.replicas import GRADIENTS, Ranks, Replica, Replicas
from closeranks.state.trained import Scan, TrainedState
from closeranks.tensors.layouts import Layout

_FLAG_BITS = 16
"""A vote's bits above these say which replicas differ."""
_OURS = sum(SnapshotFlags)
_OWN_BYTES = 16 << 20
"""Under `snapshot_every=0` a rank copies no more than this on a step."""


class Comparison(NamedTuple):
    step: int
    differing: int
    """The `sharing.bit_of` each thing whose replicas differ somewhere in the job."""
    names: list[str]
    """Those of them that this rank holds."""
    digests: sharing.Digests
    """Of this rank's replicas."""
    is_poisoned: bool
    """Whether a trained tensor is not finite, on any rank."""
    nonfinite: str
    """Which is not on this one, if any."""
    clean_at: int
    """The last boundary before at which all were known to be."""


class Peers(Protocol):
    """What snapshots need of the loop."""

    rank: int
    world_size: int

    @property
    def sockets(self) -> PeerSockets: ...
    def poll(self, bits: int) -> int:
        """A vote at this boundary. Returns the bitwise or of every rank's `bits`."""

    def judge(self, comparison: Comparison) -> None:
        """Called on every rank after each comparison. Unless it raises, all is finite and as it is meant."""

    def confirmed(self, step: int, device_seconds: float) -> None: ...


class _Progress(Enum):
    COPYING = auto()
    WHOLE = auto()
    FAILED = auto()


@dataclass
class _Checksums:
    """Those of one boundary, until they have been compared."""

    step: int
    capture: Capture
    replicas: list[tuple[Ranks, str, int]]
    """With the index of each in the capture."""
    scan: Scan | None
    """It was queued before the capture, so whoever has waited for the checksums need not wait for this."""

    def nonfinite(self) -> str:
        return "" if self.scan is None else self.scan.problem()

    def digests(self) -> sharing.Digests:
        sums = self.capture.checksums()
        return sharing.digests([(ranks, name, sums[index]) for ranks, name, index in self.replicas])


@dataclass
class _Pending:
    checksums: _Checksums
    progress: _Progress
    layouts: list[Layout]
    began: float
    left_at: float = 0.0
    """When the host went on."""
    seconds: float = 0.0
    device_seconds: float = 0.0
    slot: int = 0
    end: int = 0
    index: bytes = b""


class _Stillness:
    """Which tensors have never changed from one snapshot to the next, such as frozen weights."""

    def __init__(self) -> None:
        self._layouts: list[Layout] | None = None
        self._unmoved: dict[int, int] = {}
        self._is_known = False

    def note(self, layouts: list[Layout], checksums: Sequence[int]) -> None:
        self._is_known = layouts == self._layouts
        now = dict(enumerate(checksums[: len(layouts)]))
        self._unmoved = dict(self._unmoved.items() & now.items()) if self._is_known else now
        self._layouts = layouts

    def of(self, layouts: list[Layout]) -> dict[int, int]:
        return self._unmoved if self._is_known and layouts == self._layouts else {}


class Snapshots:
    """The recoverable loop calls `at_boundary` between steps, and casts each commit through `vote`.

    Every rank must make the same calls. Any that communicates raises `FaultError` if the term ends.
    """

    def __init__(
        self,
        state: ProtectedState,
        replicas: Replicas,
        trained: TrainedState | None,
        store: SnapshotStore,
        mirror: Mirror | None,
        peers: Peers,
        every: int | None,
    ) -> None:
        self.confirmed: int | None = None
        """The newest that is. It is the same on every rank."""
        self._state = state
        self._replicas = replicas
        self._trained = trained
        self._store = store
        self._mirror = mirror
        self._peers = peers
        self._policy = SnapshotPolicy(every)
        self._copier = DeviceCopier.of(state.device)
        self._stillness = _Stillness()
        self._agreed = SnapshotFlags.NONE
        self._pending: _Pending | None = None
        self._uncompared: _Checksums | None = None
        self._compared_at = -COMPARE_EVERY
        self._scanned_at = -COMPARE_EVERY
        self._clean_at: int | None = None
        self._parted = 0
        self._is_replicated = True
        self._needs_room = False
        self._keeps_gradients = True

    def follow(self, earlier: "Snapshots") -> None:
        """This is a later loop's. Until it has one of its own, a fault goes back to the earlier loop's."""
        earlier.abandon()
        self.confirmed = earlier.confirmed
        self._parted = earlier._parted
        self._copier = earlier._copier
        if self.confirmed is not None:
            self._store.discard_after(self.confirmed)

    @property
    def is_live(self) -> bool:
        """Whether the job relies on its ranks' live state, and so cannot go back."""
        return self._policy.every == 0

    def check_room(self) -> None:
        """Raises `MemoryError`."""
        if not self.is_live:
            copies = self._mirror.copies(is_replicated=self._are_weights_replicated()) if self._mirror else 0
            check_room(self._state, self._replicas, GENERATIONS * (2 + copies) if copies else GENERATIONS)

    def at_boundary(self, step: int, *, is_needed: bool) -> None:
        """Take a snapshot if one is due. One that `is_needed` is confirmed when this returns."""
        if self._uncompared is not None:
            self._compare()
        every = self._policy.every
        is_needed = (is_needed or self.confirmed is None) and not self.is_live
        if not is_needed and not self._policy.is_due(step, self._agreed):
            if step - min(self._compared_at, self._scanned_at) >= COMPARE_EVERY:
                self._uncompared = self._checksum_replicas(step, self._scan(step))
            return
        is_at_once = is_needed or self.is_live or self._state.device.type == "cpu"
        while self.confirmed != step:
            self._settle()
            self._take(step, wait=is_needed or every is not None)
            if not is_at_once:
                return
            self._compare()
            self._settle()
            if self._agreed & SnapshotFlags.UNREPLICATED or (every is None and not is_needed):
                return
        if self.is_live:  # A host can be lost only in the step that its mirror has.
            self.mirror_now()

    def compare_now(self, step: int) -> None:
        """The state is about to become a checkpoint, or the job's result."""
        if self._uncompared is not None:
            self._compare()
        if self._compared_at != step or self._scanned_at != step:
            self._uncompared = self._checksum_replicas(step, self._scan(step))
            self._compare()

    def mirror_now(self) -> None:
        """Returns when the confirmed snapshot is on the next hosts too."""
        while self._mirror is not None and self.confirmed not in (None, self._mirror.safe):
            self._mirror.wait()
            self.vote(self._peers.poll)

    def before_update(self) -> None:
        if self._copier is not None:
            self._copier.may_stage = True
        if self._pending is not None and (device := self._pending.checksums.capture.device) is not None:
            device.before_update()

    def vote(self, cast: Callable[[int], int]) -> int:
        """`cast` is a vote of all ranks, which carries this object's flags too."""
        agreed = cast(self._flags())
        if not agreed >> _FLAG_BITS:
            self._hear(SnapshotFlags(agreed & _OURS))
        return agreed

    def _flags(self) -> SnapshotFlags:
        flags = SnapshotFlags.NONE if self._mirror is None else self._mirror.flags()
        self._finish(wait=False)
        self._needs_room = self._needs_room and self._store.buffer(self._store.next_slot()).is_growing
        if background.puts_off_snapshot() or self._needs_room or self._policy.is_too_soon(time.monotonic()):
            flags |= SnapshotFlags.TOO_SOON
        if self.is_live and not self._is_replicated:
            flags |= SnapshotFlags.UNREPLICATED
        if (pending := self._pending) is not None:
            if pending.progress is _Progress.COPYING or self._uncompared is pending.checksums:
                flags |= SnapshotFlags.COPYING
            elif pending.progress is _Progress.FAILED:
                flags |= SnapshotFlags.FAILED
        return flags

    def _hear(self, agreed: SnapshotFlags) -> None:
        self._agreed = agreed
        if (pending := self._pending) is not None and not agreed & SnapshotFlags.COPYING:
            self._pending = None
            if agreed & SnapshotFlags.FAILED:
                self._store.discard(pending.checksums.step)
            else:
                self.confirmed = pending.checksums.step
                self._peers.confirmed(self.confirmed, pending.device_seconds)
        if self._mirror is not None:
            self._mirror.hear(agreed, self.confirmed, self._mirror.copies(is_replicated=self._is_replicated))

    def _settle(self) -> None:
        while self._pending is not None:
            self._finish(wait=True)
            self.vote(self._peers.poll)

    def _find_replicas(self, *, with_gradients: bool = False) -> list[Replica]:
        found = self._replicas.find(with_gradients=with_gradients)
        return [each for each in found if not self._parted & sharing.bit_of(each.name)]

    def _are_weights_replicated(self, replicas: Sequence[Replica] | None = None) -> bool:
        everywhere = {
            replica.tensor.data_ptr()
            for replica in (self._find_replicas() if replicas is None else replicas)
            if len(replica.ranks) == self._peers.world_size
        }
        trained = (local_of(parameter) for entry in self._state.optimizers for parameter in entry.parameters)
        return bool(everywhere) and all(
            weight.data_ptr() in everywhere for weight in trained if weight.numel()
        )

    def _scan(self, step: int) -> Scan | None:
        self._scanned_at = step
        return None if self._trained is None else self._trained.scan()

    def _checksum_replicas(self, step: int, scan: Scan | None = None) -> _Checksums:
        replicas = self._find_replicas()
        capture = Capture([replica.tensor for replica in replicas], self._copier)
        return _Checksums(step, capture, [(r.ranks, r.name, n) for n, r in enumerate(replicas)], scan)

    def _list(self, tensors: list[Tensor], replicas: Sequence[Replica]) -> list[int]:
        """The index of each replica in `tensors`. Any that is not there is added, to be compared only."""
        known = {(t.data_ptr(), t.nbytes): index for index, t in enumerate(tensors if replicas else ())}
        indices = []
        for replica in replicas:
            indices.append(known.get((replica.tensor.data_ptr(), replica.tensor.nbytes), len(tensors)))
            if indices[-1] == len(tensors):
                tensors.append(replica.tensor)
        return indices

    def _take(self, step: int, *, wait: bool) -> None:
        is_allowed = background.allows_snapshot(self.confirmed, is_needed=wait, is_live=self.is_live)
        began = time.monotonic()
        with paused_collector():
            # First, so that a device scans while the host lists the state.
            scan = self._scan(step) if not self.is_live or step - self._scanned_at >= COMPARE_EVERY else None
            pending = self._capture(step, scan, began, wait=wait, is_allowed=is_allowed)
        self._pending = pending
        self._uncompared = pending.checksums
        self._finish(wait=False)

    def _capture(
        self, step: int, scan: Scan | None, began: float, *, wait: bool, is_allowed: bool
    ) -> _Pending:
        state = self._state
        small, outline, bulk = state.capture(with_gradients=self._keeps_gradients)
        replicas = self._find_replicas(with_gradients=not self.is_live)  # A step overwrites the live ones.
        tensors = list(bulk)
        indices = self._list(tensors, replicas)
        listed = [(r.ranks, r.name, index) for r, index in zip(replicas, indices, strict=True)]
        shared = {index: r for r, index in zip(replicas, indices, strict=True) if index < len(bulk)}
        self._is_replicated = self._are_weights_replicated(replicas)
        if self.is_live:
            world = tuple(range(self._peers.world_size))
            shares = [(world, ELSEWHERE, [index for index, r in shared.items() if r.ranks == world])]
        else:
            shares = sharing.deal(shared)
        elsewhere = {index for _, holder, share in shares if holder != self._peers.rank for index in share}
        still = self._stillness.of(outline.layouts)
        offsets, end = arrange(bulk, [index not in elsewhere for index in range(len(bulk))], still)
        if self.is_live and end > _OWN_BYTES:
            if self._keeps_gradients:
                self._keeps_gradients = False
                return self._capture(step, scan, began, wait=wait, is_allowed=is_allowed)
            self._is_replicated = False

        reserving = time.monotonic()
        buffer = self._store.buffer(self._store.next_slot())
        is_wanted = is_allowed and (self._is_replicated or not self.is_live)
        self._needs_room = is_wanted and not buffer.reserve(end, state.device, wait=wait)
        reserving = time.monotonic() - reserving
        if self._needs_room or not is_wanted:
            checksums = _Checksums(step, Capture(tensors if listed else [], self._copier), listed, scan)
            pending = _Pending(checksums, _Progress.FAILED, outline.layouts, began)
        else:
            slot = self._store.claim()
            capture = Capture(tensors, self._copier, buffer, offsets, still, self._gradients())
            checksums = _Checksums(step, capture, listed, scan)
            index = Index(
                small, outline, offsets, shares, self._parted, checkpoint.describe(state, outline, bulk)
            )
            index.surroundings = Surroundings.capture(self._peers.rank)
            index.fixed = state.fixed()
            pending = _Pending(checksums, _Progress.COPYING, outline.layouts, began, slot=slot, end=end)
            pending.index = msgspec.msgpack.encode(index)
        pending.left_at = time.monotonic()
        pending.seconds = pending.left_at - began - reserving
        return pending

    def _gradients(self) -> set[int]:
        """Their addresses, which only a device's copy needs."""
        optimizers = self._state.optimizers if self._copier is not None else []
        gradients = (parameter.grad for entry in optimizers for parameter in entry.parameters)
        local = (local_of(gradient) for gradient in gradients if gradient is not None)
        return {gradient.data_ptr() for gradient in local if not gradient.is_sparse}

    def _finish(self, *, wait: bool) -> None:
        pending = self._pending
        if pending is None or pending.progress is not _Progress.COPYING:
            return
        capture = pending.checksums.capture
        if not wait and not capture.is_done:
            return
        is_exact = capture.finish()
        began = time.monotonic()
        self._stillness.note(pending.layouts, capture.checksums())
        if not is_exact or pending.checksums.nonfinite():
            pending.progress = _Progress.FAILED
            return
        size = write_index(
            self._store.buffer(pending.slot).descriptor,
            pending.end,
            pending.index,
            capture.checksums()[: len(pending.layouts)],
            sharing.balance(self._peers.rank, pending.checksums.digests()),
        )
        self._store.publish(pending.slot, Generation(pending.checksums.step, size))
        pending.progress = _Progress.WHOLE
        if not self.is_live and self._state.device.type != "cpu":
            following = self._store.buffer(self._store.next_slot())
            self._needs_room = not following.reserve(pending.end, self._state.device, wait=False)
        pending.device_seconds = 0.0 if capture.device is None else capture.device.seconds(pending.left_at)
        if (scan := pending.checksums.scan) is not None:
            pending.device_seconds += max(0.0, scan.magnitudes.device_seconds() - pending.seconds)
        self._policy.paid(pending.seconds + pending.device_seconds + time.monotonic() - began, pending.began)

    def _compare(self) -> None:
        checksums = self._uncompared
        assert checksums is not None
        peers = self._peers
        own = checksums.digests()
        sharing.send_digests(peers.sockets, peers.rank, own)
        # Only a vote shows that the others are here too, and so that their digests will come.
        nonfinite = checksums.nonfinite()
        flags = SnapshotFlags.COMPARING if own else SnapshotFlags.NONE
        heard = peers.poll(flags | SnapshotFlags.POISONED if nonfinite else flags)
        is_poisoned = bool(heard & SnapshotFlags.POISONED)
        self._uncompared = None
        self._compared_at = checksums.step
        differing = 0
        if heard & SnapshotFlags.COMPARING:
            bits = sum({sharing.bit_of(name) for name in sharing.differences(peers.sockets, peers.rank, own)})
            differing = self.vote(lambda flags: peers.poll(flags | bits << _FLAG_BITS)) >> _FLAG_BITS
        if (differing or is_poisoned) and self._pending is not None and self._pending.checksums is checksums:
            self.abandon()
            self._store.discard(checksums.step)
        # Gradients may differ, as under `no_sync`. Each rank then holds its own, and nothing is said.
        own = {
            ranks: {name: named[name] for name in named.keys() - {GRADIENTS}} for ranks, named in own.items()
        }
        names = sorted({name for named in own.values() for name in named if differing & sharing.bit_of(name)})
        clean_at = checksums.step if self._clean_at is None else self._clean_at
        of_state = differing & ~sharing.bit_of(GRADIENTS)
        peers.judge(Comparison(checksums.step, of_state, names, own, is_poisoned, nonfinite, clean_at))
        if checksums.scan is not None:
            self._clean_at = checksums.step
        self._parted |= differing

    def abandon(self) -> None:
        """Drop what is under way. It waits for the device, so no stream may be waiting for a lost rank."""
        self._finish(wait=True)
        self._pending = None
        self._uncompared = None

    def balances(self) -> dict[int, int]:
        """Of the generations that are whole here. Call it after `abandon`."""
        return self._store.balances()

    def live_steps(self) -> tuple[int, ...]:
        """Those at whose start the replicated tensors were, byte for byte, what they are now."""
        now = sharing.balance(self._peers.rank, self._checksum_replicas(-1).digests())
        return tuple(step for step, then in self.balances().items() if then == now)

    def restore(self, step: int, donor: int | None = None, *, is_live: bool = False) -> SmallState:
        """Put the large state of `step` back, and return the small state that goes with it."""
        self.go_on_from(None, step)
        index = restore(self._store, step, self._state, self._peers.rank, donor, is_live=is_live)
        self._parted = index.parted
        index.surroundings.restore(self._peers.rank)
        self.go_on_from(step, step)
        return index.small

    def index_of(self, step: int) -> Index:
        generation, buffer = self._store.find(step)
        return read_index(buffer.descriptor, generation.size)[0]

    def go_on_from(self, confirmed: int | None, step: int) -> None:
        """The job stands at `step`. What is newer is of steps that will run again."""
        self.abandon()
        self._store.discard_after(step)
        self.confirmed = confirmed
        self._agreed = SnapshotFlags.NONE
        self._compared_at = step if confirmed == step else step - COMPARE_EVERY
        self._scanned_at = step - COMPARE_EVERY if self.is_live else self._compared_at
        self._clean_at = confirmed
