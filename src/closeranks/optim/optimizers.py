"""The four optimizers. They differ in which parameters they accept, and in who updates what."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from closeranks.optim.core import GroupedOptimizer
from closeranks.optim.partition import Partition, gather
from closeranks.optim.placement import Placement, described
from closeranks.optim.slots import HALVES, Slot


class Fp32Optimizer(GroupedOptimizer):
    """Updates fp32 or fp64 weights in place, clipped by the global gradient norm."""

    def _slot(self, parameter: Tensor, placement: Placement) -> Slot:
        if parameter.dtype in HALVES:
            raise ValueError(f"Fp32Optimizer got {described(parameter)}: use MixedPrecisionOptimizer")
        return Slot(parameter, placement)


class MixedPrecisionOptimizer(GroupedOptimizer):
    """Updates bf16 or fp16 weights through fp32 masters. Weights that are fp32 are updated in place.

    Call ``optimizer.scale(loss).backward()``. If a scaled gradient overflows on any rank, all skip the step.
    """


class DistributedOptimizer(GroupedOptimizer):
    """Divides state, masters and the update among the data-parallel ranks, then gathers the weights.

    Gradients must already be averaged over ``dp_cp``, as ``cr.replicate`` leaves them, and those of experts
    over ``expt_dp``. The stock elementwise optimizers get a slice of each parameter. Any other, such as Muon,
    gets whole parameters, dealt out by size.
    """

    def _prepare(self, parameters: list[Tensor]) -> None:
        self._partition = Partition(self._inner, self._groups)

    def _slot(self, parameter: Tensor, placement: Placement) -> Slot:
        return self._partition.slot(parameter, placement)

    def _axes_that_matter(self) -> tuple[str, ...]:
        # Experts that were taken for dense weights would be gathered into one another.
        return super()._axes_that_matter() or ("ep",)

    def _share_weights(self) -> None:
        gather(list(self._slots.values()))


class FullyShardedOptimizer(GroupedOptimizer):
    """Updates the shards of a model under ``cr.shard`` or ``fully_shard``, with masters for 16-bit ones."""

    def _prepare(self, parameters: list[Tensor]) -> None:
        if not any(isinstance(parameter, DTensor) for parameter in parameters):
            raise ValueError(
                "FullyShardedOptimizer got no sharded parameter. Call cr.shard or fully_shard first, "
                "and then make the optimizer from model.parameters()."
            )
