"""The `[tool.closeranks.check]` table of pyproject.toml."""

import re
import tomllib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import msgspec

from closeranks.checker.model import UnusableInputError
from closeranks.checker.rules import Rule, Rules
from closeranks.checker.sources import read_text

DEFAULT_ALLOWLIST = "closeranks-allowlist.txt"


class Accessor(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    keyword: str | None = None
    position: Annotated[int, msgspec.Meta(ge=0)] | None = None
    warned: bool = False


class Table(msgspec.Struct, forbid_unknown_fields=True, rename="kebab"):
    paths: list[str] = []
    exclude: list[str] = []
    allowlist: str = DEFAULT_ALLOWLIST
    accessors: list[str | Accessor] = []
    warnings: list[str] = []
    ignore: list[str] = []
    forbid_unwarned: bool = False


class Settings:
    """A project's settings. The paths in them start from `root`, the folder of its pyproject.toml."""

    def __init__(self, root: Path, table: Table):
        self.root, self.table = root, table

    def rules(self) -> Rules:
        accessors = [Accessor(item) if isinstance(item, str) else item for item in self.table.accessors]
        for name in (*(accessor.name for accessor in accessors), *self.table.warnings, *self.table.ignore):
            if not re.fullmatch(r"[\w*?]+(\.[\w*?]+)+", name):
                raise UnusableInputError(
                    f"[tool.closeranks.check]: {name!r} is not a full dotted name such as 'pkg.state.get_*'"
                )
        extra = [
            Rule(a.name, a.keyword or (None if a.position is None else "group"), a.position, a.warned)
            for a in accessors
        ]
        return Rules(extra, self.table.warnings, self.table.ignore)

    def excludes(self, path: Path) -> bool:
        """A pattern with no slash matches a name at any depth; one with a slash starts from the root."""
        if not self.table.exclude or not path.is_relative_to(self.root):
            return False
        parts = path.relative_to(self.root).parts
        starts = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
        patterns = (pattern.rstrip("/") for pattern in self.table.exclude)
        return any(
            fnmatchcase(candidate, pattern.removeprefix("./"))
            for pattern in patterns
            for candidate in (starts if "/" in pattern else parts)
        )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UnusableInputError(f"{path} is not valid TOML: {error}") from error


def lookup(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def projects_above(start: Path) -> Iterable[Path]:
    """Each pyproject.toml at or above `start`, nearest first, up to a repository's or an install's top."""
    for folder in (start, *start.parents):
        if folder.name in ("site-packages", "dist-packages"):
            return
        if (folder / "pyproject.toml").is_file():
            yield folder / "pyproject.toml"
        if (folder / ".git").exists():
            return


def load(start: Path, config: Path | None = None) -> Settings:
    """Read `config`, or else the nearest pyproject.toml above the folder `start` that has our table."""
    candidates = [config.resolve()] if config else list(projects_above(start))
    for path in candidates:
        ours = lookup(read_toml(path), "tool", "closeranks")
        if ours is None:
            continue
        if not isinstance(ours, dict) or ours.keys() - {"check"}:
            raise UnusableInputError(f"{path}: the settings belong in the table [tool.closeranks.check]")
        try:
            return Settings(path.parent, msgspec.convert(ours.get("check", {}), Table))
        except msgspec.ValidationError as error:
            keys = ", ".join(Table.__struct_encode_fields__)
            raise UnusableInputError(f"{path}: [tool.closeranks.check]: {error}. Its keys: {keys}") from error
    return Settings(candidates[0].parent if candidates else Path.cwd().resolve(), Table())
