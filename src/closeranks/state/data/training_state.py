"""What the data's own code can read of models, optimizers and trainers.

A collate function may look at the learning rate, and a data set may label with a teacher. Workers see those
as they were when the pass began. Entries restore them, and not the search for state, so they are noted here.
"""

from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn, strided
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from closeranks.state.data.attributes import Attributes
from closeranks.state.data.batches import SCALARS
from closeranks.state.data.position import Values
from closeranks.state.data.reach import Slot, fields_of, referent_of
from closeranks.state.data.small_values import ABSENT, MOST_ITEMS, encoded, is_small
from closeranks.state.discovery.part import is_trained
from closeranks.state.discovery.scope import Reach, Scope, is_transient
from closeranks.tensors.layouts import is_dense

_MOST_OBJECTS = 100_000
_NOT_WALKED = (DataLoader, Dataset, Sampler, Iterator, Tensor, FunctionType, MethodType, ModuleType, type)
_SCOPE = Scope()
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


def _is_walked(value: Any) -> bool:
    """Not a logger or a tracker, in which threads are at work."""
    if isinstance(value, _NOT_WALKED) or is_transient(value):
        return False
    return _SCOPE.of_module(type(value).__module__) is not Reach.SERVICE or is_trained(value)


def _slots_of(path: str, value: Any) -> Iterator[Slot]:
    yield from fields_of(path, value)
    if isinstance(value, dict) and len(value) <= MOST_ITEMS:
        yield from (Slot(f"{path}[{key!r}]", value, key) for key in list(value) if type(key) in SCALARS)
    if isinstance(value, Optimizer):
        weights = (weight for group in value.param_groups for weight in group["params"])
        for number, weight in enumerate(weights):
            yield Slot(f"{path}.state[{number}]['step']", value.state.get(weight, {}), "step")
    if type(attributes := getattr(value, "__dict__", None)) is dict:
        names = attributes.keys() - (_OF_EVERY_MODULE if isinstance(value, nn.Module) else ())
        yield from (Slot(f"{path}.{name}", attributes, name) for name in sorted(names, key=str))


class TrainingState:
    """What is in reach when this is made."""

    def __init__(self, attributes: Attributes) -> None:
        self.slots: dict[str, Slot] = {}
        """Of small plain values."""
        self.tensors: dict[str, Tensor] = {}
        """The weights and buffers on the CPU, of what the code names. A worker can read no others."""
        self._seen: dict[int, Any] = {}
        others = deque(attributes.owners.items())
        queue = deque(attributes.named.items())
        for path, value in self._walk(queue):
            if isinstance(value, nn.Module):
                self._add_tensors(path, value)
            # A library's trainer leads to all the job's models, such as a large average on the CPU.
            is_trainer = is_trained(value) and not isinstance(value, nn.Module)
            (others if is_trainer else queue).extend(self._visit(path, value))
        for path, value in self._walk(others):
            others += self._visit(path, value)

    def _walk(self, queue: deque[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        while queue and len(self._seen) < _MOST_OBJECTS:
            path, held = queue.popleft()
            value = referent_of(held)
            if id(value) not in self._seen and _is_walked(value):
                self._seen[id(value)] = value
                yield path, value

    def _add_tensors(self, path: str, module: nn.Module) -> None:
        for name, each in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            is_plain = (
                type(each) in (Tensor, nn.Parameter) and each.layout is strided and not each.is_quantized
            )
            if is_plain and each.is_cpu and is_dense(each):
                self.tensors[f"{path}.{name}"] = each.detach()

    def _visit(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, nn.Module):
            yield from ((f"{path}.{name}", child) for name, child in value.named_children())
        elif isinstance(value, list | tuple) and len(value) <= MOST_ITEMS:
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
        for slot in _slots_of(path, value):
            if is_small(item := slot.holder.get(slot.key)):
                self.slots[slot.path] = slot
            else:
                yield slot.path, item

    def values(self) -> Values:
        pairs = ((path, encoded(slot.holder.get(slot.key, ABSENT))) for path, slot in self.slots.items())
        return {path: data for path, data in pairs if data is not None}
