import random
from itertools import pairwise

import pytest
import torch

from closeranks.snapshot import sharing
from closeranks.snapshot.policy import FEW_SECONDS, MOST_SHARE, SHARE, SnapshotFlags, SnapshotPolicy
from closeranks.state.replicas import Replica


@pytest.mark.parametrize(
    ("step_seconds", "cost"), [(0.005, 0.002), (0.3, 0.03), (0.3, 0.06), (0.3, 0.27), (10.0, 0.03)]
)
def test_snapshots_take_their_share_of_the_time_and_no_more(step_seconds, cost):
    policy, draw = SnapshotPolicy(None), random.Random(0)
    now, taken = 0.0, []
    for step in range(20_000):
        if policy.is_due(step, SnapshotFlags.TOO_SOON if policy.is_too_soon(now) else SnapshotFlags.NONE):
            seconds = cost * (50 if draw.random() < 0.02 or not taken else 1)  # A first or a disturbed one.
            policy.paid(seconds, now)
            taken.append(now)
            now += seconds
        now += step_seconds
    assert len(taken) * cost <= 1.05 * (SHARE if cost / SHARE <= FEW_SECONDS else MOST_SHARE) * now
    longest = max(cost / MOST_SHARE, min(cost / SHARE, FEW_SECONDS))
    assert sorted(b - a for a, b in pairwise(taken))[-2] <= longest + 1.01 * step_seconds + 50 * cost


def test_a_cost_that_varies_counts_by_its_mean():
    policy = SnapshotPolicy(None)
    for seconds in (0.11, 0.15, 0.16):
        policy.paid(seconds, 0.0)
    assert policy.is_too_soon(0.139 / MOST_SHARE) and not policy.is_too_soon(0.141 / MOST_SHARE)


def test_an_explicit_interval_is_obeyed_whatever_it_costs():
    policy = SnapshotPolicy(3)
    assert [step for step in range(10) if policy.is_due(step, SnapshotFlags.TOO_SOON)] == [0, 3, 6, 9]


def test_each_replica_holds_an_even_part_and_every_large_tensor_has_one_holder():
    draw, ranks = random.Random(0), (1, 3, 5, 7)
    sizes = [draw.randrange(1 << 12, 1 << 16) for _ in range(200)] + [1]
    shares = sharing.deal(
        {n: Replica(torch.empty(size, device="meta"), ranks, "") for n, size in enumerate(sizes)}
    )
    assert sorted(index for _, _, share in shares for index in share) == list(range(200))
    loads = [sum(sizes[index] for index in share) for _, _, share in shares]
    assert len(loads) == 4 and max(loads) < 1.02 * min(loads)
