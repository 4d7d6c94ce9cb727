"""Makes the schedules of `torch.distributed.pipelining` shake hands again after a fault.

On its first step a schedule exchanges shapes with its neighbours, and runs each stage once to learn them. A
newcomer's will do so, and so every survivor's must.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_HANDSHAKES = {"PipelineScheduleSingle": "_stage", "PipelineScheduleMulti": "_stages"}
_Guard = Callable[[list[nn.Module]], AbstractContextManager[None]]


class Handshakes:
    """`guard` is given the stages' modules, and must undo what their trial run does."""

    def __init__(self, guard: _Guard) -> None:
        self._guard = guard
        self._untouched: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator[None]:
        schedules = sys.modules.get("torch.distributed.pipelining.schedules")
        kinds = (
            [(getattr(schedules, name), field) for name, field in _HANDSHAKES.items()] if schedules else []
        )
        originals = [(kind, field, getattr(kind, f"_initialize{field}")) for kind, field in kinds]
        for kind, field, original in originals:
            setattr(kind, f"_initialize{field}", self._wrapped(original, field))
        try:
            yield
        finally:
            for kind, field, original in originals:
                setattr(kind, f"_initialize{field}", original)

    def _wrapped(self, original: Callable[..., None], field: str) -> Callable[..., None]:
        def initialize(schedule: Any, *arguments: Any, **options: Any) -> None:
            stages = schedule._stages if field == "_stages" else [schedule._stage]
            for part in (schedule, *stages):
                if part not in self._untouched:
                    self._untouched[part] = _copied(vars(part))
            forward, backward = (
                getattr(schedule, f"{field}_{w}_initialized") for w in ("forward", "backward")
            )
            if forward and backward == schedule._has_backward:
                return original(schedule, *arguments, **options)
            with self._guard([stage.submod for stage in stages]):
                return original(schedule, *arguments, **options)

        return initialize

    def forget(self) -> None:
        """Put each schedule and stage back as the loop first saw it, without a cut step's leftovers."""
        for part, untouched in self._untouched.items():
            # It is off only while `eval` runs, which may be when the schedule was first seen.
            kept = {name: value for name, value in vars(part).items() if name == "_has_backward"}
            vars(part).clear()
            vars(part).update(_copied(untouched) | kept)


def _copied(value: Any) -> Any:
    """Copies containers, and shares the modules, groups and tensors in them."""
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        duplicate.update({key: _copied(item) for key, item in value.items()})
        return duplicate
    if type(value) in (list, set):
        return type(value)(map(_copied, value))
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        record = copy.copy(value)
        vars(record).update(_copied(vars(value)))
        return record
    return value
