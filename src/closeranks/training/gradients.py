"""Notices gradients that a script adds up over several steps. No recovery could bring those back."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from closeranks._compat.dtensors import local_of
from closeranks.state.entries import OptimizerEntry


class CarriedGradients:
    """Costs nothing while every optimizer steps in every step."""

    def __init__(self, optimizers: Sequence[OptimizerEntry]) -> None:
        self._steps = {entry: entry.steps for entry in optimizers}
        self._suspects: dict[OptimizerEntry, tuple[Tensor, Tensor, RemovableHandle]] = {}

    def step_ended(self) -> None:
        for entry, steps in self._steps.items():
            self._steps[entry] = entry.steps
            if entry.steps == steps and entry not in self._suspects:
                self._suspect(entry)

    def _suspect(self, entry: OptimizerEntry) -> None:
        parameter = next(
            (p for p in reversed(entry.parameters) if p.grad is not None and p.requires_grad), None
        )
        if parameter is None or _is_zero(parameter.grad):
            return

        def before_adding(_: Tensor) -> None:
            if _is_zero(parameter.grad):
                self._acquit(entry)

        # A sharded parameter's hook never fires, but its gradient is a new tensor once it has been cleared.
        self._suspects[entry] = parameter, parameter.grad, parameter.register_hook(before_adding)

    def _acquit(self, entry: OptimizerEntry) -> None:
        if entry in self._suspects:
            self._suspects.pop(entry)[2].remove()

    def are_used_by(self, entry: OptimizerEntry) -> bool:
        """Whether the optimizer is about to apply a gradient from an earlier step."""
        if entry not in self._suspects:
            return False
        parameter, gradient, _ = self._suspects[entry]
        self._acquit(entry)
        return parameter.grad is gradient

    def forget(self) -> None:
        for entry in list(self._suspects):
            self._acquit(entry)


def _is_zero(gradient: Tensor | None) -> bool:
    if gradient is None:
        return True
    local = local_of(gradient)
    return not torch.any(local._values() if local.is_sparse else local)
