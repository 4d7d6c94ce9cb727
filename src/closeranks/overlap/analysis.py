"""One whole analysis, of a file or of a live profiler."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from closeranks.overlap.attribution import attribute
from closeranks.overlap.events import EventStream, TraceError
from closeranks.overlap.measure import Measurement
from closeranks.overlap.report import Report
from closeranks.overlap.tables import Tables

_ACTIVITIES = "Profile with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"


class Profiler(Protocol):
    def export_chrome_trace(self, path: str, /) -> object: ...


def analyze(
    source: str | os.PathLike[str] | Profiler,
    *,
    worst: int = 5,
    save_to: str | os.PathLike[str] | None = None,
) -> Report:
    """Measure how much of each collective ran behind compute. Raises `TraceError`.

    `source` is a trace's path, or a `torch.profiler.profile` that has stopped (as in `on_trace_ready`).
    torch exports a profile only once, and this uses that once: to keep the trace, give `save_to`.
    `worst` is how many calls of each collective are described.
    """
    if worst < 0:
        raise ValueError(f"worst must be 0 or more, not {worst}")
    if isinstance(source, str | os.PathLike):
        if save_to is not None:
            raise ValueError("save_to is for a live profiler; this trace is already a file")
        return _analyze_file(Path(source), worst)
    if not hasattr(source, "export_chrome_trace"):
        raise TypeError(f"expected a trace's path or a torch.profiler.profile, not {type(source).__name__}")
    if save_to is not None:
        return _analyze_file(_export(source, Path(save_to)), worst)
    with tempfile.TemporaryDirectory(prefix="closeranks-") as folder:
        path = _export(source, Path(folder, "profile.json"))
        try:
            return replace(_analyze_file(path, worst), trace="the profile")
        except TraceError as error:
            raise TraceError(str(error).replace(str(path), "the profile")) from None


def _export(profiler: Profiler, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)  # torch only logs a failure to open the file
    try:
        profiler.export_chrome_trace(str(path))
    except (AssertionError, AttributeError, RuntimeError) as error:
        raise TraceError(
            f"the profiler gave no trace ({error}). Analyze it after it has stopped; if it was already "
            "exported, give that file."
        ) from error
    return path


def _analyze_file(path: Path, worst: int) -> Report:
    stream = EventStream(path)
    with Tables() as tables:
        try:
            tables.fill(stream)
        except OverflowError as error:
            raise TraceError(f"{path} is damaged: it has an id that does not fit in 64 bits") from error
        if not (len(tables.activity) or tables.threads):
            raise TraceError(
                f"{path} is not a profiler trace, or an empty one: it has no device activity or other events"
            )
        if not len(tables.activity):
            raise TraceError(
                f"{path} has no device activity, so there is no overlap to measure. "
                f"{_ACTIVITIES}, on a machine with a GPU."
            )
        if not tables.spans.rows:
            raise TraceError(
                f"{path} has no CPU operations, so nothing says what launched its kernels. {_ACTIVITIES}."
            )
        measurement = Measurement(tables, attribute(tables))
        collectives = measurement.collectives(worst)
        notes = measurement.notes()
        if left_out := stream.skipped + tables.untimed:
            notes.append(f"{left_out} events with a missing or malformed field were left out.")
        distributed = stream.metadata.get("distributedInfo")
        rank = distributed.get("rank") if isinstance(distributed, dict) else None
        return Report(
            trace=str(path),
            rank=rank if isinstance(rank, int) else None,
            duration_us=measurement.duration_us,
            collectives=collectives,
            total=measurement.total(),
            compute=measurement.compute(),
            notes=notes,
            timelines=measurement.timelines(collectives),
        )
