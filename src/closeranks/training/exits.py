"""Tells a `break` from an exception. A generator is closed in the same way by both."""

import dis
import inspect
import sys
from types import FrameType

_DROPS_THE_ITERATOR = frozenset({"POP_TOP", "POP_ITER"})


def was_left_on_purpose() -> bool:
    """Whether the `for` loop that is closing the calling generator was left by `break` or `return`.

    Those drop the iterator with an instruction of their own, while an exception drops it from the one that
    raised. Generators in between, such as a progress bar's, are skipped. When in doubt this says no.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_globals.get("__package__") == __package__
    ):
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DROPS_THE_ITERATOR
