"""The norm of the whole model's gradient, from the pieces that the ranks hold."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor


def global_norm(
    gradients: Iterable[tuple[Tensor, int]], device: torch.device, over: dist.ProcessGroup | None
) -> Tensor:
    """The 2-norm over all ranks of ``over``, which all get the same bits, or with None over this rank.

    Each gradient comes with the number of those ranks that hold a copy of it, and counts for that fraction.
    Unlike counting the first copy alone, this lets an overflow on any rank reach all.
    """
    by_copies = defaultdict(list)
    for gradient, copies in gradients:
        if gradient.numel():
            by_copies[copies].append(gradient)
    squares = torch.zeros(1, dtype=torch.float64, device=device)
    for copies, alike in by_copies.items():
        squares += torch.nn.utils.get_total_norm(alike).to(device, torch.float64).square() / copies
    if over is not None:
        dist.all_reduce(squares, group=over)
    return squares.sqrt().float().squeeze()
