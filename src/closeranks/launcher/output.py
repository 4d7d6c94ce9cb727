"""Copies a worker's output to its log and to the launcher's own."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from closeranks.launcher.config import Config

_STDOUT, _STDERR = 1, 2


def write_all(descriptor: int, data: bytes) -> None:
    """A console that has gone away, or a full disk, must not end the job."""
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


class Output:
    """Threads do the copying, so a slow console or disk holds up only a worker that writes a lot."""

    def __init__(self, config: Config, rank: int | None) -> None:
        self.rank = rank
        """A spare's output goes only to the spares' log, until it is given a rank here."""
        self._config = config
        self._threads: list[threading.Thread] = []
        self._is_piped = config.run_dir is not None or not config.console.is_plain
        out, error = (self._pipe(stream) if self._is_piped else stream for stream in (_STDOUT, _STDERR))
        self.streams = 0, out, error

    def _pipe(self, stream: int) -> int:
        source, sink = os.pipe()
        self._threads.append(threading.Thread(target=self._copy, args=(source, stream), daemon=True))
        self._threads[-1].start()
        return sink

    def handed_over(self) -> None:
        """The worker has the streams now."""
        if self._is_piped:
            for sink in self.streams[1:]:
                os.close(sink)

    def drain(self, seconds: float) -> None:
        for thread in self._threads:
            thread.join(seconds)

    def _copy(self, source: int, stream: int) -> None:
        at_line_start = True
        while data := os.read(source, 1 << 16):
            self._log(data)
            prefix = self._prefix(stream)
            if prefix is not None:
                lines = data.splitlines(keepends=True)
                write_all(stream, prefix * at_line_start + prefix.join(lines))
            at_line_start = data.endswith((b"\n", b"\r"))
        os.close(source)

    def _log(self, data: bytes) -> None:
        if self._config.run_dir is not None:
            name = "spares.log" if self.rank is None else f"rank{self.rank}.log"
            with suppress(OSError), Path(self._config.run_dir, "logs", name).open("ab") as log:
                log.write(data)

    def _prefix(self, stream: int) -> bytes | None:
        """What goes before each line on the console, or None if the stream is not shown there."""
        if self.rank is None:
            return None
        console, local_rank = self._config.console, self.rank % self._config.ranks_per_host
        if console.local_ranks is not None and local_rank not in console.local_ranks:
            return None
        if console.prefixed.get(local_rank, console.prefixed.get(None, 0)) & stream:
            return f"[{self._config.role}{local_rank}]:".encode()
        return None if console.hidden.get(local_rank, console.hidden.get(None, 0)) & stream else b""
