"""What the source says around a running frame. A frame without source is inside nothing."""

import ast
import linecache
import sys
import threading
from collections.abc import Iterator
from functools import cache
from traceback import walk_stack
from types import CodeType, FrameType

from closeranks.files.diversion import undiverted

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
LOOPS = ast.For, ast.While, ast.ListComp, ast.GeneratorExp


@cache
def parents_in(file: str) -> dict[ast.AST, ast.AST]:
    """Of every node."""
    try:
        with undiverted():
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def outwards(node: ast.AST, file: str) -> Iterator[ast.AST]:
    """The node and all that it is inside, up to its function or its module."""
    parents = parents_in(file)
    yield node
    while node in parents and not isinstance(node, FUNCTIONS):
        yield (node := parents[node])


@cache
def _around(file: str, code: CodeType, offset: int) -> list[ast.AST]:
    """An instruction is known by where its text ends."""
    _, line, _, column = list(code.co_positions())[max(offset, 0) // 2]
    if line is None or column is None:
        return []
    nodes = [
        node
        for node in parents_in(file)
        if isinstance(node, ast.stmt | ast.expr)
        and (node.lineno, node.col_offset) < (line, column) <= (node.end_lineno, node.end_col_offset)
    ]
    ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (line, column)]
    calls = [node for node in ending if isinstance(node, ast.Call)]
    loops = [node for node in ending if isinstance(node, LOOPS)]
    return list(outwards((calls or loops or nodes)[-1], file)) if nodes else []


def around(frame: FrameType) -> list[ast.AST]:
    """`outwards` from what the frame is doing."""
    return _around(frame.f_code.co_filename, frame.f_code, frame.f_lasti)


def stacks() -> dict[threading.Thread, list[FrameType]]:
    """Of the threads that are alive, from the innermost frame outwards."""
    tops = sys._current_frames()
    return {
        thread: [frame for frame, _ in walk_stack(tops[thread.ident])]
        for thread in threading.enumerate()
        if thread.ident in tops
    }


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
