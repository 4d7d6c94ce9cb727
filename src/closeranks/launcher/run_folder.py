"""Takes a run folder for a job. Agents of one job may share it, and a second live job is refused."""

import errno
import fcntl
import os
import secrets
import shutil
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec

from closeranks import __version__
from closeranks.launcher.config import Config, LaunchError

FORMAT = 1
TOLD = ".told"
"""Holds a file for each event that one of the agents in this folder has written for all."""
_OF_ONE_RUN = ("run.json", "events.jsonl", "logs", "rings", "torch", "pace.json", "status.json")


class _Run(msgspec.Struct):
    id: str = ""
    rendezvous: str | None = None


def _lock(file: int, operation: int) -> bool | None:
    """None if the file system has no locks."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


def claim(folder: Path, config: Config) -> tuple[int, str]:
    """Returns a descriptor, which holds the folder until it is closed, and the folder's identity."""
    folder.mkdir(parents=True, exist_ok=True)
    meeting = f"{config.run_id} at {sorted(config.rendezvous.endpoints)}" if config.rendezvous else None
    door, live = (os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666) for name in (".door", ".live"))
    try:
        _lock(door, fcntl.LOCK_EX)
        is_first, run = _lock(live, fcntl.LOCK_EX | fcntl.LOCK_NB), _Run()
        with suppress(FileNotFoundError, ValueError):
            run = msgspec.json.decode((folder / "run.json").read_bytes(), type=_Run)
        is_ours = meeting is not None and run.rendezvous == meeting
        if is_first is False and not is_ours:
            raise LaunchError(f"another job is running in {folder}. Give this one its own --run-dir.")
        if is_first or not is_ours:
            run = _Run(secrets.token_hex(8), meeting)
            _begin(folder, config, run)
        _lock(live, fcntl.LOCK_SH)
        return os.dup(live), run.id
    finally:
        os.close(live)
        os.close(door)


def _begin(folder: Path, config: Config, run: _Run) -> None:
    if (folder / "run.json").exists():
        earlier = next(path for n in count(1) if not (path := folder / "earlier" / str(n)).exists())
        earlier.mkdir(parents=True)
        for name in _OF_ONE_RUN:
            if (folder / name).exists():
                shutil.move(folder / name, earlier / name)
    shutil.rmtree(folder / TOLD, ignore_errors=True)
    for name in ("logs", *[TOLD] * (config.nodes > 1)):
        (folder / name).mkdir(exist_ok=True)
    description = {
        "format": FORMAT,
        "closeranks": __version__,
        "world_size": config.world_size,
        "command": [word.encode(errors="replace").decode() for word in config.command],
        "started": time.time(),
        **msgspec.structs.asdict(run),
    }
    (folder / "run.json").write_bytes(msgspec.json.format(msgspec.json.encode(description)))
