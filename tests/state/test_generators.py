"""Restored generators repeat themselves, whatever was drawn in between."""

import random

import numpy as np
import torch

from closeranks.state.generators import Generators

CPU = torch.device("cpu")
DRAWS = [
    lambda: None,
    np.random.rand,
    np.random.randn,
    random.random,
    random.gauss,
    lambda: torch.randn(()).item(),
]


def test_in_any_order_of_draws_captures_and_restores():
    chooser = random.Random(0)
    saved = []
    for _ in range(300):
        generators, draws = Generators.capture(CPU), chooser.choices(DRAWS, k=2)
        saved.append((generators, draws, [draw() for draw in draws]))
        generators, draws, expected = chooser.choice(saved)
        generators.restore(CPU)
        assert Generators.capture(CPU) == generators
        assert [draw() for draw in draws] == expected
