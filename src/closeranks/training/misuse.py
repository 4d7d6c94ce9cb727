"""Warns, once each, of what a script does in its loop that a recovery could not follow."""

from collections.abc import Callable

from torch.optim import Optimizer

from closeranks.state.entries import OptimizerEntry
from closeranks.state.protected import ProtectedState


class Misuse:
    def __init__(self, state: ProtectedState, say: Callable[[str], None]) -> None:
        self._state, self._say = state, say
        self._said: set[str] = set()

    def warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)

    def before_update(self, entry: OptimizerEntry) -> None:
        if len(entry.parameters) != sum(len(group["params"]) for group in entry.value.param_groups):
            self.warn(
                "an optimizer got more parameters inside the loop, so the next recovery will fail. Give it "
                "all of them in the set-up, and unfreeze them with their learning rate."
            )

    def collective_between_steps(self) -> None:
        self.warn(
            "a collective between two `with step:` blocks raises when a rank is lost, and that costs "
            "this rank its seat too. Put it inside the block, or inside `with job.pause(...):`."
        )

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if optimizer.state and not any(entry.value is optimizer for entry in self._state.optimizers):
            self.warn(
                f"an optimizer ({type(optimizer).__name__}) steps in the loop but is not in state=. Unless "
                "an entry saves it, a recovery loses its state."
            )
