"""Finds the line of the user's code that issued an operation."""

import sys
import sysconfig
import threading
from pathlib import Path
from types import FrameType

_STDLIB = sysconfig.get_path("stdlib") + "/"
_PACKAGES = frozenset({"torch", "closeranks"})
_MAIN_THREAD = threading.main_thread
_is_users: dict[str, bool] = {}


def _classify(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    module = str(frame.f_globals.get("__name__"))
    in_stdlib = file.startswith(_STDLIB) and not {"site-packages", "dist-packages"} & set(Path(file).parts)
    generated = file.startswith(("<frozen ", "<eval_with_key>"))
    _is_users[file] = not (in_stdlib or generated or module.partition(".")[0] in _PACKAGES)
    return _is_users[file]


def _innermost(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        try:
            if _is_users[frame.f_code.co_filename]:
                return frame
        except KeyError:
            if _classify(frame):
                return frame
        frame = frame.f_back
    return None


def users_frame(start: FrameType) -> FrameType | None:
    """The innermost frame from `start` outwards that is not in torch, closeranks or the standard library.

    Autograd's threads have no such frame. They work for the main thread, whose line is then the answer.
    """
    return _innermost(start) or _innermost(sys._current_frames().get(_MAIN_THREAD().ident or 0))
