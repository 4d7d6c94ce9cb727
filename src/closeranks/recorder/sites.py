"""Finds the line of the user's code that issued an operation."""

import sys
import sysconfig
import threading
from pathlib import Path
from types import FrameType

_STDLIB = sysconfig.get_path("stdlib") + "/"
_PACKAGES = frozenset({"torch", "closeranks"})
_is_users: dict[str, bool] = {}


def _classify(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    module = str(frame.f_globals.get("__name__"))
    in_stdlib = file.startswith(_STDLIB) and not {"site-packages", "dist-packages"} & set(Path(file).parts)
    generated = file.startswith(("<frozen ", "<eval_with_key>"))
    _is_users[file] = not (in_stdlib or generated or module.partition(".")[0] in _PACKAGES)
    return _is_users[file]


def search(frame: FrameType | None) -> tuple[FrameType | None, int]:
    """The innermost frame from `frame` outwards that is the user's, and how far out it is; or None and -1.

    A frame is the user's unless it is in torch, closeranks or the standard library.
    """
    depth = 0
    while frame is not None:
        try:
            if _is_users[frame.f_code.co_filename]:
                return frame, depth
        except KeyError:
            if _classify(frame):
                return frame, depth
        frame = frame.f_back
        depth += 1
    return None, -1


def main_threads_frame() -> FrameType | None:
    """Autograd's threads have no frame of the user's. They work for the main thread, so its line counts."""
    return search(sys._current_frames().get(threading.main_thread().ident or 0))[0]


def users_frame(start: FrameType) -> FrameType | None:
    return search(start)[0] or main_threads_frame()
