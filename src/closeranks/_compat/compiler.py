"""Keeps torch.compile out of our code."""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)


def never_compiled(cls: _Class) -> _Class:
    """Dynamo skips the class's methods, and all that they call.

    It would otherwise trace a group's method that C++ calls from a compiled region, as DDP does. Unlike
    `torch.compiler.disable`, this costs nothing on each call, and does not import Dynamo.
    """
    skip = eval_frame._FrameAction.SKIP
    for member in vars(cls).values():
        if isinstance(member, FunctionType):
            eval_frame.set_code_exec_strategy(member.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return cls
