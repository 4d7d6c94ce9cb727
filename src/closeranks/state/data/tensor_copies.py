"""Checksums and copies of the tensors that a pass begins from."""

from collections.abc import Mapping

from torch import Tensor

from closeranks.state.data.position import ReplayError
from closeranks.tensors.checksums import checksums

_MOST_BYTES = 256 << 20
"""Of copies. A tensor beyond that serves only if it is still the same."""


def checksums_of(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return dict(zip(tensors, checksums(list(tensors.values())).tolist(), strict=True))


def copies_of(tensors: Mapping[str, Tensor], room: int = _MOST_BYTES) -> dict[str, Tensor]:
    """Of those that fit, smallest first."""
    copies = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].nbytes):
        if (room := room - tensor.nbytes) >= 0:
            copies[name] = tensor.detach().clone()
    return copies


def too_large(name: str) -> ReplayError:
    return ReplayError(
        f"data= cannot be replayed: the loop has changed `{name}` in this pass, and a copy from its start "
        f"did not fit in {_MOST_BYTES >> 20} MB. Change it between two loops, or keep it from the data."
    )
