"""A feed draws what a plain loop would, and finds any place again, in a newcomer and in a survivor."""

import inspect
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from closeranks.state.data.batches import Checksum
from closeranks.state.data.persistent import restart_workers_for_each_pass
from closeranks.state.data.position import ReplayError
from tests.unit.state.data import loaders
from tests.unit.state.data.loaders import (
    Counting,
    LazyCollator,
    Noisy,
    Numbers,
    PoolSampler,
    Rank,
    SelfAdvancing,
    Sharded,
    Shuffling,
    WithOwnRng,
    generator,
    hugging_face_stream,
    noise,
    noisy_collate,
    plain,
    seed,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total|use of fork)")

AS_PLAIN = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=generator()),
    "with replacement": lambda: DataLoader(Noisy(), 8, sampler=RandomSampler(Noisy(), True, 40, generator())),
    "set_epoch": lambda: DataLoader(Noisy(), None, sampler=DistributedSampler(Noisy(), 2, 1)),
    "data set's own generators": lambda: DataLoader(WithOwnRng(), 3),
    "cached shard": lambda: DataLoader(Sharded(), 2),
    "stream, random collate": lambda: DataLoader(Numbers(), 2, collate_fn=noisy_collate),
    "counts its passes": lambda: DataLoader(SelfAdvancing(), 2),
    "counting": Counting,
    "list": lambda: [torch.tensor([number]) for number in range(5)],
    "hugging face": lambda: DataLoader(hugging_face_stream(), 2),
    "hugging face, shuffled": lambda: DataLoader(hugging_face_stream().shuffle(seed=1, buffer_size=4), 2),
    "hugging face, bare": lambda: hugging_face_stream(2, 3),
}
ON_SIDE_RNG = {
    "pool sampler": lambda: DataLoader(Noisy(), 2, sampler=PoolSampler()),
    "pool stream": lambda: DataLoader(Shuffling(), 2),
    "stateful": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "stateful, own generator": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True, generator=generator()),
}
WITH_WORKERS = {
    "workers": lambda: DataLoader(WithOwnRng(13), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Noisy(13), 2, shuffle=True, num_workers=2, persistent_workers=True),
    "persistent, lazy": lambda: DataLoader(
        Noisy(13), 2, collate_fn=LazyCollator(), num_workers=1, persistent_workers=True
    ),
    "stream, workers": lambda: DataLoader(Numbers(), 2, collate_fn=noisy_collate, num_workers=2),
    "hugging face, workers": lambda: DataLoader(hugging_face_stream(), 2, num_workers=2),
    "stateful, workers": lambda: StatefulDataLoader(Noisy(13), 2, shuffle=True, num_workers=2),
}
LOADERS = AS_PLAIN | ON_SIDE_RNG | WITH_WORKERS


@pytest.fixture(autouse=True)
def stock_loaders(monkeypatch):
    monkeypatch.setattr(DataLoader, "__iter__", inspect.unwrap(DataLoader.__iter__))


def new_rank(make, microbatches=1, **options):
    seed()
    return Rank(make(), microbatches, **options)


def check_goes_back(make, microbatches, steps, places, in_step=lambda data, step: None):
    survivor = new_rank(make, microbatches)
    expected, records = survivor.run(range(steps), in_step)
    for step in places:
        for rank in (new_rank(make, microbatches), survivor):
            seen, again = rank.go_to(step, records[step]).run(range(step, min(step + 6, steps)), in_step)
            assert seen == expected[step : step + 6], step
    successor = new_rank(make, microbatches).go_to(step, again[step])
    assert successor.run(range(step, steps), in_step)[0] == expected[step:]


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("kind", AS_PLAIN | ON_SIDE_RNG)
def test_from_every_step_for_a_newcomer_and_for_a_survivor_that_goes_back(kind, microbatches):
    check_goes_back(
        LOADERS[kind], microbatches, 16, [*range(1, 12), 0] if kind != "counts its passes" else range(1, 12)
    )


def test_a_generator_that_is_made_on_first_use():
    check_goes_back(lambda: DataLoader(Noisy(20), 2, collate_fn=LazyCollator()), 1, 10, range(1, 9))


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_workers_augment_alike_after_going_back(kind):
    check_goes_back(LOADERS[kind], 1, 15, [6, 12])


@pytest.mark.parametrize("kind", AS_PLAIN | WITH_WORKERS)
def test_the_batches_and_the_steps_random_numbers_are_those_of_a_plain_loop(kind):
    def passes(data):
        for epoch in itertools.count():
            for part in (data, getattr(data, "sampler", None), getattr(data, "dataset", None)):
                getattr(part, "set_epoch", int)(epoch)
            for batch in data:
                yield epoch, [plain(batch)], noise()

    seed()
    expected = list(itertools.islice(passes(LOADERS[kind]()), 16))
    assert new_rank(LOADERS[kind]).run(range(16))[0] == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Noisy(400), 1, shuffle=True),
        lambda: DataLoader(WithOwnRng(400), 1, shuffle=True, num_workers=2),
        lambda: StatefulDataLoader(Noisy(400), 1, num_workers=2),
        lambda: DataLoader(hugging_face_stream(80, 5), 1, num_workers=2),
        lambda: DataLoader(hugging_face_stream(80, 5), 1),
    ],
    ids=["map", "map, workers", "stateful, workers", "hugging face, workers", "hugging face"],
)
def test_a_deep_place_is_found_without_loading_what_came_before(make, monkeypatch):
    monkeypatch.setattr("closeranks.state.data.stateful._PACE", 0)
    old = new_rank(make)
    for step in range(151):
        old.feed.draw(step)
    expected, records = old.run(range(151, 155))
    old.feed.close()
    loaders.loads.zero_()
    new = new_rank(make).go_to(151, records[151])
    assert loaders.loads < 25
    assert new.run(range(151, 155))[0] == expected


def test_a_survivor_goes_back_in_a_stream_without_reading_it_again():
    rank = new_rank(lambda: DataLoader(Numbers(100), 2, collate_fn=noisy_collate))
    expected, records = rank.run(range(30))
    loaders.loads.zero_()
    for step in (20, 25, 12):
        assert rank.go_to(step, records[step]).run(range(step, 28))[0] == expected[step:28]
    assert rank.run(range(28, 30))[0] == expected[28:]
    assert loaders.loads == 0


class Buffered(IterableDataset):
    def __init__(self):
        self.buffer = list(range(2000))

    def __iter__(self):
        self.buffer[:] = range(2000)
        for number in range(2000, 3000):
            yield self.buffer[number % 3]
            self.buffer[number % 3] = number


def test_a_stream_whose_attributes_were_put_back_is_not_left_ahead_of_them():
    rank = new_rank(lambda: DataLoader(Buffered()))
    rank.run(range(5))
    position, buffer = rank.feed.position, list(rank.data.dataset.buffer)
    expected = [rank.feed.draw(step).batches[0].item() for step in range(5, 20)]

    def restore():
        rank.data.dataset.buffer[:] = buffer

    rank.feed.go_to(5, position, restore=restore)
    assert [rank.feed.draw(step).batches[0].item() for step in range(5, 30)][15:] == list(range(2017, 2027))
    assert expected == list(range(2002, 2017))


class Curriculum(Noisy):
    def __init__(self):
        super().__init__()
        self.settings = {"level": 0}

    def __getitem__(self, index):
        return super().__getitem__(index) + 100 * self.settings["level"]


class Striding(IterableDataset):
    """Where it stands depends on every level that it has had."""

    def __init__(self):
        self.settings = {"level": 0}

    def __iter__(self):
        place = 0
        for _ in range(12):
            place += 1 + self.settings["level"]
            yield place


@pytest.mark.parametrize(
    ("kind", "workers", "places"),
    [(Curriculum, 0, range(12)), (Striding, 0, range(12)), (Curriculum, 1, [3, 8])],
)
def test_what_the_script_sets_in_a_data_set_counts_from_the_same_batch_on(kind, workers, places):
    def harder(loader, step):
        loader.dataset.settings["level"] += step % 3 > 0

    check_goes_back(lambda: DataLoader(kind(), 2, num_workers=workers), 1, 14, places, harder)


@pytest.mark.parametrize(("workers", "places"), [(0, range(12)), (1, [3, 5, 8])])
@pytest.mark.parametrize("where", ["over a default", "in the class", "with no default"])
def test_a_setting_that_the_instance_lacked_at_first(where, workers, places):
    def make():
        class Levels(Noisy):
            level = 0

            def __getitem__(self, index):
                return super().__getitem__(index) + 100 * self.level + getattr(self, "shift", 0)

        return DataLoader(Levels(), 2, num_workers=workers)

    def harder(loader, step):
        if step in (2, 4, 7):
            holder = type(loader.dataset) if where == "in the class" else loader.dataset
            setattr(holder, "shift" if where == "with no default" else "level", step)

    check_goes_back(make, 1, 14, places, harder)


def persistent_loader(dataset):
    return DataLoader(dataset, 2, shuffle=True, num_workers=1, persistent_workers=True)


def test_a_loader_that_the_script_reads_takes_from_its_generator_what_torch_would():
    def passes():
        seed()
        loader = persistent_loader(range(6))
        return [([plain(batch) for batch in loader], noise()) for _ in range(3)]

    expected = passes()
    restart_workers_for_each_pass.__wrapped__()
    assert passes() == expected


def test_persistent_workers_inside_a_loader_of_the_users():
    class Prefetching:
        def __init__(self):
            self.loader = persistent_loader(Noisy(6))

        def __iter__(self):
            yield from self.loader

    restart_workers_for_each_pass.__wrapped__()
    expected, records = new_rank(Prefetching).run(range(6))
    assert expected[:3] != expected[3:]
    assert new_rank(Prefetching).go_to(2, records[2]).run(range(2, 6))[0] == expected[2:]


def test_a_sampler_in_the_state_is_not_moved_twice():
    def rank():
        sampler = StatefulDistributedSampler(range(20), 2, 0)
        made = new_rank(lambda: DataLoader(range(20), 2, sampler=sampler))
        made.feed.takes_over(sampler)
        return made, sampler

    for step in (3, 7):
        old, sampler = rank()
        old.run(range(step))
        position, state = old.feed.position, sampler.state_dict()
        new, sampler = rank()

        def restore(sampler=sampler, state=state):
            if sampler.state_dict() != state:
                sampler.load_state_dict(state)

        new.feed.go_to(step, position, restore=restore)
        assert [seen[:2] for seen in new.run(range(step, 13))[0]] == [
            s[:2] for s in old.run(range(step, 13))[0]
        ]


def test_an_epoch_that_the_script_has_set_stands():
    def order(epoch):
        sampler = DistributedSampler(range(8), 1, 0)
        sampler.set_epoch(epoch)
        return [list(sampler)]

    def jump(loader, step):
        if step == 1:
            loader.sampler.set_epoch(40)

    def make():
        sampler = DistributedSampler(range(8), 1, 0)
        sampler.set_epoch(7)
        return DataLoader(range(8), 8, sampler=sampler)

    assert [seen[1] for seen in new_rank(make).run(range(4), jump)[0]] == [order(e) for e in (7, 8, 40, 41)]
    check_goes_back(make, 1, 5, range(4), jump)


def test_one_loop_for_each_epoch_draws_as_plain_loops_do():
    loader = LOADERS["own generator"]()
    seed()
    expected = [[plain(batch)] for _ in range(3) for batch in loader for _ in [noise()]]
    loader, seen = LOADERS["own generator"](), []
    seed()
    for epoch in range(3):
        rank = Rank(loader, is_first_loop=not epoch)
        seen += [batches for _, batches, _ in rank.run(range(len(loader)))[0]]
        rank.feed.close()
    assert seen == expected


def test_a_later_loop_over_a_hugging_face_stream_does_not_begin_where_a_recovery_did():
    rank = new_rank(LOADERS["hugging face"])
    expected, records = rank.run(range(5))
    rank.go_to(4, records[4]).run([4])
    assert Rank(rank.data, is_first_loop=False).run([0])[0][0][1] == expected[0][1]


def test_the_step_cannot_change_the_data_set_through_its_batch():
    rank = Rank([{"x": torch.zeros(2), "names": ["a"]}])
    (batch,) = rank.feed.draw(0).batches
    batch.pop("x").add_(1), batch["names"].clear()
    (again,) = rank.feed.draw(1).batches
    assert (again["x"].tolist(), again["names"]) == ([0, 0], ["a"])


@pytest.mark.parametrize("wrap", [list, lambda items: DataLoader(items, None)])
def test_data_that_differs_in_one_element_of_a_million_is_reported(wrap):
    items = [torch.zeros(1_000_000) for _ in range(3)]
    _, records = Rank(wrap(items)).run(range(3))
    items[1][123_457] = 1
    with pytest.raises(ReplayError, match="batch 1 of pass 0"):
        Rank(wrap(items)).go_to(2, records[2])


def test_checksums_tell_values_apart_and_not_the_way_they_lie_in_memory():
    grid = torch.arange(6).view(2, 3)
    values = [grid, grid.view(3, 2), grid.float(), grid.numpy(), grid.to_sparse(), [1, 2], [[1], 2], [1, 2.0]]
    values += [{"a": 1}, {"b": 1}, {"a", "b"}, "a", b"a", np.array(["a"], object), 1 << 70, [1 << 70], None]
    assert len({Checksum(value).value() for value in values}) == len(values)
    assert Checksum(grid.T).value() == Checksum(grid.T.contiguous()).value()


@pytest.mark.parametrize("kind", LOADERS)
def test_only_a_loader_that_must_be_read_again_says_so(kind):
    said = []
    new_rank(LOADERS[kind]).feed.announce(said.append, is_worth_a_notice=True)
    assert len(said) == (kind in ("counts its passes", "hugging face, shuffled") or "stream" in kind)
