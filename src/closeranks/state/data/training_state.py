"""What the data's own code can read of models, optimizers and trainers.

A collate function may look at the learning rate, and a data set may label with a teacher. Workers see those
as they were when the pass began. Entries restore them, and not the search for state, so they are noted here.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn, strided
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from closeranks._compat.optimizers import holder_of_state
from closeranks.state.data.attributes import Attributes
from closeranks.state.data.batches import SCALARS
from closeranks.state.data.position import Values
from closeranks.state.data.reach import Slot, fields_of, gradient_of, referent_of
from closeranks.state.data.small_values import ABSENT, MOST_ITEMS, encoded, holding, is_small, swapped
from closeranks.state.data.tensor_copies import checksums_of, copies_of, too_large
from closeranks.state.discovery.part import is_trained
from closeranks.state.discovery.scope import Reach, Scope, is_transient
from closeranks.tensors.layouts import is_dense

Copies = tuple[dict[str, int], dict[str, Tensor], Values]
"""By path: the checksums of all tensors, copies of those that fit, and the small values."""
_MOST_OBJECTS = 100_000
_SELDOM_READ = 64 << 20
_NOT_WALKED = (DataLoader, Dataset, Sampler, Iterator, Tensor, FunctionType, MethodType, ModuleType, type)
_SCOPE = Scope()
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


def _is_walked(value: Any) -> bool:
    """Not a logger or a tracker, in which threads are at work."""
    if isinstance(value, _NOT_WALKED) or is_transient(value):
        return False
    return _SCOPE.of_module(type(value).__module__) is not Reach.SERVICE or is_trained(value)


def is_readable(value: Any) -> bool:
    """Whether it is a plain tensor on the CPU. A worker can read no others."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not strided or value.is_quantized:
        return False
    return bool(value.is_cpu and not value.is_nested and is_dense(value))


def _slots_of(path: str, value: Any) -> Iterator[Slot]:
    yield from fields_of(path, value)
    if isinstance(value, dict) and len(value) <= MOST_ITEMS:
        yield from (Slot(f"{path}[{key!r}]", value, key) for key in list(value) if type(key) in SCALARS)
    if type(attributes := getattr(value, "__dict__", None)) is dict:
        names = attributes.keys() - (_OF_EVERY_MODULE if isinstance(value, nn.Module) else ())
        names -= {"state"} if isinstance(value, Optimizer) else set()
        yield from (Slot(f"{path}.{name}", attributes, name) for name in sorted(names, key=str))


def _refill(state: dict[Any, Any], items: dict[Any, Any]) -> None:
    state.clear()
    state.update(items)


class TrainingState:
    """What is in reach when this is made.

    The weights and buffers of a model that the data's code names are likely to be read. Other tensors seldom
    are: gradients, moments, and what lies behind a trainer or a library's collator. Those count only if there
    are workers, and have less room.
    """

    def __init__(self, attributes: Attributes) -> None:
        self.slots: dict[str, Slot] = {}
        """Of small plain values."""
        self.objects: dict[str, Tensor] = {}
        """The tensors, as the script holds them."""
        self._has_workers = attributes.has_workers
        self._likely: set[str] = set()
        self._noted: set[int] = set()
        self._places: dict[str, Slot] = {}
        """Of what an update makes or drops, which need not have been there when the pass began."""
        self._states: list[dict[Any, Any]] = []
        self._seen: dict[int, Any] = {}
        others = deque(attributes.owners.items())
        queue = deque(attributes.named.items())
        for path, value in self._walk(queue):
            self._add_tensors(path, value, is_likely=True)
            # A library's trainer leads to all the job's models, such as a large average on the CPU.
            is_trainer = is_trained(value) and not isinstance(value, nn.Module)
            (others if is_trainer else queue).extend(self._visit(path, value))
        for path, value in self._walk(others):
            self._add_tensors(path, value, is_likely=False)
            others += self._visit(path, value)
        self.tensors = {path: tensor.detach() for path, tensor in self.objects.items()}

    def _walk(self, queue: deque[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        while queue and len(self._seen) < _MOST_OBJECTS:
            path, held = queue.popleft()
            value = referent_of(held)
            if id(value) not in self._seen and (_is_walked(value) or type(value) is nn.Parameter):
                self._seen[id(value)] = value
                yield path, value

    def _add_tensors(self, path: str, value: Any, *, is_likely: bool) -> None:
        members: list[tuple[str, Tensor]] = []
        if isinstance(value, nn.Module):
            own = (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
            members = [(f"{path}.{name}", each) for name, each in own]
        elif isinstance(value, Tensor):
            members = [(path, value)]
        elif isinstance(value, Optimizer):
            self._add_state(path, value)
        for name, each in members:
            if not is_readable(each) or not (is_likely or self._has_workers):
                continue
            if not is_likely and id(each) in self._noted:
                continue
            self._noted.add(id(each))
            self.objects[name] = each
            if is_likely:
                self._likely.add(name)
            if each.requires_grad and each.is_leaf and self._has_workers:
                self._add_place(gradient_of(name, each))

    def _add_state(self, path: str, optimizer: Optimizer) -> None:
        states = getattr(holder_of_state(optimizer), "state", {})
        if self._has_workers:
            self._states.append(states)
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        for number, weight in enumerate(weights):
            name = f"{path}.state[{number}]"
            state = states.get(weight, {})
            self.slots[f"{name}['step']"] = Slot(f"{name}['step']", state, "step")
            if self._has_workers:
                self._add_place(Slot(name, states, weight))
                for key in sorted(state.keys() - {"step"}, key=str):
                    self._add_place(Slot(f"{name}[{key!r}]", state, key))

    def _add_place(self, slot: Slot) -> None:
        self._places[slot.path] = slot
        value = slot.holder.get(slot.key)
        if is_readable(value):
            self.objects[slot.path] = value  # type: ignore[assignment]
        elif type(value) in SCALARS or (type(value) is dict and not value):
            self.slots[slot.path] = slot

    def _visit(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, nn.Module):
            yield from ((f"{path}.{name}", child) for name, child in value.named_children())
        elif isinstance(value, list | tuple) and len(value) <= MOST_ITEMS:
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
        for slot in () if isinstance(value, Tensor) else _slots_of(path, value):
            if is_small(item := slot.holder.get(slot.key)):
                self.slots[slot.path] = slot
            else:
                yield slot.path, item

    def values(self) -> Values:
        pairs = ((path, encoded(slot.holder.get(slot.key, ABSENT))) for path, slot in self.slots.items())
        return {path: data for path, data in pairs if data is not None}

    def copy(self) -> Copies:
        likely = {path: tensor for path, tensor in self.tensors.items() if path in self._likely}
        others = {path: tensor for path, tensor in self.tensors.items() if path not in self._likely}
        return checksums_of(self.tensors), copies_of(likely) | copies_of(others, _SELDOM_READ), self.values()

    def rewind(self, noted: Copies, undo: ExitStack) -> dict[str, Tensor]:
        """Go back to a `copy` until `undo` is unwound. Returns the changed tensors that it lacks."""
        sums, copies, values = noted
        for states in self._states:  # Their order is that of the optimizer's state dict.
            undo.callback(_refill, states, dict(states))
        present = self.values()
        for path, slot in (self.slots | self._places).items():
            if path in values and (path in present or path in self._places):
                if values[path] != present.get(path):
                    undo.enter_context(swapped(slot, values[path]))
            elif path in copies and path not in self.tensors:
                undo.enter_context(holding(slot, copies[path].clone()))
        stale = {}
        for path, checksum in checksums_of(self.tensors).items():
            tensor = self.tensors[path]
            if sums.get(path, checksum) == checksum:
                continue
            if path in copies and copies[path].shape == tensor.shape:
                undo.callback(tensor.copy_, tensor.clone())
                tensor.copy_(copies[path])
            elif path not in self._likely:
                stale[path] = self.objects[path]
            elif self._has_workers:  # Without any, the batches are the proof.
                raise too_large(path)
        return stale
