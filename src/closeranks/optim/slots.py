"""A slot pairs a parameter with the tensor that the stock optimizer updates in its place."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from closeranks._compat.dtensors import introduce, local_of
from closeranks.optim.placement import Placement, described, local

HALVES = (torch.float16, torch.bfloat16)
MASTER = "master"
_HOST_SCALARS = ("step", "mu_product")  # torch keeps these on the CPU, unless fused or capturable


class Slot:
    """A parameter that is updated whole: in place, or through an fp32 master if it has 16 bits."""

    def __init__(self, parameter: Tensor, placement: Placement) -> None:
        self.parameter = parameter
        self.placement = placement
        self.copies = placement.copies  # the ranks that update what this one does
        self.has_master = parameter.dtype in HALVES
        self.working = self._make_working()

    def _make_working(self) -> Tensor | None:
        return self.parameter.detach().float() if self.has_master else self.parameter

    def weights(self) -> Tensor:
        """The part of the parameter that ``working`` stands for, as a plain view."""
        return local(self.parameter)

    def take_gradient(self) -> Tensor | None:
        """Give ``working`` its gradient, and return this rank's elements of it as a plain view."""
        gradient = self.parameter.grad
        if gradient is None or self.working is None:
            return None
        if isinstance(gradient, DTensor) and isinstance(self.parameter, DTensor):
            # Sequence parallelism leaves partial sums, whose norms do not add up to that of the total.
            if gradient.placements != self.parameter.placements:
                gradient = gradient.redistribute(placements=self.parameter.placements)
        elif gradient.is_sparse:
            gradient = gradient.coalesce()
        self.working.grad = gradient = self._own_part(gradient).to(self.working.dtype)
        return gradient.values() if gradient.is_sparse else local(gradient)

    def _own_part(self, gradient: Tensor) -> Tensor:
        return gradient

    def drop_gradient(self) -> None:
        if self.working is not None and self.working is not self.parameter:
            self.working.grad = None

    def follow_weights(self) -> None:
        """Take over what others wrote to the weights since the last update, as a load or a clamp does."""
        if self.working is None or self.working is self.parameter:
            return
        working, weights = local(self.working), self.weights()
        if self.has_master:
            torch.where(working.to(weights.dtype) == weights, working, weights, out=working)
        else:
            working.copy_(weights)

    def exported(self, key: str, value: Any) -> Any:
        """An entry of the state, as it appears in a state dict. It shares memory with the entry."""
        return value

    def imported(self, key: str, value: Any, *, on_device: bool) -> Any:
        """The inverse of `exported`. ``on_device`` is true for a fused or capturable optimizer."""
        assert self.working is not None
        if isinstance(value, list):
            return [self.imported(key, item, on_device=on_device) for item in value]
        if not isinstance(value, Tensor) or (key in _HOST_SCALARS and not on_device):
            return value
        return self._fitted(key, value).to(local(self.working).device)

    def _fitted(self, key: str, value: Tensor) -> Tensor:
        parameter = self.parameter
        if (
            isinstance(parameter, DTensor)
            and not isinstance(value, DTensor)
            and value.shape == parameter.shape
        ):
            return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        # Adafactor's factors have a 1 in place of a size, and L-BFGS keeps flat vectors for all parameters.
        sizes = zip(value.shape, parameter.shape, strict=False)
        if value.dim() == parameter.dim() > 1 and any(ours not in (1, size) for ours, size in sizes):
            raise self._misfit(key, value)
        return value

    def _misfit(self, key: str, value: Tensor) -> ValueError:
        return ValueError(
            f"the saved {key} has shape {list(value.shape)}, but is for {described(self.parameter)}"
        )


class OwnedSlot(Slot):
    """A parameter that one of its replicas updates whole, and then sends to the others."""

    def __init__(self, parameter: Tensor, placement: Placement, group: dist.ProcessGroup, owner: int) -> None:
        self.group = group
        self.owner = owner
        super().__init__(parameter, placement)
        self.copies //= group.size()

    def _make_working(self) -> Tensor | None:
        return super()._make_working() if self.group.rank() == self.owner else None


class SlicedSlot(Slot):
    """A parameter of which each replica updates one slice along ``dim``, cut as ``Shard(dim)`` cuts.

    The first dimension of ``mesh`` is the replicas, and the rest are those of the parameter's own mesh.
    """

    def __init__(self, parameter: Tensor, placement: Placement, mesh: DeviceMesh, dim: int) -> None:
        self.group = mesh.get_group(0)
        self.mesh = mesh
        introduce(mesh)
        self._exported: dict[str, tuple[Tensor, DTensor]] = {}
        self.dim = dim
        self.width = -(-parameter.shape[dim] // self.group.size())
        super().__init__(parameter, placement)
        self.copies //= self.group.size()

    def _make_working(self) -> Tensor:
        dtype = torch.float32 if self.has_master else self.parameter.dtype
        return self.weights().to(dtype, memory_format=torch.contiguous_format, copy=True)

    def slice_of(self, tensor: Tensor, rank: int) -> Tensor:
        length = tensor.shape[self.dim]
        start = min(rank * self.width, length)
        return tensor.narrow(self.dim, start, min(self.width, length - start))

    def weights(self) -> Tensor:
        return self.slice_of(local(self.parameter), self.group.rank())

    def _own_part(self, gradient: Tensor) -> Tensor:
        whole = local(gradient).to_dense()
        # A copy, so that clipping does not leave the model's gradient scaled in one slice only.
        return self.slice_of(whole, self.group.rank()).clone(memory_format=torch.contiguous_format)

    def exported(self, key: str, value: Any) -> Any:
        assert self.working is not None
        if not isinstance(value, Tensor) or value.shape != self.working.shape:
            return value
        # A snapshot asks on every step, and making a DTensor is slow.
        source, whole = self._exported.get(key, (None, None))
        if source is not value or whole is None or local_of(whole).data_ptr() != value.data_ptr():
            self._exported[key] = value, (whole := self._as_part_of_whole(value))
        return whole

    def _as_part_of_whole(self, value: Tensor) -> DTensor:
        shape = self.parameter.shape
        placements = [Shard(self.dim), *getattr(self.parameter, "placements", ())]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(value, self.mesh, placements, shape=shape, stride=stride)

    def _fitted(self, key: str, value: Tensor) -> Tensor:
        assert self.working is not None
        if value.dim() == 0:
            return value
        if value.shape != self.parameter.shape:
            raise self._misfit(key, value)
        if isinstance(value, DTensor) and value.device_mesh.ndim == self.mesh.ndim:
            if value.placements[0] == Shard(self.dim) and local(value).shape == self.working.shape:
                return local(value)
        elif (whole := local(super()._fitted(key, value))).shape == local(self.parameter).shape:
            return self._own_part(whole)
        raise ValueError(
            f"the saved {key} of {described(self.parameter)} was sliced for another grid. "
            "Load it through torch.distributed.checkpoint, which cuts it anew."
        )
