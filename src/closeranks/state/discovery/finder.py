"""The one object through which the rest of closeranks finds state."""

import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from heapq import nlargest
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from closeranks._compat import internals
from closeranks._compat.cpython import starts_with
from closeranks.files import interception
from closeranks.state.discovery import facets, maps, prefetchers, queues, roots, schema, stores, threads
from closeranks.state.discovery.baseline import Baseline, Change, extended
from closeranks.state.discovery.capture import Capture, Surroundings, holder_of
from closeranks.state.discovery.edits import of_mapping
from closeranks.state.discovery.loggers import Loggers
from closeranks.state.discovery.memory import Extent, Memory, Watched, spare_host_memory
from closeranks.state.discovery.part import Part, is_trained
from closeranks.state.discovery.patches import Patches
from closeranks.state.discovery.placement import SMALL_BYTES, Bulk, PackedLists, Placement
from closeranks.state.discovery.recipes import LastStep, is_step
from closeranks.state.discovery.restore import Fetch, Restore
from closeranks.state.discovery.roots import Globals, Kept, LateGlobals, Locals, Root, Switches, Wrappers
from closeranks.state.discovery.schema import Changes, UnrestorableError
from closeranks.state.discovery.scope import Reach, Scope
from closeranks.state.discovery.values import lost_worker

_SAMPLED_CONSTANTS = 32
_NAMED_CONSTANTS = 10_000
_UNREDUCED = (
    "FSDP2 holds gradients that it has not reduced, from one step into the next. Accumulate within one step: "
    "pass microbatches= to job.steps, and loop over step.batches."
)


class Found(NamedTuple):
    changes: bytes
    bulk: Bulk
    problems: list[str]
    """Why a fault could not go back to this boundary."""


class Finder:
    """A `Job` holds one for all its loops. `ProtectedState` calls it, below the script's frames.

    `begin` and then `watch` start each loop. The first loop's start is the baseline for all.
    """

    def __init__(self, device: torch.device, *, can_go_back: bool = True, generation: str = "") -> None:
        """Without `can_go_back`, no copy is kept by which a change to a tensor could be undone.

        `generation` tells the code that this process runs from that before or after a reload.
        """
        queues.watch()
        queues.set_up_begins()
        interception.watch_stores()
        stores.set_up_begins()
        threads.watch()
        self.scope = Scope()
        self.extra: dict[str, Any] = {}
        """Roots beside the script's variables, by name."""
        self.passes = Kept("passes", "the start of the pass over data=, number ")
        """See `data.origins`."""
        self._device = device
        self._generation = generation
        self._can_go_back = can_go_back
        self._baseline: Baseline | None = None
        self._later = Baseline(self.scope)
        self._memory: Memory | None = None
        self._files: stores.Files | None = None
        self._given = {name: Root(name, "") for name in ("data", "state", "extra")}
        self._wrappers = Wrappers()
        self._trusted: set[int] = set()
        self._makers: list[dict[str, Any]] = []
        self._names: set[str] = set()
        self._modules: list[str] = []
        self._lists = PackedLists()
        self._outer_for = ""
        self._first_hook_id: int | None = None
        self._prefetchers = prefetchers.Search()
        self._workers: dict[str, Any] = {}
        self._earlier_workers: dict[str, Any] = {}
        self._largest: dict[str, Watched] | None = None

    def close(self) -> None:
        """Let go of the script's objects, so that Python closes a file that the script has left open."""
        for baseline in filter(None, (self._baseline, self._later)):
            vars(baseline).clear()
        vars(self).clear()

    def note_caller(self) -> None:
        """Call this from `job.steps`, whose caller may have returned by the time that the loop begins."""
        frames = [frame for _, frame in roots.users_frames(self.scope)]
        self._makers = [frame.f_globals for frame in frames]
        self._names = {name for frame in frames for name in frame.f_code.co_names}

    def begin(self, state: Mapping[str, Any], data: Any) -> Baseline:
        """Returns all that this loop can reach."""
        internals.reshard_all()
        queues.loop_begins()
        self._prefetchers.loop_begins()
        maps.watch()
        self._files = self._files or stores.Files()
        self._files.loop_begins()
        self._first_hook_id = None
        self._outer_for = roots.outer_for(self.scope)
        self._given["data"].values = {} if data is None else {"data": data}
        self._given["state"].values = state
        self._given["extra"].values = self.extra
        self._trusted = {id(each) for each in (data, *state.values()) if _keeps_its_own_state(each)}
        frames = list(roots.users_frames(self.scope))
        self._wrappers.look(self._names | {name for _, frame in frames for name in frame.f_code.co_names})
        walk = Baseline(self.scope)
        self.passes.values = {}
        for root in (*self._given.values(), self.passes):
            walk.walk([root])
        stack: dict[str, Root] = {}
        for name, frame in reversed(frames):
            root = stack[name] = Globals(frame.f_globals) if name.startswith("module") else Locals(name, "")
            root.frame = frame
        try:
            walk.walk([*stack.values(), self._wrappers, Switches(self._device.type), Loggers(self.scope)])
        finally:
            for root in stack.values():
                root.frame = None
        for variables in (*(frame.f_globals for _, frame in frames), *self._makers):
            walk.add_globals(variables)
        for module in self._own_modules():
            walk.add_globals(vars(module))
        walk.finish()
        codes = [(frame.f_code, frame.f_globals) for _, frame in frames]
        codes += [(each.__code__, each.__globals__) for each in walk.with_facet(facets.CLOSURE)]
        own = [(code, names) for code, names in codes if self.scope.of_globals(names) is Reach.OWN]
        walk.walk([Patches(own, walk.facets.is_users)])
        walk.finish()
        if self._baseline is None:
            self._baseline = walk
        else:
            self._later = walk
        return walk

    def _own_modules(self) -> list[ModuleType]:
        """Those that have been imported since the last call."""
        names = list(sys.modules)
        if len(names) == len(self._modules) and starts_with(names, self._modules):
            return []
        own = self.scope.own_modules(set(names).difference(self._modules))
        self._modules = names
        return sorted(own, key=lambda module: module.__name__)

    def watch(self, covered: Container[Extent], muted: list[Any]) -> None:
        """Entries of `state=` restore the memory that is `covered`, and the objects that are `muted`."""
        assert self._baseline is not None
        self._baseline.muted.update(map(id, muted))
        if self._memory is None:
            owners = [*self._baseline.with_facet(facets.AUTOGRAD), *self._baseline.with_facet(facets.OBJECTS)]
            self._memory = Memory(owners, covered, spare_host_memory() if self._can_go_back else 0)

    def read_values(self) -> None:
        """Call this before the first step, once a newcomer's constants have been made the first run's."""
        assert self._memory is not None
        self._memory.read()

    def _is_trusted(self, value: Any) -> bool:
        assert self._baseline is not None
        if value is self._given["data"]:
            return True
        holders = [route.holder for route in self._baseline.path_to(value)]
        return any(id(each) in self._trusted for each in (*holders[1:], value))

    @contextmanager
    def _surroundings(self, late: list[str]) -> Iterator[Surroundings]:
        """`late` names modules that the loop has imported."""
        baseline = self._baseline
        assert baseline is not None and self._memory is not None
        internals.reshard_all()
        self.read_values()
        if self._first_hook_id is None:
            self._first_hook_id = internals.next_hook_id()
        frames = list(roots.users_frames(self.scope))
        late = [*late, *(module.__name__ for module in self._own_modules())]
        fresh: list[Root] = [LateGlobals(name) for name in late if f"module {name}" not in baseline.roots]
        fresh += [Locals(name, "") for name, _ in frames if not name.startswith("module")]
        baseline.walk(root for root in fresh if root.name not in baseline.roots)
        for root in baseline.roots.values():
            if isinstance(root, LateGlobals):
                root.is_watched = True
        standing = [(baseline.roots[name], frame) for name, frame in frames if name in baseline.roots]
        later = self._later
        around = Surroundings(baseline, self._memory, [frame for _, frame in frames], self._is_trusted, later)
        for change in later.changes(facets.PLACE):
            holders = [change.holder, *(route.holder for route in later.path_to(change.holder))]
            if change.holder not in baseline and self._trusted.isdisjoint(map(id, holders)):
                around.moved_iterators[id(change.holder)] = later.name_of(change.holder)
        for root, frame in standing:
            root.frame = frame
        try:
            yield around
        finally:
            for root, _ in standing:
                root.frame = None

    def capture(
        self, covered: Container[Extent], *, is_last: bool = True, with_gradients: bool = True
    ) -> Found:
        """`is_last` says that the code after the loop may come next."""
        self._lists.next_capture()
        of_files = list(self._files.at_boundary()) if self._files else []
        with self._surroundings([]) as around:
            placement = Placement(around.memory, covered)
            capture = Capture(around, placement, self._lists, with_gradients=with_gradients)
            for change in around.baseline.changes():
                capture.add(change, is_last=is_last)
            for watched in around.memory.changed(covered):
                capture.add_memory(watched)
            changes = capture.finish()
            self._workers = capture.lost_workers
            for chain in self._prefetchers.found(around.frames):
                if name := self._name_unless_trusted(chain, capture):
                    capture.problems.append(f"`{name}` is {queues.ADVICE}")
            changes.generation = self._generation
            changes.frames = [name for name, root in around.baseline.roots.items() if _is_running(root)]
        problems = capture.problems + ([_UNREDUCED] if internals.has_unreduced_gradients() else [])
        problems += [*self._files.problems(), *of_files] if self._files else []
        if self._outer_for:
            problems.append(
                f"the `for` statement around {self._outer_for} takes an item for each step, and its place "
                "cannot "
                "be restored. Write `for step in job.steps(n, data=...)`."
            )
        return Found(msgspec.msgpack.encode(changes), placement.bulk, problems)

    def capture_part(self, part: Part) -> Found:
        """Its problems are left to `capture`."""
        with self._surroundings([]) as around:
            baseline = around.baseline
            placement = Placement(around.memory, ())
            capture = Capture(around, placement, PackedLists(), is_to_compare=True, is_left=is_trained)
            for change in baseline.changes():
                if part.holds(change.holder, baseline):
                    capture.add(part.narrowed(change), is_last=True)
            own = [each for each in around.memory.watched.values() if part.holds(each.owner, baseline)]
            for watched in around.memory.changed((), own):
                capture.add_memory(watched)
            changes = capture.finish()
        changes.next_hook_id = 0
        return Found(msgspec.msgpack.encode(changes), placement.bulk, [])

    def restore_part(self, part: Part, data: bytes, fetch: Fetch) -> None:
        with self._surroundings([]) as around:
            restore = Restore(around, msgspec.msgpack.decode(data, type=Changes), fetch, self._device, part)
            restore.run(lambda holder, _: part.holds(holder, around.baseline))

    def _name_unless_trusted(self, chain: prefetchers.Chain, capture: Capture) -> str:
        """Empty also if the script holds no part of it from step to step."""
        assert self._baseline is not None
        for number, (_, value) in reversed(list(enumerate(chain))):
            where = (value,) if value in self._baseline else capture.has_made(value)
            if where is not None and not self._is_trusted(holder_of(where)):
                return ".".join([capture.name(where), *(name for name, _ in chain[number + 1 :])])
            if where is not None:
                break
        return ""

    def early_problem(self) -> str:
        """Call this after a capture in each of the first steps. Later, only a newcomer's use of it is one."""
        kept = [name for name, each in self._workers.items() if self._earlier_workers.get(name) is each]
        self._earlier_workers = self._workers
        return lost_worker(kept[0]) if kept else ""

    def constants(self) -> dict[str, Any]:
        """The tensors and arrays of the set-up that no entry restores, by name. Of very many, the largest."""
        assert self._baseline is not None and self._memory is not None
        own = sorted(
            (each for each in self._memory.own if each.can_be_set), key=lambda each: -each.owner.nbytes
        )
        return {self._baseline.name_of(each.owner): each.contents for each in own[:_NAMED_CONSTANTS]}

    def fixed(self) -> dict[str, int]:
        """The checksums of the largest constants, and the whole numbers in the running code's variables."""
        assert self._baseline is not None and self._memory is not None
        if self._largest is None:
            own = (each for each in self._memory.own if each.can_be_set)
            largest = nlargest(_SAMPLED_CONSTANTS, own, key=lambda each: each.owner.nbytes)
            self._largest = {self._baseline.name_of(each.owner): each for each in largest}
        found = {
            f"`{name}`": each.checksum
            for name, each in self._largest.items()
            if each.checksum is not None and not each.has_changed and not each.has_moved
        }
        for _, frame in roots.users_frames(self.scope):
            found |= {f"`{name}`": number for name, number in roots.whole_numbers(frame)}
        return found

    def room(self) -> dict[str, Tensor]:
        """The large tensors of the set-up that a restore may fill directly, by their names in the bulk."""
        assert self._baseline is not None and self._memory is not None
        self.read_values()
        room: dict[str, Tensor | None] = {}
        for each in self._memory.watched.values():
            owner = each.owner
            is_large = isinstance(owner, Tensor) and each.can_be_set and owner.nbytes > SMALL_BYTES
            if is_large and each.checksum is not None and not each.has_moved:
                name = self._baseline.name_of(owner)
                room[name] = None if name in room else each.contents
        return {name: tensor for name, tensor in room.items() if tensor is not None}

    def restore(self, data: bytes, fetch: Fetch, *, is_same_rank: bool = True) -> list[str]:
        """Returns the names of what was stored, and has no counterpart here.

        Another rank's generators, gradients and data are of no use, so without `is_same_rank` ours stay.
        """
        changes = msgspec.msgpack.decode(data, type=Changes) if data else Changes()
        if changes.version > schema.VERSION:
            raise UnrestorableError("the saved state is of a later closeranks. Upgrade closeranks.")
        names = [key for node in changes.nodes for parent, _, key in node.routes if parent < 0]
        late = [
            name.removeprefix(LateGlobals.PREFIX) for name in names if name.startswith(LateGlobals.PREFIX)
        ]

        def is_wanted(holder: Any, facet: str) -> bool:
            if isinstance(holder, Locals):
                return holder.name in changes.frames
            is_ranks = facet == "state" and isinstance(holder, facets.GENERATORS)
            return is_same_rank or not (is_ranks or self._is_trusted(holder))

        with self._surroundings(late) as around:
            restore = Restore(around, changes, fetch, self._device)
            restore.run(is_wanted)
        if self._files and (problem := next(self._files.problems(), "")):
            raise UnrestorableError(problem)
        # A hook that is registered later must take the place neither of a restored one nor of the set-up's.
        internals.set_next_hook_id(max(changes.next_hook_id, self._first_hook_id or 0))
        return restore.skipped

    def is_of_this_code(self, data: bytes) -> bool:
        return msgspec.msgpack.decode(data, type=Changes).generation == self._generation

    def each_change(self, covered: Container[Extent]) -> Iterator[tuple[str, Any]]:
        """Each variable or attribute that the loop has changed, with plain data that stands for its value."""
        with self._surroundings([]) as around:
            baseline = around.baseline
            captures: list[tuple[str, Callable[[Capture], None]]] = []
            for change in (each for each in baseline.changes() if each.holder is not self.passes):
                for name, part in _by_key(
                    change, baseline.name_of(change.holder), baseline.facets.is_service
                ):
                    captures.append((name, lambda capture, part=part: capture.add(part, is_last=False)))  # type: ignore[misc]
            for watched in around.memory.changed(covered):
                name = baseline.name_of(watched.owner)
                captures.append((name, lambda capture, watched=watched: capture.add_memory(watched)))  # type: ignore[misc]
            for name, add in captures:
                placement = Placement(around.memory, ())
                capture = Capture(around, placement, PackedLists(), is_to_compare=True)
                add(capture)
                changes = capture.finish()
                if not all(map(_says_nothing, changes.patches)):
                    tensors = [tensor for part in placement.bulk.values() for tensor in part.values()]
                    contents = [[patch.edits for patch in changes.patches], changes.made, changes.small]
                    yield name, (msgspec.msgpack.encode(contents), tensors)


def _is_running(root: Any) -> bool:
    return isinstance(root, Locals) and root.is_present


def _says_nothing(patch: schema.Patch) -> bool:
    """Whether it only leaves one variable as it is."""
    match patch.edits:
        case [[], [], [[_, value]]]:
            return value in (schema.LEFT, schema.SERVICE)
    return False


def _by_key(change: Change, name: str, is_service: Callable[[Any], bool]) -> Iterator[tuple[str, Change]]:
    holder, facet, before, now = change
    if facet.shape is not facets.Shape.NAMES:
        yield name, change
        return
    found = of_mapping(before, now, ordered=False)
    for key in found.removed:
        yield extended(name, facet, key), Change(holder, facet, {key: before[key]}, {})
    for key, value in (*found.replaced, *found.appended):
        if value is None and key not in before:
            continue  # Python 3.12 makes that of a variable that is unbound.
        if not (is_step(value) or type(value) is LastStep or is_service(value)):
            yield extended(name, facet, key), Change(holder, facet, {}, {key: value})


def _keeps_its_own_state(value: Any) -> bool:
    """The state dict of a source of data is taken to hold its place, and a native object's to be whole."""
    kind = type(value)
    is_source = any(hasattr(kind, method) for method in ("__iter__", "__next__", "__getitem__"))
    is_native = value is not None and facets.native_base(kind) not in facets.BASES
    return not isinstance(value, torch.nn.Module | np.ndarray | Tensor) and (is_source or is_native)
