"""Threads that fill a deque, a list, a `SimpleQueue` or an attribute ahead of the loop.

Calls of those cannot be watched as a `Queue`'s are. So the source says what a running thread fills, and
whether other code waits for that. Code that only takes what happens to be there, to print it, drains it.
"""

import ast
import threading
from collections import deque
from collections.abc import Iterator
from functools import cache
from inspect import getattr_static
from queue import SimpleQueue
from types import FrameType
from typing import Any, NamedTuple

from closeranks._compat import cpython
from closeranks.state.discovery import syntax
from closeranks.state.discovery.background import background
from closeranks.state.discovery.scope import is_scripts_code, is_transient, transient_attributes

_FILLS = ("append", "appendleft", "extend", "put", "put_nowait")
_TAKES = ("get", "get_nowait", "pop", "popleft", "recv")
_WAITS = ("wait", "wait_for", "acquire")
_SHORT = ast.Break, ast.Continue, ast.Pass, ast.Return

Chain = list[tuple[str, Any]]
"""The names and the values along `self.buffer`, or the like."""


class _Site(NamedTuple):
    file: str
    around: list[ast.AST]
    """From the call or the attribute outwards."""
    names: list[str]
    verb: str
    """The method, or else "store" or "load"."""


def _names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Attribute):
        return (outer := _names(node.value)) and [*outer, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


@cache
def _sites(file: str) -> list[_Site]:
    sites = []
    for node in syntax.parents_in(file):
        if isinstance(node, ast.Call) and (names := _names(node.func))[1:] and names[-1] in _FILLS + _TAKES:
            sites.append(_Site(file, list(syntax.outwards(node, file)), names[:-1], names[-1]))
        elif isinstance(node, ast.Attribute) and (names := _names(node)):
            verb = type(node.ctx).__name__.lower()
            sites.append(_Site(file, list(syntax.outwards(node, file)), names, verb))
    return sites


@cache
def _sites_in(file: str, scope: ast.AST) -> list[_Site]:
    return [site for site in _sites(file) if site.around[-1] is scope and site.verb != "load"]


def _calls(node: ast.AST, *names: str) -> bool:
    called = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(getattr(each, "attr", getattr(each, "id", "")) in names for each in called)


def _asks_for_items(test: ast.AST, name: str, *, is_queue: bool) -> bool:
    """As in `while samples:`, `if len(samples) > 1:` and `while not lines.empty():`."""
    for node in ast.walk(test):
        if isinstance(node, ast.Or | ast.IsNot):
            return False
    calls = [_names(node.func)[-2:] for node in ast.walk(test) if isinstance(node, ast.Call)]
    if is_queue:
        return any([name, question] in calls for question in ("empty", "qsize", "poll"))
    is_taking = any([name, verb] in calls for verb in _TAKES)
    return not is_taking and any(_names(node)[-1:] == [name] for node in ast.walk(test))


def _gives_up(call: ast.Call, around: list[ast.AST]) -> bool:
    """Whether it waits for no more than a moment, and what catches that does not try again."""
    timeouts = [*call.args[1:], *(each.value for each in call.keywords if each.arg == "timeout")]
    seconds = [getattr(each, "value", None) for each in timeouts]
    if not all(isinstance(each, int | float) and each < 1 for each in seconds):
        return False
    for place, node in enumerate(around):
        for handler in node.handlers if isinstance(node, ast.Try) else ():
            if handler.type is None or _names(handler.type)[-1:] in (["Empty"], ["IndexError"]):
                is_retried = isinstance(around[place + 1], ast.While)
                return isinstance(handler.body[-1], (ast.Break, ast.Return) if is_retried else _SHORT)
    return False


@cache
def _is_drain(call: ast.AST, file: str) -> bool:
    """Whether the code goes on without an item if there is none."""
    if not isinstance(call, ast.Call) or len(names := _names(call.func)) < 2:
        return False
    around = list(syntax.outwards(call, file))
    loop = next((node for node in around if isinstance(node, syntax.LOOPS)), None)
    if isinstance(loop, ast.While) and _calls(loop, "sleep", *_WAITS):
        return False
    tests = [node.test for node in around if isinstance(node, ast.If | ast.IfExp | ast.While)]
    if isinstance(loop, ast.While):
        exits = [each for each in loop.body if isinstance(each, ast.If)]
        tests += [each.test for each in exits if isinstance(each.body[0], ast.Break | ast.Return)]
    elif loop is not None:
        tests.append(loop.iter if isinstance(loop, ast.For) else loop.generators[0].iter)
    is_queue = not names[-1].startswith("pop")
    return any(_asks_for_items(test, names[-2], is_queue=is_queue) for test in tests) or _gives_up(
        call, around
    )


def is_draining(frame: FrameType) -> bool:
    """Of a frame that is taking an item from a queue."""
    around = syntax.around(frame) if is_scripts_code(frame) else []
    return bool(around) and _is_drain(around[0], frame.f_code.co_filename)


def _resolved(names: list[str], frame: FrameType) -> Chain:
    """Empty if there is no such thing. No code of the script's runs."""
    value = cpython.read_locals(frame).get(names[0], frame.f_globals.get(names[0], _resolved))
    chain = [(names[0], value)]
    for name in names[1:]:
        chain.append((name, value := getattr_static(value, name, _resolved)))
    return [] if any(each is _resolved for _, each in chain) else chain


class _Use(NamedTuple):
    site: _Site
    chain: Chain
    is_repeated: bool


def _uses_by_thread() -> Iterator[list[_Use]]:
    """What the functions that each other thread is in do to containers and attributes."""
    for thread, stack in syntax.stacks().items():
        if thread is threading.main_thread():
            continue
        uses = []
        is_in_loop = False
        for frame in filter(is_scripts_code, reversed(stack)):
            around = syntax.around(frame)
            scope = next((node for node in around if isinstance(node, syntax.FUNCTIONS)), None)
            for site in _sites_in(frame.f_code.co_filename, scope) if scope else ():
                is_repeated = is_in_loop or any(isinstance(node, syntax.LOOPS) for node in site.around)
                if chain := _resolved(site.names, frame):
                    uses.append(_Use(site, chain, is_repeated))
            is_in_loop |= any(isinstance(node, syntax.LOOPS) for node in around)
        if uses:
            yield uses


def is_used_by_a_thread(container: Any) -> bool:
    return any(use.chain[-1][1] is container for uses in _uses_by_thread() for use in uses)


def _is_filling(use: _Use) -> bool:
    """An attribute is filled if the thread waits, for each item of something, until it has been taken."""
    if use.site.verb == "store":
        return any(isinstance(node, ast.For) and _calls(node, *_WAITS) for node in use.site.around)
    return (
        use.is_repeated
        and use.site.verb in _FILLS
        and isinstance(use.chain[-1][1], deque | list | SimpleQueue)
    )


def _is_marked(chain: Chain) -> bool:
    names = [name for name, _ in chain[1:]]
    return any(
        is_transient(value) or name in transient_attributes(value)
        for (_, value), name in zip(chain, [*names, ""], strict=True)
    )


def _is_taken(use: _Use, uses: list[_Use], frames: list[FrameType]) -> bool:
    """Whether code that the loop may run waits for it. That is told by its value, or else by its name."""
    name, value = use.chain[-1]
    threads = {each.site.around[-1] for each in uses}
    running = {around[-1]: (frame, around) for frame in frames if (around := syntax.around(frame))}
    is_slot = use.site.verb == "store"
    for file in {use.site.file, *(frame.f_code.co_filename for frame in frames)}:
        for site in _sites(file):
            scope = site.around[-1]
            if site.verb not in (("load",) if is_slot else _TAKES) or scope in threads:
                continue
            is_same = site.names[-1] == name
            if scope in running:
                frame, around = running[scope]
                chain = _resolved(site.names, frame)
                is_same = chain[-1][1] is value if chain and not is_slot else is_same
                is_same &= any(isinstance(node, syntax.LOOPS) and node in around for node in site.around)
            elif is_same:
                is_same = not (isinstance(scope, ast.Module) or _calls(scope, "join"))
            if is_same and (_calls(scope, *_WAITS) if is_slot else not _is_drain(site.around[0], file)):
                return True
    return False


class Search:
    """One that has been found stays so, since its thread may end while the loop has yet to take its items."""

    def __init__(self) -> None:
        self._has_threads = False
        self._seen: list[list[_Use]] = []
        self._decided: set[tuple[ast.AST, int]] = set()
        self._found: list[Chain] = []

    def loop_begins(self) -> None:
        self._seen = list(_uses_by_thread())
        self._has_threads = bool(self._seen)
        self._decided.clear()
        self._found = []

    def found(self, frames: list[FrameType]) -> list[Chain]:
        """`frames` are those of the main thread."""
        if not (self._has_threads or background.has_had_work):
            return []
        threads = [*self._seen, *_uses_by_thread()]
        self._seen = []
        filled = {id(use.chain[-1][1]) for uses in threads for use in uses if use.site.verb in _FILLS}
        for uses in threads:
            sources = [use.chain[-1][1] for use in uses if use.site.verb in _TAKES]
            if any(id(each) not in filled and not isinstance(each, dict) for each in sources):
                continue  # It answers requests.
            for use in filter(_is_filling, uses):
                chain = use.chain[:-1] if use.site.verb == "store" else use.chain
                key = use.site.around[0], id(chain[-1][1])
                if key not in self._decided and _is_taken(use, uses, list(filter(is_scripts_code, frames))):
                    self._found.append([*chain, *((name, None) for name, _ in use.chain[len(chain) :])])
                self._decided.add(key)
        return [chain for chain in self._found if not _is_marked(chain)]
