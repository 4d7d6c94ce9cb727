"""Scans many files, in several processes when that pays."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, repeat
from pathlib import Path

from closeranks._util.collector import paused_collector
from closeranks.checker.model import Announcement, Finding, Result
from closeranks.checker.modules import Modules
from closeranks.checker.reads import Scanner
from closeranks.checker.rules import Rules
from closeranks.checker.sources import SourceError

SMALLEST_BATCH = 400_000  # bytes of source


def scan_files(files: list[Path], rules: Rules, processes: int, result: Result) -> list[Announcement]:
    """Add the reads of `files` to `result`, and a finding for each file that cannot be checked."""
    batches = _batches(files, processes)
    if len(batches) > 1:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        with ProcessPoolExecutor(len(batches), get_context("fork")) as pool:
            parts = list(pool.map(_scan, batches, repeat(rules)))
    else:
        parts = [_scan(files, rules)]
    for part, _ in parts:
        result.files += part.files
        result.reads += part.reads
        result.findings += part.findings
    return [announcement for _, announcements in parts for announcement in announcements]


def _batches(files: list[Path], most: int) -> list[list[Path]]:
    """Runs of about equal size. Neighbours stay together, since they import each other."""
    ends = list(accumulate(path.stat().st_size if os.path.isfile(path) else 0 for path in files))  # noqa: PTH113
    total = ends[-1] + 1 if ends else 1
    batches: list[list[Path]] = [[] for _ in range(max(min(most, total // SMALLEST_BATCH), 1))]
    for path, end in zip(files, ends, strict=True):
        batches[end * len(batches) // total].append(path)
    return batches


def _scan(files: list[Path], rules: Rules) -> tuple[Result, list[Announcement]]:
    modules = Modules(rules, set(files))
    scanner, result = Scanner(modules), Result()
    announcements: list[Announcement] = []
    pending = dict.fromkeys(files)
    with _room_for_trees():
        while pending:
            # Files that were parsed to follow an import go first, so that few trees are held at once.
            path = next(iter(modules.waiting or pending))
            del pending[path]
            try:
                reads, announced = scanner.scan(path, modules.take(path))
            except SourceError as error:
                result.findings.append(Finding(path, error.line, error.column, "unreadable", str(error)))
            except RecursionError:
                result.findings.append(Finding(path, 1, 1, "unreadable", "nested too deeply to check"))
            else:
                result.files += 1
                result.reads += reads
                announcements += announced
    return result, announcements


@contextmanager
def _room_for_trees() -> Iterator[None]:
    """Syntax trees are deep, and so many small objects that automatic collection would dominate."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 4000))
    try:
        with paused_collector():
            yield
    finally:
        sys.setrecursionlimit(limit)
