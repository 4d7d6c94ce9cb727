"""The run folder, and what the launcher tells the user. A thread writes, so the agent never waits."""

import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from closeranks import __version__
from closeranks.diagnosis.terminal import safe_text
from closeranks.launcher.config import Config, LaunchError
from closeranks.launcher.output import write_all
from closeranks.recorder import Ending, RingCopy

FORMAT = 1
_OF_ONE_RUN = ("run.json", "events.jsonl", "logs", "rings", "torch", "pace.json", "status.json")


class Journal:
    def __init__(self, config: Config) -> None:
        self.folder = config.run_dir
        self.scratch = [] if self.folder else [Path(tempfile.mkdtemp(prefix="closeranks-"))]
        self.dump_folder = (self.folder or self.scratch[0]).absolute() / "torch"
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.listeners: list[Callable[[dict[str, Any]], None]] = []
        """Each is called with each event, in the agent's thread."""
        self._has_complained = False
        self._said: set[str] = set()
        try:
            self._prepare(config)
        except OSError as error:
            raise LaunchError(f"cannot use {self.folder} as the run folder: {error.strerror}") from None
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def _prepare(self, config: Config) -> None:
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._set_earlier_run_aside(self.folder)
            (self.folder / "logs").mkdir(exist_ok=True)
            description = {
                "format": FORMAT,
                "closeranks": __version__,
                "world_size": config.world_size,
                "command": [word.encode(errors="replace").decode() for word in config.command],
                "started": time.time(),
            }
            (self.folder / "run.json").write_bytes(msgspec.json.format(msgspec.json.encode(description)))
        self.dump_folder.mkdir(exist_ok=True)

    @staticmethod
    def _set_earlier_run_aside(folder: Path) -> None:
        if (folder / "run.json").exists():
            earlier = next(path for n in count(1) if not (path := folder / "earlier" / str(n)).exists())
            earlier.mkdir(parents=True)
            for name in _OF_ONE_RUN:
                if (folder / name).exists():
                    shutil.move(folder / name, earlier / name)

    def later(self, task: Callable[[], object]) -> None:
        """Run `task` on the writing thread, after all that came before it."""
        self._tasks.put(task)

    def say(self, text: str, *, once: bool = False) -> None:
        if text not in self._said:
            self.later(lambda: self.say_now(text))
        if once:
            self._said.add(text)

    @staticmethod
    def say_now(text: str) -> None:
        lines = safe_text(text.rstrip(), multiline=True).split("\n")
        write_all(2, ("closeranks: " + "\n  ".join(lines) + "\n").encode(errors="replace"))

    def event(self, name: str, **fields: Any) -> None:
        event = {"format": FORMAT, "time": time.time(), "event": name, **fields}
        for listener in self.listeners:
            listener(event)
        if (folder := self.folder) is not None:
            line = msgspec.json.encode(event)
            self.later(lambda: _append(folder / "events.jsonl", line + b"\n"))

    def save_ring(self, copy: RingCopy, ending: Ending | None, stacks: str) -> None:
        if (folder := self.folder) is not None:
            self.later(lambda: copy.save(folder, ending=ending, stacks=stacks))

    @property
    def is_behind(self) -> bool:
        return not self._tasks.empty()

    def _write(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except OSError as error:
                if not self._has_complained:
                    self.say_now(f"cannot write to the run folder: {error}. The job goes on.")
                self._has_complained = True

    def close(self, patience: float) -> None:
        self._tasks.put(None)
        self._writer.join(patience)


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)
