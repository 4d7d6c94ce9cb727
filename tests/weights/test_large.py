import numpy as np
import psutil
import pytest
import torch

from closeranks.weights import Subscriber

STEP = 4093


def test_a_tensor_over_4_gb_arrives_intact(channel, publisher):
    if psutil.virtual_memory().available < 15 << 30:
        pytest.skip("needs 15 GiB of free memory")
    rows = (1 << 32) // (8 * STEP) + 1000
    # Each element differs from all others, and the one tensor serves as the source and the target.
    # NumPy asks for huge pages, which are much quicker to come by.
    tensor = torch.from_numpy(np.arange(rows * STEP)).view(rows, STEP)
    publisher.publish({"large": tensor})
    expected = torch.arange(rows) * STEP * STEP + STEP * (STEP - 1) // 2
    for tcp in (False, True):
        tensor[:, ::500] = -1
        with Subscriber(channel, tcp=tcp) as subscriber:
            assert subscriber.update({"large": tensor}, timeout=120) == 0
        assert torch.equal(tensor.sum(dim=1), expected)
