"""The running torch's version, for differences that no attribute tells."""

from functools import cache

import torch
from packaging.version import Version


@cache
def is_before(major: int, minor: int) -> bool:
    """A nightly counts as the release that it leads to."""
    return Version(torch.__version__).release < (major, minor)
