"""Reductions done on this rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from closeranks._compat.c10d import premul_factor, reduction_name

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "premul_sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def is_scaled_sum(reduction: Any) -> bool:
    return reduction_name(reduction) in ("avg", "premul_sum")


def prescaled(tensor: Tensor, reduction: Any) -> Tensor:
    """A contiguous copy of this rank's share, ready to be summed. Each rank has a factor of its own."""
    copy = tensor.clone() if tensor.is_sparse else tensor.clone(memory_format=torch.contiguous_format)
    return copy.mul_(premul_factor(reduction)) if reduction == ReduceOp.PREMUL_SUM else copy


def finish(total: Tensor, reduction: Any, size: int) -> Tensor:
    if reduction != ReduceOp.AVG:
        return total
    return total.div_(size, rounding_mode=None if total.is_floating_point() else "trunc")


def reduce_rows(rows: Tensor, reduction: Any) -> Tensor:
    """Combine one prescaled row from each rank, in rank order, and half types in fp32. Overwrites `rows`."""
    combine = _COMBINE[reduction_name(reduction)]
    total = rows[0].float() if rows.dtype in (torch.float16, torch.bfloat16) else rows[0]
    for row in rows[1:]:
        combine(total, row, out=total)
    return finish(total, reduction, len(rows))
