"""Loss scaling for fp16: the policy, and the rule that moves the scale. No torch."""

import math
from dataclasses import dataclass

_LARGEST = 2.0**127  # the scale multiplies an fp32 loss


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """A scale that shrinks on an overflow, and grows after ``growth_interval`` steps without one."""

    initial: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    minimum: float = 2.0**-14

    def __post_init__(self) -> None:
        if not 0 < self.minimum <= self.initial <= _LARGEST:
            raise ValueError(
                f"a loss scale needs 0 < minimum <= initial <= 2**127, not {self.minimum} and {self.initial}"
            )
        if not (0 < self.backoff_factor <= 1 <= self.growth_factor < math.inf):
            raise ValueError(
                "a loss scale needs 0 < backoff_factor <= 1 <= growth_factor, "
                f"not {self.backoff_factor} and {self.growth_factor}"
            )
        if self.growth_interval < 1:
            raise ValueError(f"growth_interval must be at least 1, not {self.growth_interval}")


def fixed(scale: float) -> LossScale:
    return LossScale(initial=float(scale), minimum=float(scale), growth_factor=1.0, backoff_factor=1.0)


def advance(policy: LossScale, scale: float, good_steps: int, *, overflowed: bool) -> tuple[float, int]:
    """The scale and the count of steps since it last moved, after one more step."""
    if overflowed:
        return max(scale * policy.backoff_factor, policy.minimum), 0
    if good_steps + 1 < policy.growth_interval:
        return scale, good_steps + 1
    return min(scale * policy.growth_factor, _LARGEST), 0
