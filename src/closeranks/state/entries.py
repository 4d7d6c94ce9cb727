"""The objects that are saved through their state dicts: those in `state=`, and found models and optimizers.

A state dict is *bulk*, which is handed on as live tensors, or *small*, which is copied at once. A module's is
bulk. So is an optimizer's, whose settings are also small. Any other's is small unless it is over 1 MB.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from closeranks._compat import accelerate, internals
from closeranks._compat.ddp import reduced_parameters
from closeranks._compat.dtensors import is_dtensor, local_of
from closeranks._compat.optimizers import holder_of_state, load_exactly, note_stepped
from closeranks.state import codec
from closeranks.state.data.feed import Feed
from closeranks.state.discovery.baseline import Baseline
from closeranks.state.marks import Replicated, Sharded
from closeranks.tensors.layouts import dense

SMALL_BYTES = 1 << 20
_UNLISTED = "~"
"""In a checkpoint of format 1, it begins the name of a buffer that the state dict leaves out."""


class Entry:
    """Anything with `state_dict` and `load_state_dict`. `ProtectedState` makes them, and calls them."""

    def __init__(self, value: Any, declared: bool | None) -> None:
        self.value = value
        self.declared = declared
        """True for `cr.Replicated`, and False for `cr.Sharded`."""
        self.is_found = False
        """Whether `state=` left it out. It is then named after its variable."""
        self.has_bulk = False
        self.has_small = True
        self.shares_small = bool(declared)
        """Whether its small part is the same on every rank."""

    @property
    def parameters(self) -> Sequence[Tensor]:
        return ()

    @property
    def runs_users_code(self) -> bool:
        """Whether anything but torch's own code runs in its `state_dict`."""
        return not internals.is_torchs(self.value.state_dict)

    def measure(self, name: str) -> None:
        _, tensors = codec.flatten({name: self.value.state_dict()})
        self.has_bulk = self.declared is False or sum(tensor.nbytes for tensor in tensors) > SMALL_BYTES
        self.has_small = not self.has_bulk

    def small(self) -> Any:
        return self.value.state_dict()

    def restore_small(self, small: Any) -> None:
        self.value.load_state_dict(small)

    def bulk(self) -> Any:
        return self.value.state_dict()

    def restore_bulk(self, bulk: Any) -> None:
        self.value.load_state_dict(bulk)


class FedEntry(Entry):
    """The loader or the stream that is `data=`. Its state is saved with the place in the data."""

    runs_users_code = False

    def measure(self, name: str) -> None:
        pass

    def small(self) -> Any:
        return None

    def restore_small(self, small: Any) -> None:
        """`Feed.go_to` does it: a loader may need its pass begun again after that."""


class ModuleEntry(Entry):
    _keeps_vars = False

    @property
    def parameters(self) -> Sequence[Tensor]:
        return list(self.value.parameters())

    @property
    def runs_users_code(self) -> bool:
        return internals.has_state_dict_hooks(self.value)

    def measure(self, name: str) -> None:
        self.has_bulk = True
        self.has_small = False
        self._keeps_vars = any(map(is_dtensor, self.parameters)) and not self.runs_users_code

    def bulk(self) -> Any:
        # To detach a DTensor takes longer than all else that a snapshot does with it.
        return self.value.state_dict(keep_vars=True) if self._keeps_vars else self.value.state_dict()

    def restore_small(self, small: Any) -> None:
        """Only a checkpoint of format 1 has any: the rank's own buffers."""
        for key, saved in small.items():
            if key.startswith(_UNLISTED):
                buffer = self.value.get_buffer(key.removeprefix(_UNLISTED).lstrip("."))
                if buffer.shape == saved.shape:
                    buffer.detach().copy_(saved)
        if listed := {key: saved for key, saved in small.items() if not key.startswith(_UNLISTED)}:
            contents = self.value.state_dict()
            contents.update(listed)
            self.restore_bulk(contents)

    def restore_bulk(self, bulk: Any) -> None:
        self._make_room(bulk)
        is_sharded = any(is_dtensor(value) for value in bulk.values())
        with _AlreadyInPlace() if is_sharded else nullcontext():
            self.value.load_state_dict(bulk)

    def _make_room(self, contents: Any) -> None:
        """A buffer that the module makes or resizes as it runs cannot be loaded into a fresh one."""
        for prefix, owner in self.value.named_modules(remove_duplicate=False):
            for name, buffer in internals.buffers_of(owner).items():
                saved = contents.get(f"{prefix}.{name}" if prefix else name)
                if saved is not None and (buffer is None or buffer.shape != saved.shape):
                    setattr(owner, name, dense(saved).clone())


class OptimizerEntry(Entry):
    def __init__(
        self, optimizer: Optimizer, declared: bool | None, covered: Callable[[], Container[int]]
    ) -> None:
        """It also protects its parameters that no module of the state holds: those not in `covered()`."""
        super().__init__(optimizer, declared)
        self._holder = holder_of_state(optimizer)
        self._covered = covered

    @property
    def parameters(self) -> Sequence[Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    @property
    def runs_users_code(self) -> bool:
        return internals.has_state_dict_hooks(self._holder)

    def is_same_on(self, replicas: Container[int]) -> bool:
        """Given the ids of the parameters that are the same on every rank."""
        is_split = self._holder is not self.value or getattr(self.value, "state_is_sharded", False)
        return not is_split and all(id(parameter) in replicas for parameter in self.parameters)

    def measure(self, name: str) -> None:
        self.has_bulk = True

    def small(self) -> Any:
        return [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in self.value.param_groups
        ]

    def restore_small(self, small: Any) -> None:
        for group, saved in zip(self.value.param_groups, small, strict=True):
            for key, value in saved.items():
                if isinstance(group.get(key), Tensor) and isinstance(value, Tensor):
                    group[key].copy_(value)  # A compiled or captured step holds on to this tensor.
                else:
                    group[key] = value

    def loose(self) -> list[Tensor]:
        covered = self._covered()
        return [parameter for parameter in self.parameters if id(parameter) not in covered]

    def bulk(self) -> Any:
        return {"optimizer": self._holder.state_dict(), "parameters": self.loose()}

    def restore_bulk(self, bulk: Any) -> None:
        with torch.no_grad():
            for parameter, saved in zip(self.loose(), bulk["parameters"], strict=True):
                parameter.copy_(saved)
        load_exactly(self._holder, bulk["optimizer"])
        note_stepped(self.value)


class _AlreadyInPlace(TorchFunctionMode):
    """Skips the copy of a DTensor onto itself, which is what `load_state_dict` does after a restore.

    A newcomer would spend ten milliseconds on each shape, to work out how that copy is sharded.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) == 2 and all(map(is_dtensor, args)) and _are_one(*args):
            torch.autograd.graph.increment_version(args[0])
            return args[0]
        return func(*args, **(kwargs or {}))


def _are_one(*pair: Any) -> bool:
    first, second = (
        (t.device_mesh, t.placements, t.shape, t.dtype, local_of(t).data_ptr(), local_of(t).stride())
        for t in pair
    )
    return first == second


def unwrapped(state: Mapping[str, Any]) -> dict[str, tuple[Any, bool | None]]:
    """Each object of `state=`, and whether the user declared it replicated."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state= must be a dict, such as {{'model': model}}, not a {type(state).__name__}")
    given = {}
    for name, value in state.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in state= must be strings, and {name!r} is not")
        declared = isinstance(value, Replicated) if isinstance(value, Replicated | Sharded) else None
        inner = accelerate.unwrapped(value if declared is None else value.value)
        if not all(callable(getattr(inner, method, None)) for method in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"state[{name!r}] is of type {type(inner).__name__}, which has no state_dict and "
                "load_state_dict. Leave it out: what the loop changes is found without being named."
            )
        given[name] = inner, declared
    return given


def make_entries(
    given: Mapping[str, tuple[Any, bool | None]],
    feed: Feed | None,
    wrappers: Sequence[DistributedDataParallel],
    reached: Baseline | None,
    world_size: int,
) -> dict[str, Entry]:
    """No state dict is read yet. Modules come before optimizers, which is the order of loading."""
    entries: dict[str, Entry] = {}

    def covered() -> set[int]:
        modules = [
            entry for entry in entries.values() if isinstance(entry, ModuleEntry) and not entry.is_found
        ]
        return {id(parameter) for entry in modules for parameter in entry.parameters}

    for name, (value, declared) in given.items():
        if isinstance(value, nn.Module):
            entries[name] = ModuleEntry(value, declared)
    for name, (value, declared) in given.items():
        if isinstance(value, Optimizer):
            entries[name] = OptimizerEntry(value, declared, covered)
    for name, (value, declared) in given.items():
        if feed is not None and feed.takes_over(value):
            entries[name] = FedEntry(value, None)
        elif name not in entries:
            entries[name] = Entry(value, declared)
    _note_shared(list(entries.values()), wrappers, world_size)
    if reached is not None:
        _add_found(entries, wrappers, reached)
    return entries


def _note_shared(entries: list[Entry], wrappers: Sequence[DistributedDataParallel], world_size: int) -> None:
    """Only what every rank holds counts: a smaller group can be lost whole, with one host."""
    over_all = [ddp for ddp in wrappers if ddp.process_group.size() == world_size]
    replicas = {id(p) for ddp in over_all for p in reduced_parameters(ddp) if not is_dtensor(p)}
    optimizers = [entry for entry in entries if isinstance(entry, OptimizerEntry)]
    for entry in optimizers:
        if entry.declared is None:
            entry.shares_small = entry.is_same_on(replicas)
    for follower in entries:
        if follower.declared is None and isinstance(follower.value, LRScheduler | torch.amp.GradScaler):
            follower.shares_small = all(entry.shares_small for entry in optimizers)


def _add_found(
    entries: dict[str, Entry], wrappers: Sequence[DistributedDataParallel], reached: Baseline
) -> None:
    """Optimizers and the models that they train get names in a checkpoint, and can be loaded resharded."""

    def add(entry: Entry) -> None:
        name = reached.name_of(entry.value).removeprefix("self.") if entry.value in reached else "ddp"
        while name in entries:
            name += "_"
        entry.is_found = True
        entries[name] = entry

    def covered() -> set[int]:
        modules = [entry for entry in entries.values() if isinstance(entry, ModuleEntry)]
        return {id(parameter) for entry in modules for parameter in entry.parameters}

    named = {id(entry.value) for entry in entries.values()}
    optimizers = [
        optimizer
        for optimizer in reached.instances(Optimizer)
        if id(optimizer) not in named
        and internals.takes_step_hooks(optimizer)
        and not _holds_any(optimizer, named)
        and not any(_saves_its_optimizers(route.holder, named) for route in reached.path_to(optimizer))
    ]
    groups = [group for each in optimizers for group in each.param_groups]
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    trained |= {
        id(p) for entry in entries.values() if isinstance(entry, OptimizerEntry) for p in entry.parameters
    }
    trained |= {id(parameter) for ddp in wrappers for parameter in reduced_parameters(ddp)}
    trained -= covered()
    if trained:
        modules = [*reached.instances(nn.Module), *wrappers]
        inner = {id(child) for module in modules for child in module.children()}
        outermost = [module for module in modules if id(module) not in inner]
        for module in sorted(outermost, key=lambda module: -len(list(module.modules()))):
            own = set(map(id, module.parameters()))
            if own & trained:
                add(ModuleEntry(module, None))
                trained -= own
    for optimizer in optimizers:
        add(OptimizerEntry(optimizer, None, covered))


def found_schedulers(entries: Mapping[str, Entry], reached: Baseline) -> dict[str, Entry]:
    """The outermost of those that `state=` leaves out, if their state dicts are torch's and can be stored."""
    schedulers = reached.instances(LRScheduler)
    taken = {id(entry.value) for entry in entries.values()}
    for value in (value for scheduler in schedulers for value in vars(scheduler).values()):
        taken.update(map(id, value if isinstance(value, list | tuple) else [value]))
    owners = {id(entry.value): name for name, entry in entries.items() if isinstance(entry, OptimizerEntry)}
    found: dict[str, Entry] = {}
    for scheduler in schedulers:
        entry = Entry(scheduler, None)
        owner = owners.get(id(getattr(scheduler, "optimizer", None)))
        if owner is not None and id(scheduler) not in taken and not entry.runs_users_code:
            name = f"{owner}'s scheduler"
            with suppress(codec.UnsavableError):
                codec.to_bytes(entry.small())
                found[f"{name} {len(found) + 1}" if name in found else name] = entry
    return found


def _holds_any(optimizer: Optimizer, named: set[int]) -> bool:
    """Whether it is a container of optimizers that `state=` names. Its own attributes are found as usual."""
    lists = [value for value in vars(optimizer).values() if isinstance(value, list | tuple)]
    return any(isinstance(item, Optimizer) and id(item) in named for items in lists for item in items)


def _saves_its_optimizers(holder: Any, named: set[int]) -> bool:
    is_container = id(holder) in named and not isinstance(holder, LRScheduler | nn.Module)
    return is_container or isinstance(holder, Optimizer)
