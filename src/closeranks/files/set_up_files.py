"""The files and folders that the set-up writes, and the loop may later remove, such as a first checkpoint.

A newcomer's set-up makes what is missing. So each snapshot says which of them are gone, and those go again.
"""

import os
from contextlib import suppress

from closeranks.files.diversion import is_rehearsing, is_scripts_call, undiverted

_MOST = 256
"""Each snapshot looks for them all."""
_was_missing: dict[str, bool] = {}
"""For each path in the order of writing, whether this process has made it."""
_is_over = False


def note(path: object) -> None:
    """Something is about to be written at `path`."""
    if _is_over or len(_was_missing) >= _MOST or not isinstance(path, str | bytes | os.PathLike):
        return
    whole = os.path.abspath(os.fsdecode(path))
    if not is_rehearsing() and "/.cache/" not in whole and is_scripts_call():
        with undiverted():
            _was_missing[whole] = _was_missing.get(whole) or not os.path.lexists(whole)


def gone() -> list[str]:
    """Call this for each snapshot. From then on, whatever stands at these paths is the job's."""
    global _is_over
    _is_over = True
    _was_missing.update(dict.fromkeys(_was_missing, False))
    with undiverted():
        return [path for path in _was_missing if not os.path.lexists(path)]


def remove_again(paths: set[str]) -> None:
    """Those that this process has made anew."""
    global _is_over
    _is_over = True
    with undiverted():
        for path in [path for path in reversed(_was_missing) if path in paths and _was_missing[path]]:
            _was_missing[path] = False
            with suppress(OSError):
                (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)
