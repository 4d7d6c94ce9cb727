"""Which tensors should hold the same bytes on several ranks. It is a presumption, which checksums verify."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from closeranks._compat.ddp import reduced_parameters
from closeranks._compat.default_group import default_group
from closeranks._compat.dtensors import is_dtensor, local_of
from closeranks._compat.optimizers import holder_of_state
from closeranks.state import codec
from closeranks.state.discovery.placement import SMALL_BYTES
from closeranks.state.protected import ProtectedState
from closeranks.tensors.layouts import is_dense

_BUFFER_BYTES = 1 << 14
"""Less, in an entry that is declared replicated, may be BatchNorm's statistics, which DDP lets differ."""

GRADIENTS = "the gradients"

Ranks = tuple[int, ...]


class Replica(NamedTuple):
    tensor: Tensor
    ranks: Ranks
    name: str
    """Of what it is part of. It is the same on those ranks."""


class Replicas:
    """Finds DDP's and HSDP's weights, their optimizers' state, and what is marked `cr.Replicated`."""

    def __init__(self, state: ProtectedState, wrappers: Sequence[DistributedDataParallel]) -> None:
        self._state = state
        self._wrappers = wrappers
        self._world = tuple(range(default_group().size()))
        self._ranks: dict[dist.ProcessGroup, Ranks] = {}

    def _ranks_of(self, group: dist.ProcessGroup) -> Ranks:
        if group not in self._ranks:
            self._ranks[group] = tuple(sorted(dist.get_process_group_ranks(group)))
        return self._ranks[group]

    def _hybrid_ranks(self, tensor: Tensor) -> Ranks:
        """Tensor parallelism's replicas are left out: no collective keeps them equal."""
        if is_dtensor(tensor):
            first, *others = tensor.placements  # type: ignore[attr-defined]
            if others and first.is_replicate() and not others[0].is_replicate():
                return self._ranks_of(tensor.device_mesh.get_group(0))  # type: ignore[attr-defined]
        return ()

    def find(self, *, with_gradients: bool = False) -> list[Replica]:
        """In an order that is the same on each rank of a set. No memory is listed twice."""
        found: dict[int, Replica] = {}
        for tensor, ranks, name in self._candidates(with_gradients) if len(self._world) > 1 else ():
            local = local_of(tensor).detach()
            is_plain = type(local) is Tensor and not local.is_sparse and not local.is_meta and is_dense(local)
            if len(ranks) > 1 and is_plain and local.numel():
                found.setdefault(local.data_ptr(), Replica(local, ranks, name))
        return list(found.values())

    def _candidates(self, with_gradients: bool) -> Iterator[Replica]:
        entries = self._state.entries
        apart = {id(p) for entry in entries.values() if entry.declared is False for p in entry.parameters}
        weights = {
            id(parameter): Replica(parameter, self._ranks_of(ddp.process_group), f"model {number}")
            for number, ddp in enumerate(self._wrappers)
            for parameter in reduced_parameters(ddp)
            if not is_dtensor(parameter) and id(parameter) not in apart
        }
        for entry in entries.values():
            for parameter in entry.parameters:
                if id(parameter) not in apart and (ranks := self._hybrid_ranks(parameter)):
                    weights[id(parameter)] = Replica(parameter, ranks, "the sharded model")
        yield from weights.values()
        for each in weights.values() if with_gradients else ():
            if (gradient := each.tensor.grad) is not None and local_of(
                gradient
            ).numel() * gradient.itemsize > SMALL_BYTES:
                yield Replica(gradient, each.ranks, GRADIENTS)
        for entry in self._state.optimizers:
            optimizer = entry.value
            is_split = holder_of_state(optimizer) is not optimizer or getattr(
                optimizer, "state_is_sharded", False
            )
            if is_split or entry.declared is False:
                continue
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if (weight := weights.get(id(parameter))) is None:
                    continue
                for _, value in sorted(
                    optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0])
                ):
                    if isinstance(value, Tensor):
                        yield Replica(value, weight.ranks, f"the optimizer of {weight.name}")
        for name, entry in entries.items():
            if entry.declared and entry.has_bulk:
                parameters = {local_of(parameter).data_ptr() for parameter in entry.parameters}
                for tensor in codec.flatten(entry.bulk())[1]:
                    if tensor.nbytes > _BUFFER_BYTES or tensor.data_ptr() in parameters:
                        yield Replica(tensor, self._world, f"state[{name!r}]")
