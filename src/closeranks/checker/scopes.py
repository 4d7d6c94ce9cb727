"""Python's scopes, and what is known at one point on a path through them."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from closeranks.checker.values import NOTHING, UNKNOWN, Name, Values

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Bindings: TypeAlias = dict[str, Values]


@dataclass(slots=True)
class State:
    """`warned`: a fallback warning ran on every path to here. `live`: some path gets here at all."""

    bindings: Bindings = field(default_factory=dict)
    warned: bool = False
    live: bool = True

    def copy(self) -> "State":
        return State(self.bindings.copy(), self.warned, self.live)


def join(*states: State) -> State:
    """The state where several paths meet. A name may stand for whatever it does on any of them."""
    first, *others = [state for state in states if state.live] or states
    joined = first.copy()
    for state in others:
        joined.warned &= state.warned
        if state.bindings != joined.bindings:
            merge(joined.bindings, state.bindings)
    return joined


def merge(into: Bindings, other: Bindings) -> None:
    for name, values in other.items():
        known = into.get(name)
        if known is not values:
            into[name] = values if known is None else known | values


@dataclass(eq=False)
class Scope:
    """A module, class or function while it is walked, and afterwards for the functions inside it."""

    kind: Literal["module", "class", "function"]
    label: str
    name: Name
    parent: "Scope | None" = None
    state: State = field(default_factory=State)
    locals: set[str] = field(default_factory=set)
    declared: dict[str, Literal["global", "nonlocal"]] = field(default_factory=dict)
    exits: list[State] = field(default_factory=list)
    # What the names of the enclosing scope stood for where that scope called this function.
    at_calls: Bindings = field(default_factory=dict)

    def child(self, kind: Literal["class", "function"], name: str) -> "Scope":
        label = name if self.kind == "module" else f"{self.label}.{name}"
        return Scope(kind, label, self.name.dot(name), self)

    def owner_of(self, name: str) -> "Scope":
        """The scope that holds the variable which `name` means here."""
        if self.parent is None:
            return self
        declared = self.declared.get(name)
        if declared is None and (name in self.state.bindings or name in self.locals):
            return self
        outer = self.parent
        while outer.parent is not None and (outer.kind == "class" or declared == "global"):
            outer = outer.parent
        return outer.owner_of(name)

    def outer_values(self, name: str, owner: "Scope") -> Values | None:
        """What the variable `name` of the enclosing scope `owner` may be while this one runs."""
        values = owner.state.bindings.get(name)
        scope = self
        while scope.parent is not None and scope.parent is not owner:
            scope = scope.parent
        if name in scope.at_calls:
            return scope.at_calls[name] | (values or NOTHING)
        return UNKNOWN if values is None and name in owner.locals else values


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    starred = [argument for argument in (arguments.vararg, arguments.kwarg) if argument]
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *starred]


def assigned_names(body: Iterable[ast.AST]) -> Iterator[str]:
    """The names that statements bind, which are local throughout their function."""
    pending = list(body)
    while pending:
        match node := pending.pop():
            case ast.Assign() | ast.Delete():
                yield from _target_names(node.targets)
            case ast.Expr() | ast.Return() | ast.Assert():
                pass
            case ast.If() | ast.While():
                pending += node.body + node.orelse
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Import() | ast.ImportFrom():
                yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
            case ast.AnnAssign() | ast.AugAssign():
                yield from _target_names([node.target])
            case ast.For() | ast.AsyncFor():
                yield from _target_names([node.target])
                pending += node.body + node.orelse
            case ast.With() | ast.AsyncWith():
                yield from _target_names(item.optional_vars for item in node.items if item.optional_vars)
                pending += node.body
            case _:
                for block in ("body", "orelse", "handlers", "finalbody", "cases"):
                    pending += getattr(node, block, ())


def _target_names(targets: Iterable[ast.expr]) -> Iterator[str]:
    for target in targets:
        if isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, ast.Tuple | ast.List):
            yield from _target_names(target.elts)
        elif isinstance(target, ast.Starred):
            yield from _target_names([target.value])
