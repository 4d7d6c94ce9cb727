"""What the script's own code assigns in libraries' modules and classes, and in `os.environ`.

The rest of those holds caches and credentials, which must neither go back nor be stored. So the names are
taken from the script's bytecode: `F.dropout = ...`, `builtins.step += 1`, `os.environ["PHASE"] = ...`.
"""

import dis
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

from closeranks.state.discovery.liveness import instructions_of, nested_code
from closeranks.state.discovery.roots import Root
from closeranks.state.discovery.scope import is_standard_service

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_OF_THE_SEAT = re.compile(r"CLOSERANKS_.*|MASTER_.*|.*RANK|.*WORLD_SIZE")


def _opcodes(*names: str) -> bytes:
    return b"[" + re.escape(bytes(dis.opmap[name] for name in names)) + b"]"


_MAY_ASSIGN = re.compile(
    _opcodes(*_GLOBAL_LOADS, "LOAD_ATTR")
    + _opcodes("CACHE", "EXTENDED_ARG")
    + b"*"
    + _opcodes("STORE_ATTR", "COPY")
)
"""It is quick to pass over most code, which assigns attributes only of its variables."""


def _targets(code: CodeType, variables: dict[str, Any]) -> Iterator[tuple[Any, str]]:
    """Each object that the code reaches from a global and assigns in, with the name or the key."""
    if "environ" not in code.co_names and not _MAY_ASSIGN.search(code.co_code[::2]):
        return
    owner: Any = None
    key = None
    is_updated = False
    for each in instructions_of(code):
        is_namespace = isinstance(owner, ModuleType | type)
        if each.opname == "EXTENDED_ARG":
            continue
        if each.opname == "COPY":
            is_updated = True
        elif each.opname in _GLOBAL_LOADS:
            owner = variables.get(each.argval)
            key = None
            is_updated = False
        elif each.opname == "LOAD_ATTR" and is_namespace and not is_updated:
            owner = vars(owner).get(each.argval)
        elif each.opname == "LOAD_CONST" and owner is os.environ and key is None:
            key = each.argval
        else:
            if is_namespace and each.opname in ("STORE_ATTR", "LOAD_ATTR"):  # The latter is of a `+=`.
                yield owner, each.argval
            elif (
                owner is os.environ
                and each.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
                and isinstance(key, str)
            ):
                yield owner, key
            owner = None


class Patches(Root):
    def __init__(
        self, codes: Iterable[tuple[CodeType, dict[str, Any]]], is_users: Callable[[str], bool]
    ) -> None:
        """Each of `codes` comes with its globals."""
        super().__init__("patches", "")
        self._targets: dict[str, tuple[Any, str]] = {}
        unique = {id(code): (code, names) for outer, names in codes for code in (outer, *nested_code(outer))}
        for owner, name in (target for code, names in unique.values() for target in _targets(code, names)):
            if owner is os.environ:
                if not _OF_THE_SEAT.fullmatch(name):
                    self._targets[f"os.environ[{name!r}]"] = owner, name
                continue
            module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
            if not (is_users(module) or is_standard_service(module) or module.startswith("closeranks")):
                prefix = module if isinstance(owner, ModuleType) else f"{module}.{owner.__qualname__}"
                self._targets[f"{prefix}.{name}"] = owner, name

    def read(self) -> dict[str, Any]:
        found = {}
        for label, (owner, name) in self._targets.items():
            if owner is os.environ and name in owner:
                found[label] = sys.intern(owner[name])
            elif owner is not os.environ and name in vars(owner):
                found[label] = vars(owner)[name]
        return found

    def write(self, values: dict[str, Any]) -> None:
        now = self.read()
        for label, (owner, name) in self._targets.items():
            if label in values and (label not in now or now[label] is not values[label]):
                if owner is os.environ:
                    os.environ[name] = values[label]
                else:
                    setattr(owner, name, values[label])
            elif label in now and label not in values:
                if owner is os.environ:
                    del os.environ[name]
                else:
                    delattr(owner, name)
