"""Follows names through the modules of a project, by reading their source."""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path

from closeranks.checker.observer import Observer
from closeranks.checker.rules import Rules, canonical
from closeranks.checker.scopes import Bindings
from closeranks.checker.sources import Layout, Source, SourceError, parse, source_text
from closeranks.checker.statements import Walk
from closeranks.checker.values import NOTHING, UNKNOWN, Name, Partial, Text, Value, Values, one, union

_MOST_ALIASES = 200


@dataclass
class Module:
    """A module's text until it is parsed, then its top level. `may_warn`: it mentions a fallback warning."""

    path: Path
    text: str
    may_warn: bool
    parsed: bool = False
    bindings: Bindings = field(default_factory=dict)
    stars: list[Name] = field(default_factory=list)
    exported: frozenset[str] | None = None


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
        self._is_module: dict[Name, bool] = {}
        self._targets: dict[Name, Values] = {}
        self._searching: set[tuple[Name, str]] = set()

    def take(self, path: Path) -> Source:
        """Hand over a file's source for checking. Raises `SourceError`."""
        self._wanted.discard(path)
        source = self.waiting.pop(path, None) or parse(path, self._at(path).text)
        module = self._at(path)
        if not module.parsed:
            self._learn(module, source)
        return source

    def get(self, name: Name) -> Module | None:
        if name not in self._by_name:
            path = Layout.file_of(name) if name.root else None
            self._by_name[name] = self._at(path) if path else None
        return self._by_name[name]

    def _at(self, path: Path) -> Module:
        if path not in self._by_path:
            try:
                text = source_text(path)
            except SourceError:  # reported when the file's own turn comes
                text = ""
            self._by_path[path] = Module(path, text, any(word in text for word in self.rules.warning_words))
        return self._by_path[path]

    def _parse(self, module: Module) -> None:
        if module.parsed:
            return
        try:
            source = parse(module.path, module.text)
            self._learn(module, source)
        except (SourceError, RecursionError):
            module.parsed = True
            return
        if module.path in self._wanted:
            self.waiting[module.path] = source

    def _learn(self, module: Module, source: Source) -> None:
        module.parsed, module.text = True, ""  # first, since star imports may come back here
        walk = Walk(self.layout.name_of(module.path), module.path.stem == "__init__", self, Observer())
        walk.exports(source.tree)
        module.bindings, module.stars = walk.scope.state.bindings, walk.stars
        module.exported = _exported(source.tree) if "__all__" in source.text else None

    def starred(self, module: Name, name: str) -> Values:
        """What `from module import *` binds to `name`; empty if it binds nothing."""
        source = self.get(module)
        if source is not None:
            self._parse(source)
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
        if not module.parsed and attribute not in module.bindings:
            if _only_defines(module.text, attribute):
                module.bindings[attribute] = one(name.dot(attribute))
            else:
                self._parse(module)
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
        if name not in self._is_module:
            self._is_module[name] = bool(name.root) and Layout.exists(name)
        return self._is_module[name]

    def is_opaque(self, name: Name) -> bool:
        """Whether `name` is a class or value in a project's module, so that no re-export lies inside it."""
        dotted, _, last = name.dotted.rpartition(".")
        owner = Name(dotted, name.root)
        module = self.get(owner) if dotted else None
        return (
            module is not None and self._bound(owner, module, last) == one(name) and not self.is_module(name)
        )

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
            if rest and module.path.stem == "__init__" and self.get(own) is not None:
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


def _only_defines(text: str, name: str) -> bool:
    """Whether the text plainly shows `name` to be a function or class that is never bound again.

    Most imported names are, and that saves parsing their module.
    """
    if name.endswith("Warning") or "import *" in text:
        return False
    defined = False
    for mention in re.finditer(rf"{re.escape(name)}\b(\s*[(.])?", text):
        before = text[text.rfind("\n", 0, mention.start()) + 1 : mention.start()]
        if before in ("def ", "class "):
            defined = True
        elif not mention[1] and (not before.strip() or re.search(r"(^|[,;])\s*$|\b(import|as)\b", before)):
            return False
    return defined
