"""Code between two loops is given what it read of the weights at first."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from closeranks.training.tensor_reads import answering, recording


def recorded(stretch, weights, room=1 << 20):
    kept = []
    with recording(kept.append, room):
        result = stretch(weights)
    return result, kept[0]


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_every_way_of_reading_is_answered_and_torch_is_left_as_it_was():
    def stretch(weights):
        best = weights.argmax()
        return [
            weights.sum().item(),
            float(weights[0]),
            int(best),
            "abc"[best],
            "high" if weights[0] > 1 else "low",
            [each.item() for each in weights],
            (weights > 1).nonzero().tolist(),
            np.median(weights.log1p(), axis=0),
            np.array(weights).tolist(),
            weights.allclose(torch.zeros(3)),
            pickle.loads(pickle.dumps(torch.Tensor.item))(weights[2]),
            repr(weights[weights > 1].half().numpy()),
        ]

    before = dict(vars(torch.Tensor))
    first, reads = recorded(stretch, torch.tensor([1.5, 0.1, 7.0]))
    with answering(reads):
        assert stretch(torch.zeros(3)) == first
        assert stretch(torch.zeros(3))[0] == 0, "the answers have run out"
    assert vars(torch.Tensor) == before


def test_a_line_that_reads_too_much_leaves_room_for_the_others():
    def stretch(weights):
        everything = weights.expand(100_000).tolist()
        pieces = sum(weights.expand(1000).tolist()[0] for _ in range(50))
        return everything[0], pieces, weights.item()

    _, reads = recorded(stretch, torch.ones(()))
    assert len(reads) < 200
    with answering(reads):
        assert stretch(torch.zeros(())) == (0, 0, 1)
    assert recorded(stretch, torch.ones(()), room=10)[1] == b""


def test_libraries_and_other_threads_are_not_recorded():
    def stretch(weights):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: weights.sum().item()).result()
        return list(torch.utils.data.RandomSampler(weights)), f"{weights}"

    assert recorded(stretch, torch.ones(3))[1] == b""


def test_an_array_that_comes_out_the_same_is_still_a_view():
    def stretch(weights):
        weights.numpy()[0] = 5
        return weights

    with answering(recorded(stretch, torch.ones(2))[1]):
        assert torch.equal(stretch(torch.ones(2)), torch.tensor([5.0, 1.0]))
