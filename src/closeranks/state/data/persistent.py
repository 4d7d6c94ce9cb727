"""Loaders with `persistent_workers=True` that the script reads itself, as for a validation.

What such a worker carries from one pass to the next could not be given to another. So each pass has workers
of its own. As in torch, only the first draws their seed from the script's generator.
"""

from collections.abc import Iterator
from functools import cache, wraps
from typing import Any

import torch
from torch.utils.data import DataLoader

from closeranks._compat import loaders
from closeranks.state.discovery.scope import is_transient
from closeranks.state.rng import seed_from


@cache
def restart_workers_for_each_pass() -> None:
    """For the life of the process."""
    real = DataLoader.__iter__

    @wraps(real)
    def iterate(loader: Any) -> Iterator[Any]:
        if not loader.persistent_workers or is_transient(loader):
            return real(loader)
        early = loaders.kept_iterator(loader)  # The set-up's. It stays, for a job that goes back to before.
        loaders.stop_workers(early)
        last = vars(loader).get(loaders.LAST_SEED, loaders.seed_of(early))
        generator = (
            loader.generator if last is None else torch.Generator().manual_seed(seed_from(b"%d" % last))
        )
        with loaders.with_settings(loader, persistent_workers=False, generator=generator):
            iterator = real(loader)
        vars(loader)[loaders.LAST_SEED] = loaders.seed_of(iterator)
        return iterator

    DataLoader.__iter__ = iterate  # type: ignore[method-assign, assignment]
