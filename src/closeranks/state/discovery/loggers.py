"""How the script has set up `logging`. One that does so on first use must find it done in a newcomer too."""

import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from logging.handlers import MemoryHandler, RotatingFileHandler
from pathlib import Path
from typing import Any

from closeranks.state.discovery.roots import Root
from closeranks.state.discovery.scope import Reach, Scope

_STYLES = {"%": logging.PercentStyle, "{": logging.StrFormatStyle, "$": logging.StringTemplateStyle}
_SETTINGS = {"level": logging.NOTSET, "propagate": True}
_STREAMS = "stdout", "stderr"


def _is_known(handler: Any) -> bool:
    if type(handler) is MemoryHandler:
        return _is_known(handler.target)
    return type(handler) in (logging.FileHandler, RotatingFileHandler, logging.StreamHandler)


class Loggers(Root):
    """A library's own loggers, and handlers of other classes, are left alone."""

    def __init__(self, scope: Scope) -> None:
        super().__init__("loggers", "logging.")
        self._scope = scope

    def _loggers(self) -> Iterator[logging.Logger]:
        yield logging.root
        loggers = [
            (name.partition(".")[0], each) for name, each in logging.root.manager.loggerDict.copy().items()
        ]
        packages = {package for package, _ in loggers} & sys.modules.keys()
        libraries = {package for package in packages if self._scope.of_module(package) is not Reach.OWN}
        for package, logger in loggers:
            if package not in libraries and isinstance(logger, logging.Logger):
                yield logger

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for logger in self._loggers():
            parts = {
                name: now for name, usual in _SETTINGS.items() if (now := getattr(logger, name)) != usual
            }
            parts |= {f"handler{n}": each for n, each in enumerate(filter(_is_known, logger.handlers))}
            found |= {sys.intern(f"{logger.name}.{name}"): part for name, part in parts.items()}
        return found

    def write(self, values: dict[str, Any]) -> None:
        wanted: dict[str, dict[str, Any]] = {key.rpartition(".")[0]: {} for key in (*self.read(), *values)}
        for key, value in values.items():
            name, _, part = key.rpartition(".")
            wanted[name][part] = value
        for name, parts in wanted.items():
            logger = logging.getLogger(name)
            logger.setLevel(parts.get("level", logging.NOTSET))
            logger.propagate = parts.get("propagate", True)
            others = [each for each in logger.handlers if not _is_known(each)]
            logger.handlers = [*filter(_is_known, parts.values()), *others]


def has_begun(handler: logging.FileHandler) -> bool:
    """With `delay=True` and mode "w", it empties its file at the first line."""
    return handler.stream is not None or handler.mode != "w"


def set_begun(handler: Any, has_begun: bool) -> None:
    handler.mode = "a" if has_begun else "w"
    if not has_begun and handler.stream is not None:
        handler.stream.close()
        handler.stream = None


def of_handler(handler: Any) -> list[Any] | None:
    """What `handler_from` needs."""
    target: list[Any]
    if isinstance(handler, logging.FileHandler):
        sizes = [getattr(handler, name, 0) for name in ("maxBytes", "backupCount")]
        target = [handler.baseFilename, handler.encoding, *sizes]
    elif not (target := [name for name in _STREAMS if getattr(sys, name) is handler.stream][:1]):
        return None
    if (formatter := handler.formatter) is None:
        return [target, handler.level]
    kind = type(formatter)
    style = next(sign for sign, each in reversed(_STYLES.items()) if isinstance(formatter._style, each))
    attributes = {name: value for name, value in vars(formatter).items() if name != "_style"}
    return [target, handler.level, None if kind is logging.Formatter else kind, style, attributes]


def handler_from(kind: type, target: list[Any], level: int, *formatting: Any) -> logging.Handler:
    handler: logging.Handler
    if kind is logging.StreamHandler:
        handler = logging.StreamHandler(sys.stdout if target == ["stdout"] else sys.stderr)
    else:
        path, encoding, *sizes = target
        with suppress(OSError):  # Another host may lack it.
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        handler = kind(path, "a", *sizes * (kind is RotatingFileHandler), encoding=encoding, delay=True)
    handler.setLevel(level)
    if formatting:
        subclass, style, attributes = formatting
        handler.formatter = object.__new__(subclass or logging.Formatter)
        vars(handler.formatter).update(attributes, _style=_STYLES[style](attributes.get("_fmt")))
    return handler
