"""Notices gradients that a script adds up over several steps. No recovery could bring those back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from closeranks._compat.dtensors import is_dtensor, local_of
from closeranks.state.entries import OptimizerEntry

_FIRST_STEPS = 2


class CarriedGradients:
    """It looks after the first few steps, and after any in which an optimizer did not step."""

    def __init__(
        self,
        optimizers: Sequence[OptimizerEntry],
        orphans: Sequence[Tensor],
        *,
        refuse: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        """`orphans` are the parameters that no optimizer holds, and so none clears."""
        self._orphans, self._refuse, self._warn = orphans, refuse, warn
        self._ended = 0
        self._skipped: set[OptimizerEntry] = set()
        self._steps = {entry: entry.steps for entry in optimizers}
        self._suspects: dict[OptimizerEntry, tuple[Tensor, Tensor, RemovableHandle]] = {}

    def step_ended(self) -> None:
        self._ended += 1
        if self._ended == 1:
            self._watch_orphan()
        self._skipped = {entry for entry, steps in self._steps.items() if entry.steps == steps}
        for entry in self._steps:
            self._steps[entry] = entry.steps
            if (entry in self._skipped or self._ended <= _FIRST_STEPS) and entry not in self._suspects:
                self._suspect(entry)

    def _watch_orphan(self) -> None:
        orphan = next((p for p in self._orphans if p.requires_grad and not _is_zero(p.grad)), None)
        if orphan is None:
            return

        def before_adding(_: Tensor) -> None:
            hook.remove()
            if not _is_zero(orphan.grad):
                self._warn(
                    "gradients pile up in parameters that no optimizer holds, and a recovery clears them, "
                    "which changes a clip over all parameters. Freeze those, or call model.zero_grad()."
                )

        hook = orphan.register_hook(before_adding)

    def _suspect(self, entry: OptimizerEntry) -> None:
        parameter = next(
            (p for p in reversed(entry.parameters) if p.grad is not None and p.requires_grad), None
        )
        if parameter is None or parameter.grad is None or _is_zero(parameter.grad):
            return

        def before_adding(_: Tensor) -> None:
            if _is_zero(parameter.grad):
                self._acquit(entry)

        # A sharded parameter's hook never fires, but its gradient is a new tensor once it has been cleared.
        self._suspects[entry] = parameter, parameter.grad, parameter.register_hook(before_adding)

    def _acquit(self, entry: OptimizerEntry) -> None:
        if entry in self._suspects:
            self._suspects.pop(entry)[2].remove()

    def check(self, entry: OptimizerEntry) -> None:
        """Call this when the optimizer is about to step."""
        if entry not in self._suspects:
            return
        parameter, gradient, _ = self._suspects[entry]
        self._acquit(entry)
        if parameter.grad is not gradient or (is_dtensor(gradient) and entry not in self._skipped):
            return
        problem = "an update applies gradients from an earlier step, which no recovery could bring back."
        if entry in self._skipped:
            self._refuse(
                f"{problem} Accumulate within one step: pass microbatches= to job.steps, and loop over "
                "step.batches."
            )
        self._warn(f"{problem} Call zero_grad before the backward pass.")

    def forget(self) -> None:
        for entry in list(self._suspects):
            self._acquit(entry)


def _is_zero(gradient: Tensor | None) -> bool:
    if gradient is None:
        return True
    local = local_of(gradient)
    return not torch.any(local._values() if local.is_sparse else local)
