"""Reads torch's options, and refuses a call that cannot be right before any peer sees it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from closeranks.backend.communicators.base import CommunicatorSpec
from closeranks.backend.operations import Kind, Operation

_REDUCING = frozenset({Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER, Kind.REDUCE_SCATTER_SINGLE})
_BITWISE = frozenset({"band", "bor", "bxor"})
_ROOTED = frozenset({Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER})


def operation_from(
    kind: Kind, inputs: Sequence[Tensor], outputs: Sequence[Tensor], options: Any
) -> Operation:
    """`options` are torch's. The short forms of its calls pass a root or a reduction instead."""
    root = reduction = None
    if kind in _ROOTED:
        root = options if isinstance(options, int) else getattr(options, "rootRank", 0)
    if kind in _REDUCING:
        reduction = getattr(options, "reduceOp", None)
        if reduction is None:
            reduction = options if isinstance(options, ReduceOp | ReduceOp.RedOpType) else ReduceOp.SUM
    timeout = getattr(options, "timeout", None)
    if timeout is not None and timeout.days < 0:
        timeout = None
    return Operation(kind, inputs, outputs, root, reduction, getattr(options, "asyncOp", True), timeout)


def check(op: Operation, spec: CommunicatorSpec) -> None:
    if op.root is not None and not 0 <= op.root < spec.size:
        raise ValueError(f"{op.kind}: there is no rank {op.root} in a group of {spec.size}")
    if not op.on_cpu and spec.is_on_cpu:
        raise ValueError(
            f"{op.kind} got a tensor on {(op.inputs or op.outputs)[0].device}, but this rank's groups are on "
            "the CPU. Each rank needs a device of its own, or `closeranks run --share-gpu`."
        )
    # A library reports these mistakes as it does a lost peer, and the step would then be repeated in vain.
    if op.reduction_name in _BITWISE:
        _integers(op)
    if op.is_p2p:
        if op.on_cpu:
            _message(op, spec.rank)
    elif op.inputs is not op.outputs:
        _sizes(op, spec.size, spec.rank)


def _sizes(op: Operation, size: int, rank: int) -> None:
    if not op.kind.endswith("single") and len({tensor.dtype for tensor in (*op.inputs, *op.outputs)}) > 1:
        raise ValueError(f"{op.kind}: all tensors must have one dtype")
    match op.kind:
        case Kind.ALL_GATHER_SINGLE:
            _multiples(op, op.inputs, op.outputs, size)
        case Kind.REDUCE_SCATTER_SINGLE:
            _multiples(op, op.outputs, op.inputs, size)
        case Kind.ALL_GATHER:
            _one_for_each(op, op.outputs, size, rank, op.inputs[0])
        case Kind.GATHER if op.root == rank:
            _one_for_each(op, op.outputs, size, rank, op.inputs[0])
        case Kind.REDUCE_SCATTER:
            _one_for_each(op, op.inputs, size, rank, op.outputs[0])
        case Kind.SCATTER if op.root == rank:
            _one_for_each(op, op.inputs, size, rank, op.outputs[0])
        case Kind.ALL_TO_ALL:
            _one_for_each(op, op.inputs, size, rank, None)
            _one_for_each(op, op.outputs, size, rank, op.inputs[rank])
        case Kind.ALL_TO_ALL_SINGLE:
            _splits(op.inputs[0], op.input_splits, size)
            _splits(op.outputs[0], op.output_splits, size)


def _integers(op: Operation) -> None:
    for tensor in op.inputs:
        if tensor.is_floating_point() or tensor.is_complex():
            raise ValueError(f"{op.kind}: a bitwise reduction needs integers, not {tensor.dtype}")


def _message(op: Operation, rank: int) -> None:
    if op.root == rank:
        raise ValueError(f"{op.kind}: a rank cannot send a CPU tensor to itself. Copy it instead.")
    if op.tag < 0:
        raise ValueError(f"{op.kind}: a tag must not be negative, and this one is {op.tag}")


def _one_for_each(op: Operation, tensors: Sequence[Tensor], size: int, rank: int, own: Tensor | None) -> None:
    if len(tensors) != size:
        raise ValueError(f"{op.kind} needs a list of {size} tensors, one for each rank, not {len(tensors)}")
    if own is not None and tensors[rank].numel() != own.numel():
        raise ValueError(
            f"{op.kind}: this rank's place in the list has {tensors[rank].numel()} elements, "
            f"but its own tensor has {own.numel()}"
        )


def _multiples(op: Operation, parts: Sequence[Tensor], wholes: Sequence[Tensor], size: int) -> None:
    for part, whole in zip(parts, wholes, strict=True):
        if whole.numel() != part.numel() * size or whole.dtype != part.dtype:
            raise ValueError(
                f"{op.kind}: {size} ranks with {part.numel()} elements of {part.dtype} each do not make "
                f"{whole.numel()} elements of {whole.dtype}"
            )


def _splits(tensor: Tensor, splits: Sequence[int], size: int) -> None:
    if not splits and len(tensor) % size:
        raise ValueError(f"all_to_all_single: {len(tensor)} rows do not divide among {size} ranks")
    if splits and (len(splits) != size or sum(splits) != len(tensor) or min(splits) < 0):
        raise ValueError(
            f"all_to_all_single: the splits {list(splits)} do not share {len(tensor)} rows among {size} ranks"
        )
