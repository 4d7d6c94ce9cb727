"""Evaluates expressions to the things that they may stand for, in Python's order of evaluation."""

import ast
import builtins
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from closeranks.checker.observer import Call, Observer
from closeranks.checker.rules import MPU_GROUPS
from closeranks.checker.scopes import Function, Scope, join, merge
from closeranks.checker.sources import Layout
from closeranks.checker.values import (
    DYNAMIC,
    NONE,
    NOTHING,
    UNKNOWN,
    Name,
    Partial,
    Text,
    Value,
    Values,
    attribute,
    concatenate,
    names,
    one,
    union,
)

_RESULT = "()"
_BUILTINS = frozenset(dir(builtins))
_MPU_METHOD = MPU_GROUPS.rpartition(".")[2]


class Imports(Protocol):
    layout: Layout

    def starred(self, module: Name, name: str) -> Values:
        """What `from module import *` binds to `name`; empty if it binds nothing."""


class Expressions:
    """The half of the walk that handles names and expressions.

    `late` holds what is bound from afar (`global`, `self.x = ...`, a function's result) by its owner
    and name. Such a binding holds everywhere in the file, so the caller walks again while it grows.
    """

    def __init__(self, module: Name, is_package: bool, imports: Imports, observer: Observer):
        self.module, self.is_package = module, is_package
        self.imports, self.observer = imports, observer
        self.scope = Scope("module", "<module>", module)
        self.stars: list[Name] = []
        self.late: dict[tuple[Name, str], Values] = {}
        self.late_used: set[tuple[Name, str]] = set()
        self.functions: dict[Name, list[Scope]] = {}
        self.deferred: deque[tuple[Function, Scope]] = deque()
        self._function_scopes: dict[Function, Scope] = {}

    def value(self, node: ast.expr) -> Values:
        """Evaluate an expression whose result the caller keeps track of."""
        return self._HANDLERS.get(type(node), Expressions._other)(self, node)

    def use(self, node: ast.expr) -> Values:
        """Evaluate an expression whose result goes out of sight."""
        values = self._HANDLERS.get(type(node), Expressions._other)(self, node)
        if values is not UNKNOWN and type(node) is not ast.Constant:
            self.observer.escaped(node, values, self.scope)
        return values

    def items(self, node: ast.expr) -> Values:
        """What iterating over an expression gives."""
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return union(map(self.value, node.elts)) or UNKNOWN
        self.use(node)
        return UNKNOWN

    def bind(self, name: str, values: Values) -> None:
        scope = self.scope
        scope.state.bindings[name] = values
        if name in scope.declared:
            self.bind_late(scope.owner_of(name).name, name, values)
        elif scope.kind == "class":
            self.bind_late(scope.name, name, values)

    def bind_late(self, owner: Name, name: str, values: Values) -> None:
        kept = frozenset(
            value
            for value in values
            if isinstance(value, Name | Partial)
            and self.observer.matters(value if isinstance(value, Name) else value.function)
        )
        if kept:
            self.late[owner, name] = self.late.get((owner, name), NOTHING) | kept

    def bind_result(self, values: Values) -> None:
        self.bind_late(self.scope.name, _RESULT, values)

    def assign(self, target: ast.expr, values: Values) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, values)
        elif isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self.assign(element, UNKNOWN)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, UNKNOWN)
        elif isinstance(target, ast.Attribute):
            for owner in names(self.value(target.value)):
                self.bind_late(owner, target.attr, values)
        else:
            self._other(target)

    def define(self, node: Function, name: str) -> Scope:
        """Evaluate a function's defaults now, and put its body off until the enclosing scope is done."""
        scope = self._function_scopes.get(node)
        if scope is None:
            scope = self._function_scopes[node] = self.scope.child("function", name)
            self.functions.setdefault(scope.name, []).append(scope)
            self.deferred.append((node, scope))
        arguments, bindings = node.args, scope.state.bindings
        positional = [*arguments.posonlyargs, *arguments.args]
        for parameter, default in (
            *zip(positional[len(positional) - len(arguments.defaults) :], arguments.defaults, strict=True),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ):
            if default is not None and (type(default) is not ast.Constant or type(default.value) is str):
                bindings[parameter.arg] = UNKNOWN | self.value(default)
        return scope

    def _other(self, node: ast.expr) -> Values:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.use(child)
        return UNKNOWN

    def _constant(self, node: ast.Constant) -> Values:
        if type(node.value) is str:
            return frozenset((Text(node.value),))
        return NONE if node.value is None else UNKNOWN

    def _name(self, node: ast.Name) -> Values:
        scope, name = self.scope, node.id
        values = scope.state.bindings.get(name)
        if values is None or self.late:
            owner = scope.owner_of(name)
            if values is None:
                values = self._outer(name, owner)
            values = self._with_late(values, [owner.name], name)
        return values if values is UNKNOWN else self.observer.loaded(node, values, scope)

    def _outer(self, name: str, owner: Scope) -> Values:
        values = self.scope.outer_values(name, owner)
        if values is not None:
            return UNKNOWN if values == NONE else values  # it may have been set since
        if name in _BUILTINS and name not in ("__name__", "__package__"):
            return one(Name(f"builtins.{name}")) if name in ("getattr", "__import__") else UNKNOWN
        if name == "__name__":
            return one(Text(self.module.dotted))
        if name == "__package__":
            return one(Text(Layout.relative(self.module, self.is_package, 1, None).dotted))
        return union(self.imports.starred(star, name) for star in self.stars) or UNKNOWN

    def _with_late(self, values: Values, owners: list[Name], name: str) -> Values:
        for owner in owners:
            if (owner, name) in self.late:
                self.late_used.add((owner, name))
                values = values | self.late[owner, name]
        return values

    def _attribute(self, node: ast.Attribute) -> Values:
        return self._member(node, self.use(node.value), node.attr)

    def _member(self, node: ast.expr, owners: Values, name: str) -> Values:
        if name == _MPU_METHOD and not any(owner.dot(name) in self.functions for owner in names(owners)):
            return one(Name(MPU_GROUPS))  # distinctive enough to count on subclasses and instances too
        if owners is UNKNOWN:
            return UNKNOWN
        values = attribute(owners, name)
        if self.late:
            values = self._with_late(values, names(owners), name)
        return self.observer.loaded(node, values, self.scope)

    def _subscript(self, node: ast.Subscript) -> Values:
        container, key = self.use(node.value), self.use(node.slice)
        return self._modules(key) if Name("sys.modules") in container else UNKNOWN

    def _conditional(self, node: ast.IfExp) -> Values:
        self.use(node.test)
        before = self.scope.state.copy()
        values = self.value(node.body)
        taken, self.scope.state = self.scope.state, before
        values |= self.value(node.orelse)
        self.scope.state = join(taken, self.scope.state)
        return values

    def _short_circuit(self, node: ast.BoolOp) -> Values:
        values = self.value(node.values[0])
        before = self.scope.state.copy()
        values |= union(map(self.value, node.values[1:]))
        self.scope.state = join(before, self.scope.state)
        return values

    def _walrus(self, node: ast.NamedExpr) -> Values:
        values = self.value(node.value)
        self.assign(node.target, values)
        return values

    def _format(self, node: ast.JoinedStr) -> Values:
        parts = [self.use(p.value if isinstance(p, ast.FormattedValue) else p) for p in node.values]
        for part in node.values:
            if isinstance(part, ast.FormattedValue) and part.format_spec:
                self.use(part.format_spec)
        return concatenate(map(self.observer.texts, parts))

    def _operator(self, node: ast.BinOp) -> Values:
        sides = self.use(node.left), self.use(node.right)
        if isinstance(node.op, ast.Add) and any(type(value) is Text for side in sides for value in side):
            return concatenate(map(self.observer.texts, sides))
        return UNKNOWN

    def _lambda(self, node: ast.Lambda) -> Values:
        scope = self.define(node, "<lambda>")
        if self.scope.kind != "class":
            merge(scope.at_calls, self.scope.state.bindings)  # a comprehension's variables end with it
        return UNKNOWN

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Values:
        first = self.items(node.generators[0].iter)
        before = self.scope.state.copy()
        own: set[str] = set()
        for generator in node.generators:
            values = first if generator is node.generators[0] else self.items(generator.iter)
            for target in ast.walk(generator.target):
                if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                    own.add(target.id)
                    self.scope.state.bindings[target.id] = values if target is generator.target else UNKNOWN
            for condition in generator.ifs:
                self.use(condition)
        for element in (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,):
            self.use(element)
        for name in own:
            del self.scope.state.bindings[name]
        self.scope.state = join(before, self.scope.state)
        return UNKNOWN

    def _call(self, node: ast.Call) -> Values:
        callee = self.value(node.func)
        is_partial = Name("functools.partial") in callee
        call = Call(node, callee, [], {}, spread=False)
        for argument in node.args:
            values = self.value(argument) if is_partial and argument is node.args[0] else self.use(argument)
            call.spread |= isinstance(argument, ast.Starred)
            if not call.spread:
                call.positional.append(values)
        for keyword in node.keywords:
            values = self.use(keyword.value)
            call.spread |= keyword.arg is None
            call.keywords[keyword.arg or "**"] = values
        if callee is UNKNOWN:
            return UNKNOWN
        if self.observer.called(call, self.scope):
            self.scope.state.warned = True
        return union([self._result(function, call) for function in names(callee)]) - UNKNOWN or UNKNOWN

    def _result(self, function: Name, call: Call) -> Values:
        for scope in self.functions.get(function, ()):
            if scope.parent is self.scope:
                merge(scope.at_calls, self.scope.state.bindings)
        if function.dotted.endswith("Warning"):  # an instance, to be given to `warnings.warn`
            return one(function)
        if function.root:
            return self._with_late(NOTHING, [function], _RESULT)
        first = call.argument(0, "name") or NOTHING
        match function.dotted:
            case "builtins.getattr" if len(call.positional) > 1:
                texts = self.observer.texts(call.positional[1]) or [DYNAMIC]
                found = (self._member(call.node, first, DYNAMIC if DYNAMIC in t else t) for t in texts)
                return union([*found, *call.positional[2:]]) - NONE
            case "importlib.import_module" | "sys.modules.get":
                return self._modules(first, call.argument(1, "package"))
            case "builtins.__import__" | "importlib.__import__":
                modules = self._modules(first)
                if call.argument(3, "fromlist") not in (None, NONE):
                    return modules
                return frozenset(Name(name.dotted.partition(".")[0], name.root) for name in names(modules))
            case "functools.partial" if not call.spread:
                given = frozenset(keyword for keyword, values in call.keywords.items() if values != NONE)
                return frozenset(Partial(name, len(call.positional) - 1, given) for name in names(first))
            case "typing.cast" if len(call.positional) == 2:
                return call.positional[1]
        return NOTHING

    def _modules(self, texts: Values, package: Values | None = None) -> Values:
        found: set[Value] = set()
        for text in self.observer.texts(texts):
            module = text.lstrip(".")
            if module == text:
                found.add(self.imports.layout.imported(text, self.module))
                continue
            for anchor in self.observer.texts(package or NOTHING):
                start = self.imports.layout.imported(anchor, self.module)
                found.add(Layout.relative(start, True, len(text) - len(module), module))
        return frozenset(found) or UNKNOWN

    _HANDLERS: ClassVar[dict[type, Callable[[Any, Any], Values]]] = {
        ast.Name: _name,
        ast.Attribute: _attribute,
        ast.Constant: _constant,
        ast.Call: _call,
        ast.Subscript: _subscript,
        ast.IfExp: _conditional,
        ast.BoolOp: _short_circuit,
        ast.NamedExpr: _walrus,
        ast.JoinedStr: _format,
        ast.BinOp: _operator,
        ast.Lambda: _lambda,
        **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), _comprehension),
    }
