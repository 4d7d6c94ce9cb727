"""What the checker knows about an expression: the set of things that it may stand for."""

from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from typing import NamedTuple, TypeAlias

DYNAMIC = "<dynamic>"
"""The attribute that `getattr` reads when its name is computed at run time."""

# Without these bounds a loop such as `node = node.parent` would make ever more and longer names.
_LONGEST_NAME = 12
_MOST_VALUES = 64


class Name(NamedTuple):
    """An importable object. `root` is the folder that holds its top package, or "" if it is not here."""

    dotted: str
    root: str = ""

    def dot(self, attribute: str) -> "Name":
        return Name(f"{self.dotted}.{attribute}", self.root)


class Text(NamedTuple):
    """A string constant."""

    text: str


class Partial(NamedTuple):
    """`functools.partial(function, ...)`, with the count and the keywords of what it holds."""

    function: Name
    positional: int
    keywords: frozenset[str]


class Special(Enum):
    UNKNOWN = "unknown"
    NONE = "None"


Value: TypeAlias = Name | Text | Partial | Special
Values: TypeAlias = frozenset[Value]

NOTHING: Values = frozenset()
UNKNOWN: Values = frozenset({Special.UNKNOWN})
NONE: Values = frozenset({Special.NONE})


def one(value: Value) -> Values:
    return frozenset((value,))


def union(sets: Iterable[Values]) -> Values:
    return NOTHING.union(*sets)


def names(values: Values) -> list[Name]:
    return [value for value in values if type(value) is Name]


@lru_cache(maxsize=4096)
def attribute(values: Values, name: str) -> Values:
    """The values of `x.name`."""
    owners = [owner for owner in names(values) if owner.dotted.count(".") < _LONGEST_NAME]
    return frozenset(owner.dot(name) for owner in owners) or UNKNOWN


def concatenate(parts: Iterable[list[str]]) -> Values:
    """Every string made of one choice from each part. A part with no choice becomes `DYNAMIC`."""
    results = [""]
    for choices in parts:
        results = [start + end for start in results for end in choices or [DYNAMIC]]
        if len(results) > _MOST_VALUES:
            return UNKNOWN
    return frozenset(map(Text, results))
