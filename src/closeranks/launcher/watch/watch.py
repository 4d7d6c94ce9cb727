"""What an agent knows of the watch."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from closeranks.membership.messages import ToHost

if TYPE_CHECKING:
    from closeranks.launcher.agent import Agent


class Watch:
    def __init__(self, agent: "Agent", post: Callable[[str | None, bytes], None]) -> None:
        self._agent, self._post = agent, post

    def lead(self, is_leading: bool) -> None:
        """This agent has become the coordinator's, or is it no longer."""

    def on_order(self, order: ToHost) -> None:
        """After the agent has acted on it."""

    def on_post(self, sender: str, body: bytes) -> None:
        """From the watch of the host `sender`."""

    def tick(self, now: float) -> None:
        """Call this ten times a second, or more."""

    async def close(self) -> None:
        """After the job's last event."""

    def on_message(self, process: object, message: object) -> None:
        """Whatever a worker says, before the agent acts on it."""
