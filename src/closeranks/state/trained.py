"""What an update writes, and whether all of it is finite.

The result is tested, and not the gradients. So an update that a `GradScaler` or the script has skipped is no
fault, and neither is anything in a buffer.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from closeranks._compat.dtensors import local_of
from closeranks._compat.optimizers import holder_of_state
from closeranks.state.protected import ProtectedState
from closeranks.tensors.magnitudes import Magnitudes, are_finite, real_values


class _Key(NamedTuple):
    entry: str
    parameter: int
    moment: str | None
    """Its key in the optimizer's state, or None for the parameter itself."""


def _excusable(first: dict[_Key, float]) -> dict[_Key, float]:
    """Infinities, as in a mask, and NaNs in a weight that was never initialised, as an unused one may be.

    A NaN in every weight, or in an optimizer's state, is from a poisoned checkpoint.
    """
    is_any_sound = any(key.moment is None and not math.isnan(value) for key, value in first.items())
    return {
        key: value
        for key, value in first.items()
        if math.isinf(value) or (math.isnan(value) and key.moment is None and is_any_sound)
    }


class Scan:
    """Of one boundary. On a device it is under way until something is asked of it."""

    def __init__(self, owner: "TrainedState", tensors: dict[_Key, Tensor]) -> None:
        self._owner = owner
        self._keys = list(tensors)
        self.magnitudes = Magnitudes(list(tensors.values()))

    def values(self) -> dict[_Key, float]:
        return dict(zip(self._keys, self.magnitudes.values(), strict=True))

    def problem(self) -> str:
        """Such as "model.0.weight holds a NaN", or nothing."""
        for key, value in self.values().items():
            if not math.isfinite(value) and not self._owner.began_with(key, value):
                return f"{self._owner.name_of(key)} holds {'a NaN' if math.isnan(value) else 'an infinity'}"
        return ""


class TrainedState:
    """The optimizers' parameters and state, or without any optimizer, the models' parameters."""

    def __init__(self, state: ProtectedState) -> None:
        self._state = state
        self._first: Scan | None = None
        self._excused: dict[_Key, float] | None = None

    def begin(self) -> None:
        """The state is as the set-up or a restore has left it."""
        if self._first is None:
            self._first = self.scan()

    def began_with(self, key: _Key, value: float) -> bool:
        """Whether that tensor has been as far from finite since before the first update."""
        if self._excused is None:
            self._excused = {} if self._first is None else _excusable(self._first.values())
        return key in self._excused and (math.isinf(value) or math.isnan(self._excused[key]))

    def scan(self) -> Scan:
        return Scan(self, self.tensors())

    def has_finite_gradients(self) -> bool:
        """The host waits for the answer."""
        gradients = (tensor.grad for key, tensor in self._candidates() if key.moment is None)
        return are_finite(local_of(gradient) for gradient in gradients if gradient is not None)

    def tensors(self) -> dict[_Key, Tensor]:
        return {
            key: values
            for key, tensor in self._candidates()
            if (values := real_values(local_of(tensor))) is not None
        }

    def _candidates(self) -> Iterator[tuple[_Key, Tensor]]:
        state = self._state
        trainers = state.optimizers or state.modules
        for name, entry in state.entries.items():
            if not any(entry is trainer for trainer in trainers):
                continue
            moments = vars(holder_of_state(entry.value)).get("state", {}) if state.optimizers else {}
            for index, parameter in enumerate(entry.parameters):
                yield _Key(name, index, None), parameter
                for moment, value in moments.get(parameter, {}).items():
                    # A lone number may be a best loss so far, which begins at infinity.
                    if isinstance(value, Tensor) and (value.numel() > 1 or value.shape == parameter.shape):
                        yield _Key(name, index, str(moment)), value

    def name_of(self, key: _Key) -> str:
        entries = self._state.entries
        parameter = entries[key.entry].parameters[key.parameter]
        names = (
            f"{owner}.{path}"
            for owner, entry in entries.items()
            if any(entry is module for module in self._state.modules)
            for path, each in entry.value.named_parameters()
            if each is parameter
        )
        name = next(names, f"parameter {key.parameter} of {key.entry}")
        return name if key.moment is None else f"the optimizer's {key.moment} for {name}"
