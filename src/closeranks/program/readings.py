"""What a set-up reads from outside: clocks, entropy, small files, whether files exist, and new names and ids.

A seat's first holder records these, and a newcomer is answered from the record. So a seed from the clock, a
folder named after the time, a configuration file that has been edited since, and a checkpoint that the job
itself has written all look to the newcomer as they did at first.

Only the main thread's readings count. Those of clocks and entropy must come from the script's own code, since
a library's are timeouts and temporary names.
"""

import builtins
import datetime
import dis
import errno
import io
import linecache
import os
import random
import stat
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from closeranks._util.imports import Replacement, after_import, is_library, set_methods
from closeranks._util.patching import patched
from closeranks.files import usage
from closeranks.files.diversion import is_rehearsing, is_scripts_call, undiverted
from closeranks.files.interception import Listing
from closeranks.program import temporary
from closeranks.program.record import FILE, ReadingLog

_Call = Callable[..., Any]
_MOST_AT_ONE_PLACE = 1000
_MOST_FILES = 500
_LARGEST_FILE = 1 << 20
_MOST_BYTES = 16 << 20
_HELPERS = ("genericpath", "glob", "numpy", "pathlib", "posixpath", "random", "secrets", "uuid")
"""Modules through which the script may reach a source."""
_OURS = ("closeranks._util.imports", __name__)
_OF_THE_HOST = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/")
_SEAT_VARIABLES = ("RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK")
_STOPWATCH = "stopwatch"
_ROW = "the row that was inserted"
_UPTIME = f"{_STOPWATCH} origin"


def differences(ours: ReadingLog, theirs: ReadingLog) -> list[str]:
    """The readings that keep two runs of the same code from being the same. A stopwatch does not."""
    return [
        key for key, values in theirs.items() if not key.startswith(_STOPWATCH) and ours.get(key) != values
    ]


def _is_subtracted(steps: list[dis.Instruction], at: int) -> bool:
    """Of the value that this instruction leaves on the stack."""
    return any(step.argrepr == "-" for step in steps[at + 1 : at + 3])


def _uses_are_subtractions(code: CodeType, name: str) -> bool:
    steps = list(dis.get_instructions(code))
    return all(
        _is_subtracted(steps, at)
        for at, step in enumerate(steps)
        if "LOAD_" in step.opname and name in step.argrepr.split(", ")
    ) and all(_uses_are_subtractions(each, name) for each in code.co_consts if isinstance(each, CodeType))


@cache
def _is_stopwatch(code: CodeType, offset: int, *, is_main: bool) -> bool:
    """Whether the call at `offset` is as in `time.time() - start`, or gives a `start` that has no other use.

    Any code may use a global of a module that can be imported.
    """
    steps = list(dis.get_instructions(code))
    at = max(at for at, step in enumerate(steps) if step.offset <= offset)
    store = steps[at + 1]
    is_global = store.opname in ("STORE_NAME", "STORE_GLOBAL") and is_main and code.co_name == "<module>"
    is_stored = is_global or store.opname in ("STORE_FAST", "STORE_DEREF")
    is_timing = _uses_are_subtractions(code, store.argval) if is_stored else _is_subtracted(steps, at)
    return is_timing and "today" not in code.co_names  # `date.today` calls `time.time`.


def _scripts_frame(helpers: tuple[str, ...] | None) -> FrameType | None:
    """The script's frame, if it is the caller through nothing but `helpers`, or with None, any library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module not in _OURS:
            if package != "closeranks" and not is_library(frame.f_code.co_filename):
                return frame
            if package == "importlib" or (helpers is not None and package not in helpers):
                return None
        frame = frame.f_back
    return None


def line_of(frame: FrameType) -> str:
    """A line is known by its text, which outlasts an edit above it."""
    with undiverted():
        return (
            f"{frame.f_code.co_name}: {linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()}"
        )


class Readings:
    """Records from its making until `close`. With `answers` it gives those first, as far as they go."""

    def __init__(self, answers: ReadingLog | None, name_of: Callable[[str], str]) -> None:
        self._answers = {key: deque(values) for key, values in (answers or {}).items()}
        self._name_of = name_of
        self._log: ReadingLog = {}
        self._absent: dict[str, str] = {}
        self._files = 0
        self._bytes = 0
        self._pid = os.getpid()
        self._is_on = True
        self.is_unrepeatable = False
        """Whether the script has read the time of day or entropy, so that no other run comes out the same."""
        origin = time.time() - time.monotonic()
        self._log[_UPTIME] = [origin]
        shift = self._answers[_UPTIME][0] - origin if _UPTIME in self._answers else 0.0
        self._shift = shift if abs(shift) > 1 else 0.0
        """From the first holder's monotonic clock to this host's."""
        self._hooks = ExitStack()
        self._install()

    def close(self) -> ReadingLog:
        self._is_on = False
        self._hooks.close()
        with undiverted():
            # What the set-up has since built at such length is a cache, and a newcomer may use it.
            for key, path in self._absent.items():
                if _is_large(path):
                    self._log.pop(key, None)
        return self._log

    def _replace(self, module: ModuleType, name: str, call: _Call) -> None:
        def call_latest(real: _Call, /, *args: Any, **kwargs: Any) -> Any:
            """After `from time import time` above `cr.init`, the script calls this one in later sections."""
            latest = getattr(module, name)
            if latest is not replacement and isinstance(latest, Replacement) and latest.__wrapped__ is real:
                return latest(*args, **kwargs)
            return call(real, *args, **kwargs)

        replacement = Replacement(module, name, call_latest)
        self._set(module, name, replacement)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._hooks.enter_context(patched(owner, name, value))

    def _install(self) -> None:
        for name in ("time", "monotonic", "perf_counter"):
            shift = 0.0 if name == "time" else self._shift
            self._replace(time, name, partial(self._clock, shift))
            self._replace(time, f"{name}_ns", partial(self._clock, int(shift * 1e9)))
        for name in ("localtime", "gmtime", "ctime"):
            self._replace(time, name, self._calendar)
        self._replace(time, "strftime", self._strftime)
        self._replace_now()
        self._replace(os, "urandom", self._entropy)
        self._replace(random, "_urandom", self._entropy)
        seed = random.Random.seed
        self._set(random.Random, "seed", lambda rng, a=None, version=2: seed(rng, self._seed(a), version))
        after_import("torch", self._replace_torch_seed)
        self._replace(io, "open", self._open)
        self._replace(builtins, "open", self._open)
        self._replace(os, "stat", self._stat)
        self._replace(os, "listdir", self._listdir)
        self._replace(os, "scandir", self._scandir)
        self._replace(tempfile, "mkdtemp", self._temporary)
        self._replace(tempfile, "_mkstemp_inner", self._temporary)
        self._set(usage.watch, "as_at_first", self._row_id)
        variable = type(os.environ).__getitem__
        self._set(type(os.environ), "__getitem__", lambda env, key: self._variable(variable, env, key))

    def _replace_now(self) -> None:
        """`datetime.now` reads the clock in C, and its type refuses `setattr`."""
        before = {name: vars(datetime.datetime)[name] for name in ("now", "utcnow")}

        def now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> datetime.datetime:
            seconds = self._time_of_day()
            return before["now"](cls, tz) if seconds is None else cls.fromtimestamp(seconds, tz)

        def utcnow(cls: type[datetime.datetime]) -> datetime.datetime:
            return now(cls, datetime.UTC).replace(tzinfo=None)

        set_methods(datetime.datetime, {"now": classmethod(now), "utcnow": classmethod(utcnow)})
        self._hooks.callback(set_methods, datetime.datetime, before)

    def _replace_torch_seed(self, torch: ModuleType) -> None:
        """`torch.seed` draws its entropy in C too."""
        real = vars(torch.Generator)["seed"]

        def seed(generator: Any) -> Any:
            value = real(generator)
            if (frame := self._caller(("torch",))) is not None:
                generator.manual_seed(value := self._at(frame, "entropy", generator.initial_seed))
            return value

        if self._is_on:
            set_methods(torch.Generator, {"seed": seed})
            self._hooks.callback(set_methods, torch.Generator, {"seed": real})

    def _caller(self, helpers: tuple[str, ...] | None = _HELPERS) -> FrameType | None:
        if not self._is_on or threading.current_thread() is not threading.main_thread():
            return None
        frame = _scripts_frame(helpers)
        return frame if frame is not None and os.getpid() == self._pid and is_scripts_call() else None

    def take(self, key: str, read: Callable[[], Any], shift: float = 0) -> Any:
        if answers := self._answers.get(key):
            value = answers.popleft()
            value = value + shift if shift else value
        else:
            value = read()
        values = self._log.setdefault(key, [])
        if len(values) < _MOST_AT_ONE_PLACE:
            values.append(value)
        return value

    def _at(self, frame: FrameType, source: str, read: Callable[[], Any], shift: float = 0) -> Any:
        """Each line has its own sequence, so code that a newcomer skips does not shift the others'."""
        self.is_unrepeatable |= source not in (_STOPWATCH, _ROW)
        return self.take(f"{source} in {line_of(frame)}", read, shift)

    def _clock(self, shift: float, real: _Call) -> Any:
        if (frame := self._caller()) is None:
            return real()
        is_main = frame.f_globals.get("__name__") == "__main__"
        source = _STOPWATCH if _is_stopwatch(frame.f_code, frame.f_lasti, is_main=is_main) else "the clock"
        return self._at(frame, source, real, shift)

    def _time_of_day(self) -> float | None:
        frame = self._caller()
        return frame and self._at(frame, "the date", partial(time.clock_gettime, time.CLOCK_REALTIME))

    def _calendar(self, real: _Call, seconds: float | None = None, /) -> Any:
        return real(self._time_of_day() if seconds is None else seconds)

    def _strftime(self, real: _Call, pattern: str, /, *when: Any) -> Any:
        return real(pattern, *(when or [time.localtime()]))

    def _entropy(self, real: _Call, size: int, /) -> Any:
        frame = self._caller()
        return real(size) if frame is None or size > 1024 else self._at(frame, "entropy", partial(real, size))

    def _temporary(self, real: _Call, *args: Any, **kwargs: Any) -> Any:
        """A rehearsal keeps its own, or it would remove the live rank's as it ends."""
        made = real(*args, **kwargs)
        frame = self._caller(("tempfile", "closeranks"))
        if frame is None or is_rehearsing():
            return made
        path = os.fsencode(made[1] if isinstance(made, tuple) else made)
        return temporary.take_over(made, self._at(frame, "a temporary name", lambda: path))

    def _row_id(self, read: Callable[[], Any]) -> Any:
        frame = self._caller(None)
        return read() if frame is None else self._at(frame, _ROW, read)

    def _seed(self, seed: Any) -> Any:
        return int.from_bytes(os.urandom(32)) if seed is None and self._caller() else seed

    def _variable(self, real: _Call, variables: Any, key: Any) -> Any:
        """A spare has no rank yet. It is not answered, only noted."""
        if key in _SEAT_VARIABLES and self._caller(("os", "collections")):
            self._log[f"the variable {key}"] = [None]
            self._log[f"the variable {key}"] = [real(variables, key)]
        return real(variables, key)

    def _key(self, what: str, path: Any, helpers: tuple[str, ...] | None) -> str | None:
        if not isinstance(path, str | os.PathLike) or self._caller(helpers) is None:
            return None
        whole = str(Path(os.fsdecode(path)).absolute())
        is_ours = not whole.startswith(_OF_THE_HOST) and not is_library(whole) and "/.cache/" not in whole
        self._files += is_ours
        return f"{what} {self._name_of(whole)}" if is_ours and self._files <= _MOST_FILES else None

    def _open(self, real: _Call, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        is_plain = mode in ("r", "rt", "rb") and len(args) < 6 and "opener" not in kwargs
        if not is_plain or (key := self._key(FILE, file, None)) is None:
            return real(file, mode, *args, **kwargs)
        is_answered = bool(self._answers.get(key))

        def read() -> bytes | bool:
            """True for one that is not kept."""
            try:
                descriptor = os.open(file, os.O_PATH)
                status = os.fstat(descriptor)
                os.close(descriptor)
                room = min(_LARGEST_FILE, _MOST_BYTES - self._bytes)
                if not stat.S_ISREG(status.st_mode) or status.st_size > room:
                    return True
                self._bytes += status.st_size
                with real(file, "rb") as opened:
                    return bytes(opened.read())
            except OSError as error:
                return not isinstance(error, FileNotFoundError)

        found = self.take(key, read)
        if found is False:
            self._absent[key] = str(Path(file).absolute())
        if not is_answered or found is True or found == read():
            return real(file, mode, *args, **kwargs)
        if found is False:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(file))
        copy = os.memfd_create("closeranks-reading")
        os.pwrite(copy, found, 0)
        return real(file, mode, *args, **kwargs, opener=lambda *_: copy)

    def _stat(self, real: _Call, path: Any, **kwargs: Any) -> Any:
        is_question = kwargs.get("dir_fd") is None and kwargs.get("follow_symlinks", True)
        if not is_question or (key := self._key("the existence of", path, _HELPERS)) is None:
            return real(path, **kwargs)

        def exists() -> bool:
            with suppress(FileNotFoundError):
                return bool(real(path, **kwargs))
            return False

        if self.take(key, exists):
            return real(path, **kwargs)
        self._absent[key] = str(Path(path).absolute())
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))

    def _names(self, path: Any, listdir: _Call) -> list[str] | None:
        """What the first holder found, if that is not what is there now."""
        if (key := self._key("the listing of", "." if path is None else path, _HELPERS)) is None:
            return None
        now: bytes | None = None
        with suppress(FileNotFoundError):
            now = os.fsencode("/".join(listdir(path)))
        if now is not None and len(now) > _MOST_BYTES - self._bytes:
            return None
        self._bytes += len(now or b"")
        if (found := self.take(key, lambda: now)) == now:
            return None
        if found is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        return os.fsdecode(found).split("/") if found else []

    def _listdir(self, real: _Call, path: Any = None) -> Any:
        return real(path) if (names := self._names(path, real)) is None else names

    def _scandir(self, real: _Call, path: Any = None) -> Any:
        names = self._names(path, lambda path: [entry.name for entry in real(path)])
        return real(path) if names is None else Listing("." if path is None else os.fspath(path), names)


def _is_large(path: str) -> bool:
    size = 0
    with suppress(OSError):
        for count, file in enumerate(Path(path).rglob("*") if Path(path).is_dir() else [Path(path)]):
            size += file.stat().st_size
            if size > _LARGEST_FILE or count > _MOST_FILES:
                return True
    return False
