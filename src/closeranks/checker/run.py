"""One whole check: find the files, scan them, and hold the reads against the allowlist."""

import os
from collections.abc import Sequence
from pathlib import Path

from closeranks.checker import settings as configuration
from closeranks.checker.allowlist import Allowlist
from closeranks.checker.batches import scan_files
from closeranks.checker.model import Finding, Result, UnusableInputError
from closeranks.checker.modules import Modules
from closeranks.checker.removals import check_removals, release
from closeranks.checker.settings import DEFAULT_ALLOWLIST, Settings
from closeranks.checker.sources import absolute, python_files


def check(
    paths: Sequence[Path] = (),
    *,
    config: Path | None = None,
    allowlist: Path | None = None,
    update: bool = False,
    forbid_unwarned: bool = False,
    package_version: str | None = None,
    processes: int = 1,
) -> Result:
    """Check files and folders without importing them. Raises `UnusableInputError`.

    With `processes` above 1 a large check forks, so leave it at 1 in a process that has threads.
    """
    if package_version is not None and release(package_version) is None:
        raise UnusableInputError(f"{package_version!r} is not a version")
    targets, settings = _targets(paths, config)
    listed = _allowlist(allowlist, settings, must_exist=not update)
    result = Result()
    files = _files(targets, settings, result)
    rules = settings.rules()
    announcements = scan_files(list(files), rules, processes, result)
    check_removals(announcements, Modules(rules, set()), package_version, result)

    unreadable = [finding.path for finding in result.findings if finding.kind == "unreadable"]

    def covers(path: Path) -> bool:
        """Whether this check knows all the reads of `path`. Other files keep their entries."""
        if any(map(path.is_relative_to, unreadable)):
            return False
        gone = not path.exists() or settings.excludes(path)
        return path in files or (gone and any(map(path.is_relative_to, targets)))

    if update:
        result.notes.append(listed.update(result.reads, covers))
    else:
        result.findings += listed.compare(result.reads, covers)
    if forbid_unwarned or settings.table.forbid_unwarned:
        _forbid_unwarned(result)
    result.reads.sort()
    result.findings.sort()
    return result


def _targets(paths: Sequence[Path], config: Path | None) -> tuple[list[Path], Settings]:
    targets = [absolute(path) for path in paths]
    start = Path(os.path.commonpath(targets)) if targets else Path.cwd().resolve()
    settings = configuration.load(start if os.path.isdir(start) else start.parent, config)  # noqa: PTH112
    targets = targets or [absolute(settings.root / path) for path in settings.table.paths] or [start]
    for target in targets:
        if not os.path.lexists(target):
            raise UnusableInputError(f"{target} does not exist")
    return targets, settings


def _allowlist(given: Path | None, settings: Settings, must_exist: bool) -> Allowlist:
    path = absolute(given or settings.root / settings.table.allowlist)
    if must_exist and (given or settings.table.allowlist != DEFAULT_ALLOWLIST) and not path.exists():
        raise UnusableInputError(f"the allowlist {path} does not exist. Make it with --update")
    return Allowlist(path)


def _files(targets: list[Path], settings: Settings, result: Result) -> dict[Path, None]:
    files: dict[Path, None] = {}
    refused: list[OSError] = []
    for target in targets:
        if target.is_dir():
            files.update(dict.fromkeys(python_files(target, settings.excludes, refused)))
        elif not settings.excludes(target):
            files[target] = None
    for error in refused:
        message = f"cannot be listed: {error.strerror}"
        result.findings.append(Finding(Path(error.filename), 1, 1, "unreadable", message))
    # A hook may be handed only excluded files, and that is no mistake.
    if not files and not refused and not all(map(settings.excludes, targets)):
        raise UnusableInputError(f"no Python files in {', '.join(map(str, targets))}")
    return files


def _forbid_unwarned(result: Result) -> None:
    reported = {(finding.path, finding.line, finding.column) for finding in result.findings}
    for read in result.reads:
        if not read.warned and (read.path, read.line, read.column) not in reported:
            message = f"{read.accessor} in {read.scope} is unwarned, which this project never allows"
            result.findings.append(Finding(read.path, read.line, read.column, "unwarned", message))
