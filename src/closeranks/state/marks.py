"""How the user says what kind of state something is."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Replicated:
    """Marks an entry of `state=` as the same on every rank, such as an EMA of DDP's weights.

    A newcomer then gets it from a live peer, and healthy steps never copy it. closeranks takes your word.
    """

    value: Any


@dataclass(frozen=True)
class Sharded:
    """Marks an entry of `state=` as held by no other rank, whatever it looks like. Snapshots go on."""

    value: Any
