"""What can be wrong with the input."""


class InputError(ValueError):
    """The paths hold nothing that can be diagnosed, or are ambiguous. The message says why."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(lines))
        self.lines = lines


class UnusableError(ValueError):
    """One file cannot be used. The message completes the sentence "FILE was not used: ..."."""
