"""One loop for each way in which a script changes its data in the middle of a pass.

Each change touches few samples, so that the last batch before a fault does not show it.
"""

import io
import multiprocessing
import os
import sys
import time
import weakref
from collections import defaultdict
from dataclasses import dataclass

import data_settings
import numpy as np
import saboteur
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from tqdm import tqdm

import closeranks as cr

SIZE = 20_000
WORKERS = int(sys.argv[1])
ERASE = None


class Erase:
    def __init__(self, first):
        self.first = first

    def __call__(self, index, value):
        return 0 * value if index >= self.first else value


class Samples(Dataset):
    def __init__(self):
        self.labels = torch.ones(SIZE)
        self.order = np.arange(SIZE)
        self.records = [{"weight": 1.0} for _ in range(100)]
        self._transforms = [Erase(SIZE)]

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        value = self.labels[index] * self.records[index % 100]["weight"] * (1 + self.order[index] % 7)
        for transform in filter(None, [*self._transforms, ERASE]):
            value = transform(index, value)
        return value * (index not in data_settings.MUTED) + torch.rand(1)


class Mining:
    """It reads its table as it goes, ahead of the steps if there are workers."""

    def __init__(self):
        self.instead = {}

    def __iter__(self):
        return (self.instead.get(index, index) for index in range(SIZE))


class Stream(IterableDataset):
    def __init__(self):
        self.skipped = set()

    def __iter__(self):
        return (torch.full((1,), index / 9) for index in range(SIZE) if index not in self.skipped)


class Documents(IterableDataset):
    """It keeps the list that it began with, and so many of its items as `ahead` says."""

    def __init__(self, ahead):
        self.ahead = ahead
        self.values = [index / 9 for index in range(SIZE)]

    def __iter__(self):
        began, pid = time.monotonic(), os.getpid()
        buffer = []
        for value in tqdm(self.values, file=io.StringIO(), mininterval=0.002):
            buffer.append(value)
            if len(buffer) > self.ahead and time.monotonic() > began and pid:
                yield torch.full((1,), buffer.pop(0))


class Labelled(Samples):
    def __getitem__(self, index):
        value = super().__getitem__(index)
        return value if index < 14 else teacher(value).detach()


def by_rate(samples):
    rate = optimizer.param_groups[0]["lr"]
    return torch.tensor([[index * (1.0 if index < 14 else rate)] for index in samples])


class ByCount:
    def __init__(self, optimizer):
        self.optimizer = weakref.proxy(optimizer)

    def __call__(self, samples):
        count = float(self.optimizer.state.get(net.bias, {}).get("step", 0))
        return torch.tensor([[index + count * (index >= 14)] for index in samples])


@dataclass(slots=True)
class Share:
    of_first: float = 1.0


class Mixture(IterableDataset):
    """Its weights lie where plain attributes do not, and its buffer hides a change from the last batch."""

    def __init__(self):
        self.share = Share()
        self.shared = multiprocessing.Value("d", 1.0)
        self.history = [[1.0]]
        self.counts = defaultdict(float, first=1.0)

    def __iter__(self):
        buffer = []
        for index in range(SIZE):
            weight = self.share.of_first * self.history[0][-1] * self.counts["first"]
            buffer.append(index / 9 * weight * (1 if WORKERS else self.shared.value))
            if len(buffer) > 8:
                yield torch.full((1,), buffer.pop(0))

    def shift(self):
        self.share.of_first += 1
        self.shared.value += 1
        self.history[0].append(len(self.history[0]) + 1.0)
        self.counts["first"] += 1


class Net(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.clip = nn.Identity()
        self.last = nn.Linear(1, 1)
        self.transform = Erase(SIZE)
        self.most = 99

    def forward(self, batch):
        return self.last(super().forward(batch))

    def collate(self, samples):
        batch = self.clip(torch.stack(samples)).clamp(max=self.most)
        return self.transform(int(batch[0]), batch)


class Trainer:
    def __init__(self, model):
        self.model = model
        self.transform = Erase(SIZE)

    def collate(self, samples):
        return self.augment(torch.stack(samples))

    def augment(self, batch):
        return self.transform(int(batch[0]), batch)


def erase_globally(loader):
    global ERASE
    ERASE = Erase(14)


def rebind(loader):
    loader.dataset.values = [*loader.dataset.values[:14], *range(SIZE - 14)]


def blank(first):
    return lambda loader: loader.dataset.values.__setitem__(slice(first, first + 2), [0.0, 0.0])


CHANGES = {
    "labels": lambda loader: loader.dataset.labels[14::3].zero_(),
    "order": lambda loader: np.random.shuffle(loader.dataset.order[2:]),
    "record": lambda loader: loader.dataset.records[15].update(weight=3.0),
    "swapped": lambda loader: setattr(loader.dataset, "_transforms", [Erase(14)]),
    "appended": lambda loader: loader.dataset._transforms.append(lambda index, value: value + index),
    "weights": lambda loader: loader.sampler.weights[-40:].mul_(1.01),
    "module": lambda loader: data_settings.MUTED.append(15),
    "mining": lambda loader: loader.sampler.instead.update({11: 3, 13: 2}),
    "stream": lambda loader: loader.dataset.skipped.update({1, 9, 15}),
    "trainer": lambda loader: setattr(loader.collate_fn.__self__, "transform", Erase(7)),
    "global": erase_globally,
    "rebound": rebind,
    "unread": blank(17),
    "behind": blank(14),
    "model_object": lambda loader: setattr(net, "transform", Erase(7)),
    "model_layer": lambda loader: setattr(net, "clip", nn.Hardtanh(-1, 7)),
    "model_number": lambda loader: setattr(net, "most", 6),
    "teacher": lambda loader: teacher.bias.data.add_(1),
    "rate": lambda loader: optimizer.param_groups[0].update(lr=0.0006),
    "count": lambda loader: None,
    "mixture": lambda loader: loader.dataset.shift(),
}
AHEAD = {"rebound": 0, "unread": 4, "behind": 8, "both": 8}
if sys.argv[2:] == ["both"]:  # One item is changed in the buffer, and one before it gets there.
    CHANGES = {"both": blank(15)}

job = cr.init()
saboteur.seed(job.rank)
net = Net()
model = cr.replicate(net, groups=job.groups)
optimizer = torch.optim.Adam(model.parameters())
trainer = Trainer(model)
teacher = nn.Linear(1, 1)
made_early = {name: Samples() for name in list(CHANGES)[::2]}
made_early |= {name: Documents(ahead) for name, ahead in AHEAD.items()}
made_early |= {"teacher": Labelled(), "rate": range(SIZE), "count": range(SIZE), "mixture": Mixture()}
seen = {name: [] for name in CHANGES}
for name, change in CHANGES.items():
    sampler = WeightedRandomSampler(torch.ones(SIZE), 200) if name == "weights" else None
    sampler = Mining() if name == "mining" else sampler
    dataset = Stream() if name == "stream" else made_early.get(name) or Samples()
    collate = {
        "trainer": trainer.collate,
        "model": net.collate,
        "rate": by_rate,
        "count": ByCount(optimizer),
    }.get(name.partition("_")[0])
    loader = DataLoader(dataset, 2, sampler=sampler, collate_fn=collate, num_workers=WORKERS)
    for step in job.steps(10, data=loader, snapshot_every=1):
        with step:
            saboteur.enter(step)
            saboteur.reach(name)
            seen[name] += step.batch.flatten().tolist()
            optimizer.zero_grad()
            model(step.batch).sum().backward()
            optimizer.step()
            if step.index == 3 or name == "mixture":
                change(loader)
    net.clip, net.transform, net.most = nn.Identity(), Erase(SIZE), 99
saboteur.finish(job, {"model": model}, layers=[name for name, _ in net.named_children()], **seen)
