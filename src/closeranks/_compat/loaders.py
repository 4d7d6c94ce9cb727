"""The insides of a DataLoader."""

from collections import deque
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def stop_persistent_workers(data: Any) -> None:
    """Make the next pass start workers of its own."""
    if isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None:
        data._iterator._shutdown_workers()  # type: ignore[attr-defined]
        data._iterator = None


def can_skip_indices(data: Any) -> bool:
    """Whether a batch follows from its indices and this process's generators alone."""
    return type(data) is DataLoader and not data.num_workers and not isinstance(data.dataset, IterableDataset)


def skip_indices(iterator: Any, count: int) -> None:
    """Move past `count` batches without loading them."""
    deque(islice(iterator._sampler_iter, count), maxlen=0)
