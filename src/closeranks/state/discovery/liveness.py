"""Whether a frame may read a variable before it next assigns it, from its bytecode.

A variable that is sure to be assigned first, such as a step's logits, need not be copied if it is large.
Every doubt counts as a read.
"""

import dis
from bisect import bisect_right
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_BY_NAME = frozenset({"locals", "globals", "vars", "eval", "exec"})
_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_COMPREHENSIONS = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"})
_JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)
_ALWAYS_JUMP = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_ENDS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_STORES = frozenset({"STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL", "STORE_FAST_STORE_FAST"})
_OF_VARIABLES = ("FAST", "NAME", "DEREF", "GLOBAL")


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


@lru_cache(maxsize=64)
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _reads_by_name(code: CodeType) -> bool:
    """As `locals()` and `eval` do. `model.eval()` and `vars(args)` do not."""
    if not _BY_NAME.intersection(code.co_names):
        return False
    instructions = [each for each in instructions_of(code) if each.opname != "PUSH_NULL"]
    for one, following in pairwise(instructions):
        has_argument = one.argval == "vars" and following.opname not in ("PRECALL", "CALL")
        if one.opname in _GLOBAL_LOADS and one.argval in _BY_NAME and not has_argument:
            return True
    return False


class _Use(Enum):
    NONE = auto()
    READ = auto()
    STORE = auto()


class Position(Enum):
    """Where a frame stands, with respect to its innermost loop."""

    OUTSIDE = auto()
    AT_HEAD = auto()
    """It asks an iterator for the next item, in a `for` or a `yield from`."""
    IN_FOR = auto()
    IN_WHILE = auto()


class _Flow:
    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = instructions_of(code)
        self.offsets = [instruction.offset for instruction in self.instructions]
        self.next = [self._successors(index) for index in range(len(self.instructions))]
        self.handlers: dict[int, int] = {}
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            handler = self.index_at(entry.target)
            # `with step:` absorbs only a fault, and then the step runs again.
            if "WITH_EXCEPT_START" not in [each.opname for each in self.instructions[handler : handler + 2]]:
                covered = range(self.index_at(entry.start), self.index_at(entry.end - 1) + 1)
                self.handlers |= dict.fromkeys(covered, handler)
        self.is_module = code.co_name == "<module>"
        inner = list(nested_code(code))
        self.is_open = any(map(_reads_by_name, [code, *inner] if self.is_module else [code]))
        functions = [each for each in inner if each.co_name not in _COMPREHENSIONS]
        self.shared = set(code.co_freevars).union(*map(self._outer_names, functions))

    def _outer_names(self, inner: CodeType) -> set[str]:
        """Those of this code's variables that the inner code may read."""
        if not self.is_module:
            return set(inner.co_freevars)
        instructions = (each for code in (inner, *nested_code(inner)) for each in instructions_of(code))
        return {each.argval for each in instructions if each.opname in _GLOBAL_LOADS}

    def _use(self, index: int, name: str) -> _Use:
        instruction = self.instructions[index]
        if isinstance(instruction.argval, CodeType):  # A comprehension runs where it stands.
            return _Use.READ if name in self._outer_names(instruction.argval) else _Use.NONE
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if not any(part in instruction.opname for part in _OF_VARIABLES) or name not in names:
            return _Use.NONE
        is_store = instruction.opname == "STORE_FAST_LOAD_FAST" and names[0] == name
        return _Use.STORE if is_store or instruction.opname in _STORES else _Use.READ

    def index_at(self, offset: int) -> int:
        return bisect_right(self.offsets, offset) - 1

    def _successors(self, index: int) -> list[int]:
        """The next instruction comes first."""
        instruction = self.instructions[index]
        goes_on = instruction.opname not in _ALWAYS_JUMP | _ENDS and index + 1 < len(self.instructions)
        following = [index + 1] if goes_on else []
        return [*following, self.index_at(instruction.argval)] if instruction.opcode in _JUMPS else following

    def reads(self, name: str, starts: list[int]) -> bool:
        if self.is_open or name in self.shared:
            return True
        seen = set(starts)
        while starts:
            index = starts.pop()
            use = self._use(index, name)
            if use is _Use.READ:
                return True
            if use is _Use.STORE:
                continue
            following = [*self.next[index], *([self.handlers[index]] if index in self.handlers else [])]
            starts += [each for each in following if each not in seen]
            seen.update(following)
        return False


_flow = lru_cache(maxsize=64)(_Flow)


def study(code: CodeType) -> None:
    """So that the first question about it is quick."""
    _flow(code)


@lru_cache(maxsize=4096)
def may_read(code: CodeType, offset: int, name: str, *, loop_ends: bool) -> bool:
    """For a frame that stands at `offset`. At the head of a loop, `loop_ends` says which way it goes."""
    flow = _flow(code)
    index = flow.index_at(offset)
    following = flow.next[index]
    if flow.instructions[index].opname == "FOR_ITER":
        following = following[1:] if loop_ends else following[:1]
    return flow.reads(name, list(following))


@lru_cache(maxsize=256)
def position_of(code: CodeType, offset: int) -> Position:
    flow = _flow(code)
    index = flow.index_at(offset)
    names = [instruction.opname for instruction in flow.instructions]
    if names[index] in ("FOR_ITER", "SEND"):
        return Position.AT_HEAD
    # The test of a `while` is compiled twice, and the first copy stands before the loop.
    place = flow.instructions[index].positions
    twins = [each for each in range(index, len(names)) if flow.instructions[each].positions == place]
    index = max(each for each in twins if names[each] == names[index])
    heads = [head for head in range(index) if names[head] == "FOR_ITER" and flow.next[head][-1] > index]
    innermost = max(heads, default=-1)
    end = flow.next[innermost][-1] if heads else len(names)
    # A jump back to a place inside the innermost `for` closes a `while`.
    jumps = [flow.next[each][-1] for each in range(index, end) if "JUMP_BACKWARD" in names[each]]
    if any(innermost < target <= index for target in jumps):
        return Position.IN_WHILE
    return Position.IN_FOR if heads else Position.OUTSIDE
