import pytest
import torch.distributed as dist

from closeranks._compat.c10d import reduction_name


@pytest.mark.parametrize("name", ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"])
def test_a_reduction_has_its_name_in_both_of_torchs_forms(name):
    kind = getattr(dist.ReduceOp, name)
    assert reduction_name(kind) == reduction_name(dist.ReduceOp(kind)) == name.lower()


def test_a_factor_does_not_change_the_name():
    assert {reduction_name(dist._make_nccl_premul_sum(factor)) for factor in (0.5, 3.0)} == {"premul_sum"}
