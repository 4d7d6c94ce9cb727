"""Fallbacks that have outlived the version in which their warning says they go."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.version import InvalidVersion, Version

from closeranks.checker.model import Announcement, Finding, Result
from closeranks.checker.modules import Modules
from closeranks.checker.settings import lookup, projects_above, read_toml
from closeranks.checker.sources import read_text
from closeranks.checker.values import DYNAMIC, Name, Text

_ASSIGNMENT = re.compile(
    r"""^(?:__version__|VERSION|version)\s*(?::.*?)?=\s*["']([^"']+)["']""", re.MULTILINE
)


def release(text: str) -> Version | None:
    """The version without its suffix, since 2.0rc1 has reached 2.0. None if `text` is no version."""
    try:
        return Version(Version(text).base_version)
    except InvalidVersion:
        return None


def check_removals(
    announcements: Iterable[Announcement], modules: Modules, given: str | None, result: Result
) -> None:
    """Add a finding for each announced version that the file's package has reached."""
    for item in sorted(set(announcements)):
        due = release(item.version)
        current = given or next(filter(release, _versions(item.path, modules)), None)
        reached = release(current or "")
        if due is None:
            message = f"{item.version!r} is announced for removal, and is not a version"
        elif reached is None:
            result.notes.append(
                f"{item.path}:{item.line}: the removal in {item.version} was not checked, since the "
                "package's version was not found. Give it with --package-version."
            )
            continue
        elif reached >= due:
            message = (
                f"this fallback was announced for removal in {item.version}; the package is at {current}"
            )
        else:
            continue
        result.findings.append(Finding(item.path, item.line, item.column, "removal-due", message))


def _versions(path: Path, modules: Modules) -> Iterator[str]:
    """Candidates for the version of the package that holds `path`, the best first."""
    module = modules.layout.name_of(path)
    for project in projects_above(path.parent):
        document = read_toml(project)
        for keys in (("project", "version"), ("tool", "poetry", "version")):
            if isinstance(version := lookup(document, *keys), str):
                yield version
        dynamic = lookup(document, "tool", "setuptools", "dynamic", "version")
        if isinstance(attribute := lookup(dynamic, "attr"), str):
            yield from _constants(modules.layout.imported(attribute, module), modules)
        for name in (lookup(document, "tool", "hatch", "version", "path"), lookup(dynamic, "file")):
            if isinstance(name, str) and (project.parent / name).is_file():
                text = read_text(project.parent / name)
                yield from _ASSIGNMENT.findall(text) or [text.strip()]
        if "project" in document:
            break
    parts = module.dotted.split(".")
    for length in range(1, len(parts) + 1):
        yield from _constants(Name(".".join([*parts[:length], "__version__"]), module.root), modules)


def _constants(name: Name, modules: Modules) -> list[str]:
    return sorted(v.text for v in modules.targets(name) if isinstance(v, Text) and DYNAMIC not in v.text)
