"""All of a rank's state: its entries, what is found, its generators, and its place in the data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from closeranks._compat.dtensors import is_dtensor, local_of
from closeranks._compat.optimizers import forget_scaling, holder_of_state
from closeranks.state import codec, side_effects
from closeranks.state.data.feed import Feed
from closeranks.state.data.origins import Origin
from closeranks.state.data.position import SavedPosition
from closeranks.state.discovery import Finder, LeftOutError, UnrestorableError
from closeranks.state.discovery.memory import Extent, extent_of
from closeranks.state.discovery.placement import CHANGED, Bulk
from closeranks.state.entries import (
    Entry,
    FedEntry,
    ModuleEntry,
    OptimizerEntry,
    found_schedulers,
    make_entries,
    unwrapped,
)
from closeranks.state.rng import RngState
from closeranks.tensors.checksums import checksums

FOUND = "<found>"
"""The key in the bulk, beside the entries' names, of the large tensors that were found."""
_MOVED = "moved"


class LoopEnd(msgspec.Struct, array_like=True, frozen=True):
    """How a loop that is over left the script's variables."""

    steps: int
    generators: RngState
    found: bytes
    reads: bytes = b""
    """What the code from there to the next loop read out of tensors."""


class RankState(msgspec.Struct, array_like=True):
    """The rank's own small state."""

    entries: dict[str, bytes]
    generators: RngState
    position: SavedPosition
    loaders: list[bytes] = []
    """The generators that `data=` was given. The script may draw from them too."""
    found: bytes = b""
    """What the loop has changed: `discovery.schema.Changes`. If it is empty, nothing was looked for."""
    earlier_loops: list[LoopEnd] = []
    steps: int | None = None
    """How many the script asked of this loop. Only snapshots have it, since a resume may ask for more."""


class ReplicatedState(msgspec.Struct, array_like=True):
    """The small state that is the same on every rank."""

    entries: dict[str, bytes]
    modes: bytes
    """Whether each layer is training."""
    gradients: bytes = b""
    """From a checkpoint of format 1: whether each parameter has one."""
    frozen: dict[int, bool] = {}
    """Likewise: whether a parameter is, for those that the loop has frozen or unfrozen."""


class SmallState(msgspec.Struct, array_like=True):
    own: RankState
    shared: ReplicatedState
    unrestorable: str = ""
    """Why a fault cannot go back to this state, if it cannot."""


Chance = tuple[RngState, list[bytes]]


class ProtectedState:
    """`Job` makes one as a loop begins. Snapshots and checkpoints call it at boundaries, on the main thread.

    To capture, call `small` and then `bulk`. To go back, call `forget_gradients` and `room_for`, fill those
    tensors, and call `restore_bulk` and `go_to`. It raises at once if anything in `state` cannot be saved.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        feed: Feed | None,
        wrappers: Sequence[DistributedDataParallel],
        *,
        device: torch.device,
        world_size: int,
        finder: Finder | None = None,
        data: Any = None,
    ) -> None:
        """Without a `finder`, only `state` is protected. `data` is what `feed` draws from."""
        self.feed = feed
        self.device = device
        self.finder = finder
        self.earlier_loops: list[LoopEnd] = []
        self.steps: int | None = None
        given = unwrapped(state)
        values = {name: value for name, (value, _) in given.items()}
        reached = None if finder is None else finder.begin(values, data)
        self.entries = make_entries(given, feed, wrappers, reached, world_size)
        self.found_schedulers = {} if reached is None else found_schedulers(self.entries, reached)
        """The finder restores them. A checkpoint also stores their settings."""
        self.modules = [entry for entry in self.entries.values() if isinstance(entry, ModuleEntry)]
        self.optimizers = [entry for entry in self.entries.values() if isinstance(entry, OptimizerEntry)]
        self.fed = [name for name, entry in self.entries.items() if isinstance(entry, FedEntry)]
        """The names under which `data=` itself is in the state."""
        self._layers = [
            layer for entry in self.modules if not entry.is_found for layer in entry.value.modules()
        ]
        self._scalers = [entry.value for entry in self.entries.values() if _is_scaler(entry.value)]
        self._scalers += reached.instances(torch.amp.GradScaler) if reached else []
        self.not_found: list[str] = []
        """What a restore had no place for, as after a variable was renamed."""
        self._found: Bulk | None = None
        self._arriving: dict[str, Any] | None = None
        self._moved_paths: list[str] = []
        suspects = {name: entry for name, entry in self.entries.items() if entry.runs_users_code}
        self._may_draw = bool(suspects)
        with self._keeping_generators():
            for name, entry in self.entries.items():
                if reached and name in suspects:
                    side_effects.check(name, entry, reached)
                entry.measure(name)
        self._small_parts()
        if finder is not None and feed is not None:
            feed.keep_origins(partial(Origin, finder, self._trained_tensors))
        weights = self._weights()
        self._homes = {path: tensor.data_ptr() for path, tensor in weights.items()}
        if finder is not None:
            holders = [holder_of_state(entry.value) for entry in self.optimizers]
            states = [holder.state for holder in holders if "state" in vars(holder)]
            finder.watch(
                self._covered(weights), [*states, *(each for state in states for each in state.values())]
            )

    @contextmanager
    def _keeping_generators(self) -> Iterator[None]:
        """A loader's `state_dict` may begin a pass, which draws a seed."""
        generators = RngState.capture(self.device) if self._may_draw else None
        yield
        if generators is not None:
            generators.restore(self.device)

    def _small_parts(self) -> dict[str, bytes]:
        parts = {}
        with self._keeping_generators():
            for name, entry in self.entries.items():
                try:
                    if entry.has_small:
                        parts[name] = codec.to_bytes(entry.small())
                except codec.UnsavableError as error:
                    error.keys = f"[{name!r}]{error.keys}"
                    raise
        return parts

    def _contents(self, known: Mapping[str, Any] = {}) -> dict[str, Any]:
        entries = {name: entry for name, entry in self.entries.items() if entry.has_bulk}
        with self._keeping_generators():
            return {name: known[name] if name in known else entry.bulk() for name, entry in entries.items()}

    def _trained_contents(self) -> dict[str, Any]:
        """The `bulk` of modules and optimizers."""
        with self._keeping_generators():
            return {
                name: entry.bulk()
                for name, entry in self.entries.items()
                if isinstance(entry, ModuleEntry | OptimizerEntry)
            }

    def _weights(self, known: Mapping[str, Any] = {}) -> dict[str, Tensor]:
        """The live tensors of modules' state dicts, and optimizers' other parameters, by path."""
        values: dict[str, Any] = {}
        with self._keeping_generators():
            for name, entry in self.entries.items():
                if isinstance(entry, ModuleEntry):
                    contents = known[name] if known else entry.bulk()
                    values |= {f"[{name!r}][{key!r}]": value for key, value in contents.items()}
                elif isinstance(entry, OptimizerEntry):
                    loose = known[name]["parameters"] if known else entry.loose()
                    values |= {f"[{name!r}]['parameters'][{n}]": each for n, each in enumerate(loose)}
        tensors = {path: local_of(value) for path, value in values.items() if isinstance(value, Tensor)}
        return {path: tensor for path, tensor in tensors.items() if tensor.layout is torch.strided}

    def _trained_tensors(self) -> dict[str, Tensor]:
        """The very objects that modules and optimizers hold, by a name for messages."""
        members: list[tuple[str, Any]] = []
        for name, entry in self.entries.items():
            if isinstance(entry, ModuleEntry):
                own = (*entry.value.named_parameters(), *entry.value.named_buffers())
                members += [(f"{name}.{path}", each) for path, each in own]
        for name, entry in self.entries.items():
            if isinstance(entry, OptimizerEntry):
                states = vars(holder_of_state(entry.value)).get("state", {})
                for number, weight in enumerate(entry.parameters):
                    members.append((f"{name}.params[{number}]", weight))
                    members.append((f"{name}.params[{number}].grad", weight.grad if weight.is_leaf else None))
                    state = states.get(weight, {})
                    members += [(f"{name}.state[{number}][{key!r}]", each) for key, each in state.items()]
        first_names = {id(each): name for name, each in reversed(members)}
        return {first_names[id(each)]: each for _, each in members if isinstance(each, Tensor)}

    def _covered(self, weights: Mapping[str, Tensor] | None = None) -> set[Extent]:
        """The memory that modules and optimizers restore. It is compared with that of live tensors only."""
        tensors = list((self._weights() if weights is None else weights).values())
        for entry in self.optimizers:
            for state in vars(holder_of_state(entry.value)).get("state", {}).values():
                tensors += [local_of(each) for each in state.values() if isinstance(each, Tensor)]
        return {extent_of(tensor) for tensor in tensors if tensor.layout is torch.strided}

    def _moved(self, weights: Mapping[str, Tensor]) -> list[str]:
        """The paths that lead to other memory than they did at first. FSDP2's shards do not count."""
        moved = [path for path, tensor in weights.items() if self._homes.get(path) != tensor.data_ptr()]
        if moved:
            shards = {
                local_of(p).data_ptr() for entry in self.modules for p in entry.parameters if is_dtensor(p)
            }
            moved = [path for path in moved if weights[path].data_ptr() not in shards]
        return moved

    def chance(self) -> Chance:
        return RngState.capture(self.device), self.feed.generator_states() if self.feed else []

    def restore_chance(self, generators: RngState, loaders: list[bytes]) -> None:
        generators.restore(self.device)
        if self.feed is not None:
            self.feed.restore_generators(loaders)

    def modes(self) -> bytes:
        return bytes([layer.training for layer in self._layers])

    def restore_modes(self, modes: bytes) -> None:
        for layer, training in zip(self._layers, modes, strict=True):
            layer.training = bool(training)

    def small(self, *, is_last: bool = True) -> SmallState:
        """A copy of all but large tensors. Without `is_last`, large leftovers such as logits are left out."""
        return self._small({}, is_last=is_last, with_gradients=True)

    def capture(self, *, with_gradients: bool) -> tuple[SmallState, codec.Outline, list[Tensor]]:
        """`small` and `bulk` for a snapshot. Each state dict is made once, which is much of the cost."""
        known = self._trained_contents()
        return self._small(known, is_last=False, with_gradients=with_gradients), *self.bulk(known)

    def _small(self, known: Mapping[str, Any], *, is_last: bool, with_gradients: bool) -> SmallState:
        generators, loaders = self.chance()
        parts = self._small_parts()
        shared = {name: parts.pop(name) for name in list(parts) if self.entries[name].shares_small}
        own = RankState(parts, generators, self.feed.position if self.feed else None, loaders)
        own.earlier_loops = self.earlier_loops
        own.steps = self.steps
        small = SmallState(own, ReplicatedState(shared, self.modes()))
        if self.finder is not None:
            weights = self._weights(known)
            own.found, self._found, problems = self.finder.capture(
                self._covered(weights), is_last=is_last, with_gradients=with_gradients
            )
            self._moved_paths = self._moved(weights)
            small.unrestorable = " ".join(list(dict.fromkeys(problems))[:3])
        return small

    def loop_end(self, steps: int) -> LoopEnd:
        own = None
        if self.finder is not None:
            self.finder.passes.values = {}
            own = self.small(is_last=False).own
        self._found = None
        return LoopEnd(steps, RngState.capture(self.device), b"" if own is None else own.found)

    def pass_loop(self, end: LoopEnd) -> None:
        """Leave the variables as this loop did when it ran. Large tensors stay as they are."""
        if self.finder is not None and end.found:
            self.finder.restore(end.found, _no_large_tensor)
        end.generators.restore(self.device)

    def problem(self) -> str:
        """What `small` would give as `unrestorable`."""
        text = self.small(is_last=False).unrestorable
        self._found = None
        return text

    def bulk(self, known: Mapping[str, Any] = {}) -> tuple[codec.Outline, list[Tensor]]:
        """The live tensors, not copies. Those that were found are there if `small` was called just before."""
        contents = self._contents(known)
        if self._found is not None:
            contents[FOUND] = {**self._found, _MOVED: self._moved_paths}
        self._found = None  # It would keep this step's gradients alive through the next.
        return codec.flatten(contents)

    def each_change(self) -> Iterator[tuple[str, Any]]:
        """For `closeranks drill`: each thing that was found, by name, with what stands for its value."""
        return iter(()) if self.finder is None else self.finder.each_change(self._covered())

    def values_in_reach(self) -> dict[str, Any]:
        """The live tensors and arrays that the set-up made and no entry holds, by name."""
        return {} if self.finder is None else self.finder.constants()

    def fixed(self) -> dict[str, int]:
        """By name, samples of what no restore would change. They show if two set-ups differ."""
        found = {} if self.finder is None else self.finder.fixed()
        return found if self.steps is None else {"the number of steps": int(self.steps), **found}

    def read_values(self) -> None:
        """Those are final. From here on, a change to one is the loop's."""
        if self.finder is not None:
            self.finder.read_values()

    def room_for(self, outline: codec.Outline) -> list[Tensor]:
        """Tensors to fill and pass to `restore_bulk`. Most are the live ones, so no second copy is made.

        A live one serves only if its path leads to the same tensor now as at the boundary.
        """
        contents = self._contents()
        saved = dict(outline.tree[1]).get(FOUND)
        unfit: set[str] = set()
        if saved is not None and self.finder is not None:
            unfit = {*codec.rebuild(dict(saved[1])[_MOVED], []), *self._moved(self._weights())}
            contents = {
                name: each for name, each in contents.items() if type(self.entries[name]) is not Entry
            }
            contents[FOUND] = {CHANGED: self.finder.room()}
        own_outline, tensors = codec.flatten(contents)
        live = {path: tensors[index] for path, index in codec.paths(own_outline.tree) if path not in unfit}
        return codec.targets(outline, live, self.device)

    def restore_bulk(self, outline: codec.Outline, tensors: Sequence[Tensor]) -> None:
        """If state was found, this waits for `go_to`: a layer that the loop added must be there first."""
        bulk = codec.rebuild(outline.tree, tensors)
        if FOUND in bulk and self.finder is not None:
            self._arriving = bulk
        else:
            self._load(bulk, Entry)

    def _load(self, bulk: Mapping[str, Any], *kinds: type) -> None:
        for kind in kinds:
            for name, entry in self.entries.items():
                if name in bulk and isinstance(entry, kind):
                    entry.restore_bulk(bulk[name])

    def _load_others(self, bulk: Mapping[str, Any], saved: Mapping[str, bytes]) -> None:
        """Load each entry that is neither a module nor an optimizer, unless it is as it should be."""
        current = self._small_parts()
        for name, entry in self.entries.items():
            if type(entry) is not Entry:
                continue
            if name in saved and saved[name] != current.get(name):
                entry.restore_small(codec.from_bytes(saved[name], self.device))
            elif name in bulk and _summary(bulk[name]) != _summary(entry.bulk()):
                entry.restore_bulk(bulk[name])

    def restore_small(self, small: SmallState) -> None:
        """All but the place in the data; see `go_to`."""
        saved = small.own.entries | small.shared.entries
        bulk = self._arriving or {}
        if small.own.found and self.finder is not None:
            found = bulk.get(FOUND) or self._found or {}
            # A state dict may hold what no attribute shows, so it is loaded first. It is also the last word.
            self._load_others(bulk, saved)
            self.not_found += self.finder.restore(small.own.found, lambda part, name, _: found[part][name])
            self._load(bulk, ModuleEntry, OptimizerEntry)
        self._load_others(bulk, saved)
        for name, entry in self.entries.items():
            if name in saved and isinstance(entry, ModuleEntry | OptimizerEntry):
                entry.restore_small(codec.from_bytes(saved[name], self.device))
        self.restore_modes(small.shared.modes)
        self._restore_format_1(small.shared)
        self.restore_chance(small.own.generators, small.own.loaders)

    def _restore_format_1(self, shared: ReplicatedState) -> None:
        if shared.frozen:
            parameters = [parameter for entry in self.modules for parameter in entry.parameters]
            for index, is_frozen in shared.frozen.items():
                parameters[index].requires_grad_(not is_frozen)
        trained = (parameter for entry in self.optimizers for parameter in entry.parameters)
        for has_one, parameter in zip(shared.gradients, trained, strict=False):
            if has_one:
                parameter.grad = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))

    def steering(self, own: RankState) -> bytes | None:
        """The state of `data=` in a checkpoint of format 1, if the script had changed it."""
        saved = (own.entries.get(name) for name in self.fed)
        return next((state for state in saved if state != codec.to_bytes(None)), None)

    def go_to(self, step: int, small: SmallState) -> None:
        """Get ready to run `step`, from the small state of its start. It may raise `UnrestorableError`."""
        self.earlier_loops = small.own.earlier_loops
        try:
            if self.feed is not None:
                restore = partial(self.restore_small, small)
                in_loop = step - sum(end.steps for end in self.earlier_loops)
                self.feed.go_to(in_loop, small.own.position, self.steering(small.own), restore)
            else:
                self.restore_small(small)
        finally:
            self._arriving = None
            self._found = None

    def make_exact(self, small: SmallState) -> None:
        """After a recovery's `go_to`. Only code that was edited since may differ from what was stored."""
        lost = sorted(set(self.not_found))
        self.not_found = []
        steps = self.steps if small.own.steps is None else small.own.steps
        if (not lost and steps == self.steps) or not (
            self.finder and self.finder.is_of_this_code(small.own.found)
        ):
            return
        self.steps = steps  # A newcomer may have worked its own out from weights that were not yet loaded.
        if lost:
            raise UnrestorableError(
                f"the loop has changed {', '.join(f'`{name}`' for name in lost[:8])}, and a replacement's "
                "set-up has not made what that needs. Make it in every run of the set-up. If no result "
                "depends on it, mark it with cr.transient."
            )

    def forget_gradients(self) -> None:
        for entry in (*self.modules, *self.optimizers):
            for parameter in entry.parameters:
                parameter.grad = None
        optimizers = [entry.value for entry in self.optimizers]
        for optimizer in optimizers:
            optimizer.zero_grad()
        forget_scaling(self._scalers, optimizers)


def _no_large_tensor(part: str, name: str, like: Tensor | None) -> Tensor:
    if like is None:
        raise LeftOutError
    return like


def _is_scaler(value: Any) -> bool:
    return isinstance(value, torch.amp.GradScaler)


def _summary(contents: Any) -> Any:
    outline, tensors = codec.flatten(contents)
    return msgspec.msgpack.encode(outline), checksums(tensors).tolist()
