"""Follows names through the modules of a project, by reading their source."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from closeranks.checker.observer import Observer
from closeranks.checker.rules import Rules, canonical
from closeranks.checker.scopes import Bindings
from closeranks.checker.sources import Layout, Source, SourceError, parse
from closeranks.checker.statements import Walk
from closeranks.checker.values import NOTHING, UNKNOWN, Name, Partial, Text, Value, Values, one, union

_MOST_ALIASES = 200


@dataclass
class Module:
    """What is left of a module's top level. `may_warn`: it mentions a fallback warning."""

    path: Path
    bindings: Bindings = field(default_factory=dict)
    stars: list[Name] = field(default_factory=list)
    exported: frozenset[str] | None = None
    may_warn: bool = False


class Modules:
    """Loads a module when a name leads into it, whether or not it is among the files to check.

    `waiting` holds the parsed source of files in `wanted`, so that each is parsed once.
    """

    def __init__(self, rules: Rules, wanted: set[Path]):
        self.rules = rules
        self.layout = Layout(rules.packages)
        self.waiting: dict[Path, Source] = {}
        self._wanted = wanted
        self._by_name: dict[Name, Module | None] = {}
        self._by_path: dict[Path, Module] = {}
        self._targets: dict[Name, Values] = {}
        self._searching: set[tuple[Name, str]] = set()

    def take(self, path: Path) -> Source:
        """Hand over a file's source for checking. Raises `SourceError`."""
        self._wanted.discard(path)
        source = self.waiting.pop(path, None) or parse(path)
        if path not in self._by_path:
            self._learn(path, source)
        return source

    def get(self, name: Name) -> Module | None:
        if name not in self._by_name:
            path = Layout.file_of(name) if name.root else None
            if path is not None and path not in self._by_path:
                self._load(path)
            self._by_name[name] = self._by_path[path] if path else None
        return self._by_name[name]

    def _load(self, path: Path) -> None:
        try:
            source = parse(path)
            self._learn(path, source)
        except (SourceError, RecursionError):  # reported when the file's own turn comes
            self._by_path[path] = Module(path)
            return
        if path in self._wanted:
            self.waiting[path] = source

    def _learn(self, path: Path, source: Source) -> None:
        module = self._by_path[path] = Module(path)  # first, since star imports may come back here
        walk = Walk(self.layout.name_of(path), path.stem == "__init__", self, Observer())
        walk.top_level(source.tree)
        module.bindings, module.stars = walk.scope.state.bindings, walk.stars
        module.exported = _exported(source.tree) if "__all__" in source.text else None
        module.may_warn = any(word in source.text for word in self.rules.warning_words)

    def starred(self, module: Name, name: str) -> Values:
        """What `from module import *` binds to `name`; empty if it binds nothing."""
        source = self.get(module)
        if source is not None and source.exported is not None:
            return one(module.dot(name)) if name in source.exported else NOTHING
        if name.startswith("_"):
            return NOTHING
        if source is not None:
            return one(module.dot(name)) if self._bound(module, source, name) else NOTHING
        if module.root and any(self.get(t) for t in self.targets(module) if isinstance(t, Name)):
            return one(module.dot(name))
        return one(module.dot(name)) if self.rules.exports(canonical(module.dotted), name) else NOTHING

    def _bound(self, name: Name, module: Module, attribute: str) -> Values:
        if attribute in module.bindings:
            return module.bindings[attribute]
        if (name, attribute) in self._searching:
            return NOTHING
        self._searching.add((name, attribute))
        try:
            return union(self.starred(star, attribute) for star in module.stars)
        finally:
            self._searching.remove((name, attribute))

    def is_module(self, name: Name) -> bool:
        return bool(name.root) and Layout.exists(name)

    def is_opaque(self, name: Name) -> bool:
        """Whether `name` is a class or value in a project's module, so that no re-export lies inside it."""
        owner, _, last = name.dotted.rpartition(".")
        module = self.get(Name(owner, name.root)) if owner else None
        return module is not None and module.bindings.get(last) == one(name) and self.get(name) is None

    def targets(self, name: Name) -> Values:
        """What `name` stands for once every re-export on the way is followed."""
        if name not in self._targets:
            found: set[Value] = set()
            pending: list[Value] = [name]
            seen: set[Value] = {name}
            while pending and len(seen) < _MOST_ALIASES:
                value = pending.pop()
                aliases = self._aliases(value) - seen if isinstance(value, Name) else NOTHING
                seen |= aliases
                pending += aliases
                if not aliases:
                    found.add(value)
            self._targets[name] = frozenset(found) or UNKNOWN
        return self._targets[name]

    def _aliases(self, name: Name) -> Values:
        """`name` with its first re-exported part replaced; empty if it has none."""
        dotted = canonical(name.dotted)
        if not name.root or self.rules.read_by(dotted) or self.rules.is_warning(dotted):
            return NOTHING
        parts = name.dotted.split(".")
        for split in range(1, len(parts)):
            owner = Name(".".join(parts[:split]), name.root)
            module = self.get(owner)
            if module is None:
                continue
            own, rest = owner.dot(parts[split]), ".".join(parts[split + 1 :])
            if rest and self.get(own) is not None:
                continue  # a submodule, whatever else its package calls by that name
            found: set[Value] = set()
            for value in self._bound(owner, module, parts[split]):
                if isinstance(value, Name) and value != own:
                    found.add(value.dot(rest) if rest else value)
                elif isinstance(value, Text | Partial) and not rest:
                    found.add(value)
            if found:
                return frozenset(found)
        return NOTHING


def _exported(tree: ast.Module) -> frozenset[str] | None:
    """The module's `__all__`, if it is one plain list."""
    mentions = [
        node
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr)
        and any(getattr(child, "id", None) == "__all__" for child in ast.walk(node))
    ]
    if len(mentions) != 1 or not isinstance(mentions[0].value, ast.List | ast.Tuple):
        return None
    elements = mentions[0].value.elts
    listed = [str(element.value) for element in elements if isinstance(element, ast.Constant)]
    return frozenset(listed) if len(listed) == len(elements) else None
