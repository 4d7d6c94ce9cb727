"""Finds the user's code in a Python stack."""

import re
from functools import lru_cache

from closeranks.recorder import Site

_LIBRARY = re.compile(
    r"-packages/(torch|closeranks)/|(^|/)torch/(distributed|nn|autograd|optim|utils|_\w+)\b|/src/closeranks/"
    r"|lib\d*/python3[.\d]*t?/(?!\w+-packages)"
)
_FRAME = re.compile(r'File "(.{1,500}?)", line (\d{1,9}),? in (.{1,200})')


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """Judged by the path alone, since the file may be on another machine. C++ frames are nobody's."""
    return file.endswith(".py") and not _LIBRARY.search(file)


def main_thread(stacks: str) -> list[str]:
    """The lines of the main thread, which `faulthandler` prints last."""
    lines = stacks.strip("\n").expandtabs(4).splitlines()
    starts = [index for index, line in enumerate(lines) if line.startswith(("Thread ", "Current thread"))]
    return lines[starts[-1] + 1 :] if starts else lines


def script_frames(stacks: str) -> list[str]:
    """The main thread's lines, without those of the launcher that started the script."""
    lines = main_thread(stacks)
    ours = (index for index, line in enumerate(lines) if "closeranks/launcher/bootstrap.py" in line)
    return lines[: next(ours, None) or None]


def current_site(stacks: str) -> Site | None:
    """The innermost line of the user's in the main thread, in a stack that `faulthandler` printed."""
    frames = map(_FRAME.search, main_thread(stacks) if "most recent call first" in stacks else ())
    return next((Site(at[1], int(at[2]), at[3]) for at in frames if at and is_users(at[1])), None)
