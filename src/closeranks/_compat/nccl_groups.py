"""Repairs what a failed call leaves behind in NCCL.

torch brackets a send, an all-to-all and their like with `ncclGroupStart` and `ncclGroupEnd`, and skips the
second when the call fails. The group belongs to the thread, not to the communicator, so it outlives an abort.
Every later call of that thread is then queued for good, and seems to have succeeded.
"""

import ctypes
import threading

import torch

_NOT_IN_A_GROUP = 5  # ncclInvalidUsage
_DEEPEST = 16

_is_in_doubt = False


def end_open_groups() -> None:
    """Call this on the thread whose call has just failed."""
    global _is_in_doubt
    # This finds the very library that torch is linked to.
    end = getattr(ctypes.CDLL(torch._C.__file__), "ncclGroupEnd", None)
    if end is None or not any(end() == _NOT_IN_A_GROUP for _ in range(_DEEPEST)):
        _is_in_doubt |= threading.current_thread() is not threading.main_thread()


def is_a_thread_in_doubt() -> bool:
    """Whether a thread that no recovery can test, such as autograd's, may have been left in a group."""
    return _is_in_doubt
