"""What the walk through a file reports to, and asks of, its surroundings."""

import ast
from dataclasses import dataclass

from closeranks.checker.scopes import Scope
from closeranks.checker.values import Name, Text, Values


@dataclass(slots=True)
class Call:
    node: ast.Call
    callee: Values
    positional: list[Values]
    keywords: dict[str, Values]
    spread: bool  # `*args` or `**kwargs` may hold more

    def argument(self, position: int | None, keyword: str) -> Values | None:
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(keyword)


class Observer:
    """Ignores everything, which is enough to learn the names that a module binds."""

    def loaded(self, node: ast.expr, values: Values, scope: Scope) -> Values:
        """A name or attribute was evaluated. Returns what it stands for from here on."""
        return values

    def escaped(self, node: ast.expr, values: Values, scope: Scope) -> None:
        """A value went where the walk cannot follow it."""

    def called(self, call: Call, scope: Scope) -> bool:
        """A call was made. Returns whether it emits a fallback warning."""
        return False

    def matters(self, name: Name) -> bool:
        """Whether `name` is an accessor or a warning, or leads to one."""
        return False

    def texts(self, values: Values) -> list[str]:
        return [value.text for value in values if isinstance(value, Text)]
