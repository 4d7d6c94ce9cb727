"""The `--html FILE` option."""

from pathlib import Path

import typer


def check_target(path: Path | None) -> Path | None:
    """`--html dumps/*` hands the option the first dump, so a file that is not a page is never replaced."""
    if path is None or path.suffix.lower() in (".html", ".htm"):
        return path
    try:
        if not path.is_file():
            return path
        with path.open("rb") as file:
            head = file.read(64).lstrip().lower()
    except OSError as error:
        raise typer.BadParameter(f"{error.strerror}: {str(path)!r}") from None
    if head and not head.startswith((b"<!doctype html", b"<html")):
        raise typer.BadParameter(f"the page would overwrite {str(path)!r}. Name a file such as report.html.")
    return path


def write(path: Path, page: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
