"""What can go wrong in weight sync."""

_SHOWN = 20


class Mismatch(ValueError):
    """Tensors do not fit, and nothing was written. ``problems`` says what is wrong, by key."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        lines = [f"  {key!r}: {problem}" for key, problem in list(self.problems.items())[:_SHOWN]]
        if len(self.problems) > _SHOWN:
            lines.append(f"  and {len(self.problems) - _SHOWN} more")
        return "\n".join(["these weights do not fit, so nothing was written:", *lines])


class PublisherLost(RuntimeError):
    """A publisher, or the channel, is gone or silent. Try again: a replacement may have come."""


class Superseded(RuntimeError):
    """This publisher's rank belongs to another one now, and it can never publish again."""


class Withdrawn(Exception):
    """The publisher moved on from a version before it was read. The subscriber takes a newer one."""
