"""What keeps a worker from publishing: it may have lost its seat, or a fault has spoiled its step."""

from collections.abc import Callable

from closeranks.backend.network import current_network
from closeranks.control.lease import holds_seat

may_publish: Callable[[], bool] = holds_seat
"""Asked before a publisher claims its rank, and before each version becomes visible.

It may block while the answer is unknown. False is final for that publisher, which raises Superseded.
"""


class StepWatch:
    """Code below `with step:` also runs after a fault, when the weights may not be those of the step."""

    def __init__(self) -> None:
        network = current_network()
        self._failures = 0 if network is None else network.failures
        self._spoiled_term: int | None = None

    def is_spoiled(self) -> bool:
        """Whether a fault came before the commit, or failed a later collective, such as ZeRO-1's gather."""
        network = current_network()
        if network is None or not network.recoverable:
            return False
        before, self._failures = self._failures, network.failures
        is_cut_short = network.is_uncommitted or self._failures > before or self._spoiled_term == network.term
        if network.fault is None or not is_cut_short:
            return False
        self._spoiled_term = network.term
        return True
