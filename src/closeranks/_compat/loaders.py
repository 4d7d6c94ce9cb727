"""The insides of torch's DataLoader, torchdata's StatefulDataLoader and Hugging Face's streaming data set."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["pin_memory"]

LAST_SEED = "_closeranks_last_seed"
"""The attribute of a loader with persistent workers that holds the base seed of its last pass."""


def is_instance(value: Any, module: str, name: str) -> bool:
    """Of a class in an optional library, without importing that."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_stock_loader(data: Any) -> bool:
    """Whether it makes its batches as torch's own DataLoader does."""
    kind = type(data)
    return (
        issubclass(kind, DataLoader)
        and kind.__iter__ is DataLoader.__iter__
        and kind._get_iterator is DataLoader._get_iterator
        and not isinstance(data.dataset, IterDataPipe | MapDataPipe)
    )


def is_torchdata_loader(data: Any) -> bool:
    return (
        is_instance(data, "torchdata.stateful_dataloader", "StatefulDataLoader")
        and type(data).__iter__ is sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader.__iter__
    )


def is_hugging_face_stream(data: Any) -> bool:
    return is_instance(data, "datasets", "IterableDataset")


def index_attribute(loader: Any) -> str:
    """The name of the sampler that gives one item for each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


@contextmanager
def with_settings(loader: Any, **settings: Any) -> Iterator[None]:
    """An iterator reads them as it is made."""
    attributes = vars(loader)
    settings = {name: value for name, value in settings.items() if name in attributes}
    before = {name: attributes[name] for name in settings}
    attributes.update(settings)
    try:
        yield
    finally:
        attributes.update(before)


def iterate_with(loader: Any, **settings: Any) -> Iterator[Any]:
    """A pass with other settings. The loader is left as it was."""
    with with_settings(loader, **settings):
        iterator: Iterator[Any] = iter(loader)
        return iterator


def seed_of(iterator: Any) -> int | None:
    return getattr(iterator, "_base_seed", None)


def stream_under(iterator: Any) -> Any:
    """What the data set's `__iter__` returned, if this is the iterator of a loader with no workers."""
    return getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", iterator)


def kept_iterator(loader: Any) -> Any:
    return loader._iterator


def draw_base_seed(loader: Any) -> None:
    """As `iter(loader)` does, whether or not it has workers to give the seed to."""
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


def stop_workers(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def has_begun_early(loader: Any) -> bool:
    """Whether a StatefulDataLoader has made its next iterator already, because it was asked for its state."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


def stop_persistent_workers(data: Any) -> None:
    """Make the next pass start workers of its own, as a first one does."""
    if isinstance(data, DataLoader) and data.persistent_workers:
        loader: Any = getattr(data, "base_dataloader", data)
        vars(loader).pop(LAST_SEED, None)
        if loader._iterator is not None and not has_begun_early(loader):
            stop_workers(loader._iterator)
            loader._iterator = None


def state_before_pass(holder: Any) -> Any:
    """What to load so that the next pass begins as it would now.

    These two report where the last pass stood, and keep what was loaded for the next one apart.
    """
    if is_hugging_face_stream(holder):
        return holder._starting_state_dict
    is_stateful_loader = isinstance(holder, DataLoader) and hasattr(holder, "next_iter_state")
    if is_stateful_loader and not has_begun_early(holder):
        return _loaded_state(holder)
    return holder.state_dict()


def _loaded_state(loader: Any) -> Any:
    """What a StatefulDataLoader was given for its next pass, in the form that a subclass gives its states."""
    loaded = loader.next_iter_state
    if not loaded:
        return {}
    iterator = loader._iterator
    loader._iterator = SimpleNamespace(state_dict=lambda: dict(loaded))
    try:
        return loader.state_dict()
    finally:
        loader._iterator = iterator


def streams_in(data: Any) -> list[Any]:
    """`data`, and the iterable data sets that it reads from, however they are nested."""
    found = {id(data): data}
    waiting = [data]
    while waiting:
        for value in getattr(waiting.pop(), "__dict__", {}).values():
            items = value.values() if isinstance(value, dict) else value
            if not isinstance(value, list | tuple | dict):
                items = [value]
            for item in takewhile(_is_stream, items):
                if id(item) not in found:
                    found[id(item)] = item
                    waiting.append(item)
    return list(found.values())


def _is_stream(value: Any) -> bool:
    return isinstance(value, IterableDataset) or is_hugging_face_stream(value)


def hugging_face_places(data: Any) -> list[Any]:
    """One object for each Hugging Face stream in `data`, which that replaces as it begins to be read."""
    return [each._state_dict for each in streams_in(data) if is_hugging_face_stream(each)]


def has_shuffle_buffer(data: Any) -> bool:
    """Whether it reads a Hugging Face stream whose state leaves out the samples that wait to be shuffled."""
    stages = [each._ex_iterable for each in streams_in(data) if is_hugging_face_stream(each)]
    while stages:
        stage = stages.pop()
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return False
