"""What a check finds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["new", "lost-warning", "unwarned", "stale", "removal-due", "unreadable"]


class UnusableInputError(Exception):
    """A path, the settings or the allowlist cannot be used, so nothing was checked."""


@dataclass(frozen=True, order=True)
class Read:
    """One read of global group state. Lines and columns count characters from 1."""

    path: Path
    line: int
    column: int
    scope: str
    accessor: str
    warned: bool


@dataclass(frozen=True, order=True)
class Announcement:
    """A fallback warning that names the version in which its fallback goes away."""

    path: Path
    line: int
    column: int
    version: str


@dataclass(frozen=True, order=True)
class Finding:
    """A reason why the check fails."""

    path: Path
    line: int
    column: int
    kind: Kind
    message: str


@dataclass
class Result:
    files: int = 0
    reads: list[Read] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        if any(finding.kind == "unreadable" for finding in self.findings):
            return 2
        return 1 if self.findings else 0
