"""What a rank called, and when two calls agree."""

from functools import lru_cache
from math import prod
from zlib import crc32

from msgspec import Struct

Shapes = tuple[tuple[int, ...], ...]

# Tried in order on a name without its underscores, so each comes before the names that it contains.
_FAMILIES = (
    "barrier", "reduce_scatter", "all_reduce", "all_gather", "all_to_all",
    "broadcast", "reduce", "gather", "scatter", "commit",
)  # fmt: skip
_SUFFIXES = ("coalesced", "single", "base", "intotensor", "tensor", "oop")
_SYNCHRONIZING = frozenset({"barrier", "commit", "all_reduce", "all_gather", "reduce_scatter"})


class Call(Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    """An operation with its arguments, apart from when and where it was issued."""

    name: str
    inputs: Shapes = ()
    outputs: Shapes = ()
    dtypes: tuple[str, ...] = ()
    """Each type once, sorted."""
    root: int | None = None
    reduction: str | None = None
    omitted: int = 0
    """Tensors that the recorder had no room for."""

    @property
    def family(self) -> str:
        return family_of(self.name)

    @property
    def is_p2p(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def synchronizes(self) -> bool:
        """Whether one member's finishing proves that every member issued it."""
        return self.family in _SYNCHRONIZING


@lru_cache(maxsize=1024)
def family_of(name: str) -> str:
    """One name for all spellings of an operation. An unknown operation is a family of its own."""
    stem = name.lower().replace("_", "")
    if stem == "allreducebarrier":
        return "barrier"
    for suffix in _SUFFIXES:
        stem = stem.removesuffix(suffix)
    if stem == "alltoallv":
        return "all_to_all"
    return next((family for family in _FAMILIES if stem == family.replace("_", "")), name)


def elements(shapes: Shapes) -> int:
    return sum(map(prod, shapes))


def _sizes_that_must_agree(call: Call) -> tuple[int, ...] | None:
    if call.family in ("all_reduce", "broadcast", "reduce"):
        return (max(elements(call.inputs), elements(call.outputs)),)
    if call.family in ("all_gather", "reduce_scatter"):
        part, whole = (
            (call.inputs, call.outputs) if call.family == "all_gather" else (call.outputs, call.inputs)
        )
        uneven = call.omitted or len(set(whole)) > 1  # A list may hold a different size for each rank.
        return (elements(whole),) if uneven else (elements(whole), elements(part))
    return None


def fingerprint(call: Call) -> int:
    """Equal on all members of a correct collective, and 0 where the record does not say what was called.

    It leaves out what may differ: shapes of equal size, and the tensors of all_to_all, gather, scatter and
    unknown operations.
    """
    if call.name == "coalesced":
        return 0
    sizes = _sizes_that_must_agree(call)
    essence = (call.family, sizes, call.dtypes if sizes else (), call.root, call.reduction)
    return crc32(ascii(essence).encode()) or 1


def payload(call: Call) -> tuple[int, tuple[str, ...]]:
    """What members usually agree on beyond the fingerprint. A difference matters once a call is stuck."""
    if call.family in ("barrier", "commit"):
        return 0, ()
    receives = call.family == "scatter" or call.name == "recv"
    return elements((call.outputs or call.inputs) if receives else call.inputs), call.dtypes
