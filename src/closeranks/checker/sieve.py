"""Tells from a function's text that walking it would find nothing, as for nine functions in ten.

It errs only towards walking: a word in a comment or a string counts like any other.
"""

import re
from collections.abc import Callable, Iterable

from closeranks.checker.rules import MPU_GROUPS
from closeranks.checker.scopes import Function, Scope
from closeranks.checker.values import NOTHING, Name, Partial, names

# Whatever brings in a name that the module's top level does not show.
_ALWAYS = ("import ", "import\t", "import(", "import\\", "__import__", MPU_GROUPS.rpartition(".")[2])
_SEPARATORS = bytes(byte if re.match(rb"[\w.\x80-\xff]", bytes([byte])) else 32 for byte in range(256))


class Sieve:
    """For one walk of one file. `words` are names that matter wherever they stand, even after a dot."""

    def __init__(self, lines: list[str], words: Iterable[str], leads_on: Callable[[Name], bool]):
        self._lines, self._leads_on = lines, leads_on
        self._words = (*_ALWAYS, *words)
        self._inert: set[bytes] = set()

    def passes(self, node: Function, scope: Scope) -> bool:
        """Whether the function has to be walked."""
        module = scope
        while module.parent is not None:
            module = module.parent
            if module.kind == "function" or scope.at_calls or module.at_calls:
                return True
        if any(self._leads_on(name) for values in scope.state.bindings.values() for name in names(values)):
            return True  # through a default, or a base class of `self`
        text = "\n".join(self._lines[node.lineno - 1 : node.end_lineno])
        if any(word in text for word in self._words):
            return True
        for chain in set(text.encode().translate(_SEPARATORS).split()) - self._inert:
            head, dot, rest = chain.decode().partition(".")
            values = module.state.bindings.get(head, NOTHING)
            if values and (
                any(isinstance(value, Partial) for value in values)
                or any(
                    self._leads_on(Name(f"{n.dotted}{dot}{rest}".rstrip("."), n.root)) for n in names(values)
                )
            ):
                return True
            self._inert.add(chain)
        return False
