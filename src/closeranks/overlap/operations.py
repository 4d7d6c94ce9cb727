"""What the names of CPU operations mean. The name of a kernel is never looked at."""

import re

COALESCED = "coalesced"
OTHER = "other"
VAGUE = (COALESCED, OTHER)
"""Communication whose kind only an operation inside it can tell."""

COMMS_RECORD = "record_param_comms"

_COMMUNICATES = re.compile(
    r"(?:(_?c10d\w*|_dtensor|symm_mem)::|(?:closeranks|[nxrh]ccl\w*|gloo|ucc|mpi|c?ccl):(?!:))\s*(.*)",
    re.DOTALL,
)
# In order: `all_reduce_barrier` is a barrier, and `reduce_scatter` is neither of its halves.
_KINDS = (
    *("barrier", "reduce_scatter", "all_gather", "all_reduce", "all_to_all"),
    *("broadcast", "gather", "scatter", "reduce", "send", "recv"),
)
_ONE_SIDED = re.compile(r"(?:nccl|nvshmem)_(put|get)")
_LOCAL = ("wait", "_wrap_tensor", "check_for_nan", "_async_input_mm", "_rendezvous", "get_remote", "init")
_PRODUCT = re.compile(
    r"aten::_?(?:scaled_|grouped_|add|badd)*(?:b?mm|matmul|linear)|symm_mem::_async_input_mm"
)
_FSDP = re.compile(r"FSDP::\w+(?: \((.*)\)| for (\S+))?")


def kind_of(name: str) -> str | None:
    """`all_gather` for `_allgather_base` and all its other spellings; None if it names no collective."""
    squeezed = name.replace("_", "").lower()
    for kind in _KINDS:
        if kind.replace("_", "") in squeezed:
            return kind
    return COALESCED if COALESCED in squeezed or "p2p" in squeezed else None


def collective_of(operation: str) -> str | None:
    """The collective that a CPU operation is. `FSDP::all_gather` and the like only surround one."""
    match = _COMMUNICATES.match(operation)
    if match is None or match[2].startswith(_LOCAL):
        return None
    if one_sided := _ONE_SIDED.match(match[2]):
        return one_sided[1]
    return kind_of(match[2]) or (OTHER if match[1] == "symm_mem" else None)


def is_product(operation: str) -> bool:
    """A matrix product is compute even inside a collective, as in `symm_mem::fused_all_gather_matmul`."""
    return _PRODUCT.fullmatch(operation) is not None


def module_of(parents: list[str]) -> str | None:
    """The innermost module that a chain of parents names."""
    for name in reversed(parents):
        if match := _FSDP.match(name):
            return match[1] or match[2] or "(root)"
        if name.startswith("nn.Module: "):
            return name.removeprefix("nn.Module: ")
    return None
