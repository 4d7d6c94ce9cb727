"""Walks a module's statements along every path, keeping track of names and of warnings."""

import ast
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from closeranks.checker.expressions import Expressions, Imports
from closeranks.checker.observer import Observer
from closeranks.checker.scopes import Function, Scope, State, assigned_names, join, parameters
from closeranks.checker.sources import Layout
from closeranks.checker.values import UNKNOWN, Name, Values, names, one, union

_LOOP_PASSES = 3
_DEEPEST_REPEATED_LOOP = 4
_NEVER_RETURN = frozenset(map(Name, ("sys.exit", "os._exit", "os.abort")))


class Walk(Expressions):
    """One walk through one module: `top_level`, then `bodies`."""

    def __init__(self, module: Name, is_package: bool, imports: Imports, observer: Observer):
        super().__init__(module, is_package, imports, observer)
        self.stored: dict[ast.expr, tuple[list[tuple[Name, str]], Values, Scope]] = {}
        self.always_warn: dict[Name, bool] = {}
        self._lineage: dict[Name, Values] = {}
        self._loops: list[tuple[list[State], list[State]]] = []
        self._tries: list[list[State]] = []

    def top_level(self, tree: ast.Module) -> None:
        self._block(tree.body)

    def exports(self, tree: ast.Module) -> None:
        """Like `top_level`, for a caller that wants only the module's names."""
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) or (
                isinstance(node, ast.ClassDef) and not _is_warning(node)
            ):
                self.bind(node.name, one(self.module.dot(node.name)))
            else:
                self._block([node])

    def bodies(self, wanted: Callable[[Function, Scope], bool]) -> None:
        """Walk each `wanted` function, outer ones first. None counts as warned when it starts."""
        while self.deferred:
            node, self.scope = self.deferred.popleft()
            if wanted(node, self.scope):
                self._body(node, self.scope)
            else:
                self.always_warn[self.scope.name] = False
        for source, (slots, values, scope) in self.stored.items():
            if self.late_used.isdisjoint(slots):  # kept on an object, and called in some other file
                self.observer.escaped(source, values, scope)

    def _body(self, node: Function, scope: Scope) -> None:
        for parameter in parameters(node.args):
            scope.state.bindings.setdefault(parameter.arg, UNKNOWN)
        if isinstance(node, ast.Lambda):
            self.use(node.body)
            return
        scope.locals.update(assigned_names(node.body))
        self._block(node.body)
        scope.state = join(scope.state, *scope.exits)
        warns = scope.state.warned and isinstance(node, ast.FunctionDef) and not _is_lazy(node)
        self.always_warn[scope.name] = self.always_warn.get(scope.name, True) and warns

    def _block(self, body: Iterable[ast.stmt]) -> None:
        for statement in body:
            handler = self._STATEMENTS.get(type(statement))
            if handler is not None:
                handler(self, statement)
            if self._tries:
                self._tries[-1].append(self.scope.state.copy())

    def _branch(self, start: State, body: Iterable[ast.stmt]) -> State:
        self.scope.state = start
        self._block(body)
        return self.scope.state

    def _expression(self, node: ast.Expr) -> None:
        self.value(node.value)
        call = node.value
        if isinstance(call, ast.Call) and getattr(call.func, "attr", None) in ("exit", "_exit", "abort"):
            self.scope.state.live &= not self.value(call.func) <= _NEVER_RETURN

    def _assignment(self, node: ast.Assign | ast.AnnAssign) -> None:
        if node.value is None:
            return
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        pairs = _unpacked(targets[0], node.value) if len(targets) == 1 else None
        if pairs is None:
            values = self.value(node.value)
            results = [(target, node.value, values) for target in targets]
        else:
            results = [(target, source, self.value(source)) for target, source in pairs]
        for target, source, values in results:
            self.assign(target, values)
            if values is not UNKNOWN and not isinstance(target, ast.Name):
                self.stored[source] = (self._slots(target), values, self.scope)

    def _slots(self, target: ast.expr) -> list[tuple[Name, str]]:
        if isinstance(target, ast.Attribute):
            return [(owner, target.attr) for owner in names(self.value(target.value))]
        return []

    def _augmented(self, node: ast.AugAssign) -> None:
        self.use(node.value)
        self.assign(node.target, UNKNOWN)

    def _delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self.assign(target, UNKNOWN)

    def _declaration(self, node: ast.Global | ast.Nonlocal) -> None:
        for name in node.names:
            self.scope.declared[name] = "global" if isinstance(node, ast.Global) else "nonlocal"

    def _import(self, node: ast.Import) -> None:
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            self.bind(alias.asname or module, one(self.imports.layout.imported(module, self.module)))

    def _import_from(self, node: ast.ImportFrom) -> None:
        if node.level:
            module = Layout.relative(self.module, self.is_package, node.level, node.module)
        else:
            module = self.imports.layout.imported(node.module or "", self.module)
        for alias in node.names:
            if alias.name != "*":
                self.bind(alias.asname or alias.name, one(module.dot(alias.name)))
                continue
            self.stars.append(module)
            for name in list(self.scope.state.bindings):
                if values := self.imports.starred(module, name):
                    self.bind(name, values)

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        for decorator in node.decorator_list:
            self.use(decorator)
        scope = self.define(node, node.name)
        positional = [*node.args.posonlyargs, *node.args.args]
        if self.scope.kind == "class" and positional and "staticmethod" not in _decorators(node):
            scope.state.bindings[positional[0].arg] = self._lineage[self.scope.name]
        self.scope.state.bindings[node.name] = one(scope.name)

    def _class(self, node: ast.ClassDef) -> None:
        for expression in (*node.decorator_list, *(keyword.value for keyword in node.keywords)):
            self.use(expression)
        bases = names(union(map(self.use, node.bases)))
        outer, inner = self.scope, self.scope.child("class", node.name)
        self._lineage[inner.name] = union([one(inner.name), *(self._lineage.get(b, one(b)) for b in bases)])
        inner.state.warned = outer.state.warned
        tries, self._tries, self.scope = self._tries, [], inner
        self._block(node.body)
        self._tries, self.scope = tries, outer
        # A subclass of a warning is that warning too.
        warnings = frozenset(base for base in bases if base.dotted.endswith("Warning"))
        self.bind(node.name, one(inner.name) | warnings)

    def _if(self, node: ast.If) -> None:
        ends = []
        while True:  # a long chain of `elif` needs no deep recursion
            self.use(node.test)
            otherwise = self.scope.state
            ends.append(self._branch(otherwise.copy(), node.body))
            self.scope.state = otherwise
            if len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
                break
            node = node.orelse[0]
        self.scope.state = join(*ends, self._branch(otherwise, node.orelse))

    def _match(self, node: ast.Match) -> None:
        self.use(node.subject)
        start, ends = self.scope.state, []
        for case in node.cases:
            self.scope.state = start.copy()
            for pattern in ast.walk(case.pattern):
                if name := getattr(pattern, "name", None) or getattr(pattern, "rest", None):
                    self.bind(name, UNKNOWN)
            if case.guard:
                self.use(case.guard)
            ends.append(self._branch(self.scope.state, case.body))
        last = node.cases[-1]
        total = isinstance(last.pattern, ast.MatchAs) and not last.pattern.pattern and not last.guard
        self.scope.state = join(*ends) if total else join(start, *ends)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        items = UNKNOWN if isinstance(node, ast.While) else self.items(node.iter)
        breaks: list[State] = []
        continues: list[State] = []
        self._loops.append((breaks, continues))
        start = done = self.scope.state
        for _ in range(_LOOP_PASSES if len(self._loops) <= _DEEPEST_REPEATED_LOOP else 1):
            self.scope.state = start.copy()
            if isinstance(node, ast.While):
                self.use(node.test)
            tested = self.scope.state.copy()
            if not isinstance(node, ast.While):
                self.assign(node.target, items)
            end = self._branch(self.scope.state, node.body)
            done, previous, start = join(tested, end, *continues), start, join(start, end, *continues)
            if all(v is UNKNOWN or v == previous.bindings.get(n) for n, v in start.bindings.items()):
                break
        self._loops.pop()
        if isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value:
            done.live = False
        self.scope.state = join(self._branch(done, node.orelse), *breaks)

    def _jump(self, node: ast.Break | ast.Continue) -> None:
        if self._loops:
            self._loops[-1][isinstance(node, ast.Continue)].append(self.scope.state.copy())
        self.scope.state.live = False

    def _return(self, node: ast.Return) -> None:
        if node.value:
            self.bind_result(self.use(node.value))
        self.scope.exits.append(self.scope.state.copy())
        self.scope.state.live = False

    def _raise(self, node: ast.Raise) -> None:
        for expression in filter(None, (node.exc, node.cause)):
            self.use(expression)
        self.scope.state.live = False

    def _assert(self, node: ast.Assert) -> None:
        before = self.scope.state.copy()  # `python -O` leaves the statement out
        for expression in filter(None, (node.test, node.msg)):
            self.use(expression)
        self.scope.state = join(before, self.scope.state)

    def _with(self, node: ast.With | ast.AsyncWith) -> None:
        swallows = False
        for item in node.items:
            manager = item.context_expr
            self.use(manager)
            if isinstance(manager, ast.Call) and isinstance(manager.func, ast.Name | ast.Attribute):
                swallows |= Name("contextlib.suppress") in self.value(manager.func)
            if item.optional_vars:
                self.assign(item.optional_vars, UNKNOWN)
        if swallows:
            interrupted = self._interruptible(node.body)
            self.scope.state = join(interrupted, self.scope.state)
        else:
            self._block(node.body)

    def _interruptible(self, body: list[ast.stmt]) -> State:
        """Walk `body`, and return the state in which an exception may leave it."""
        self._tries.append([self.scope.state.copy()])
        self._block(body)
        interrupted = join(*self._tries.pop())
        if self._tries:
            self._tries[-1].append(interrupted.copy())
        return interrupted

    def _try(self, node: ast.Try | ast.TryStar) -> None:
        interrupted = self._interruptible(node.body)
        ends = [self._branch(self.scope.state, node.orelse)]
        for handler in node.handlers:
            self.scope.state = interrupted.copy()
            if handler.type:
                self.use(handler.type)
            if handler.name:
                self.bind(handler.name, UNKNOWN)
            ends.append(self._branch(self.scope.state, handler.body))
        after = self.scope.state = join(*ends)
        if node.finalbody:
            final = self._branch(join(interrupted, after), node.finalbody)
            final.warned |= after.warned
            final.live &= after.live

    _STATEMENTS: ClassVar[dict[type, Callable[[Any, Any], None]]] = {
        ast.Expr: _expression,
        ast.Assign: _assignment,
        ast.AnnAssign: _assignment,
        ast.AugAssign: _augmented,
        ast.Delete: _delete,
        ast.Import: _import,
        ast.ImportFrom: _import_from,
        ast.ClassDef: _class,
        ast.If: _if,
        ast.Match: _match,
        ast.Assert: _assert,
        ast.Return: _return,
        ast.Raise: _raise,
        **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef), _function),
        **dict.fromkeys((ast.For, ast.AsyncFor, ast.While), _loop),
        **dict.fromkeys((ast.With, ast.AsyncWith), _with),
        **dict.fromkeys((ast.Try, ast.TryStar), _try),
        **dict.fromkeys((ast.Break, ast.Continue), _jump),
        **dict.fromkeys((ast.Global, ast.Nonlocal), _declaration),
    }


def _unpacked(target: ast.expr, source: ast.expr) -> list[tuple[ast.expr, ast.expr]] | None:
    """The pairs of `a, b = x, y`, or None if the two sides do not line up."""
    if not isinstance(target, ast.Tuple | ast.List) or not isinstance(source, ast.Tuple | ast.List):
        return None
    elements = (*target.elts, *source.elts)
    if len(target.elts) != len(source.elts) or any(isinstance(e, ast.Starred) for e in elements):
        return None
    pairs = zip(target.elts, source.elts, strict=True)
    return [inner for pair in pairs for inner in _unpacked(*pair) or [pair]]


def _is_warning(node: ast.ClassDef) -> bool:
    return any("warn" in ast.unparse(base).lower() for base in node.bases)


def _decorators(node: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    return [getattr(item, "id", None) or getattr(item, "attr", "") for item in node.decorator_list]


def _is_lazy(node: ast.FunctionDef) -> bool:
    """Whether calling the function only makes a generator, and so runs nothing yet."""
    yields = any(isinstance(child, ast.Yield | ast.YieldFrom) for child in ast.walk(node))
    return yields and "contextmanager" not in _decorators(node)
