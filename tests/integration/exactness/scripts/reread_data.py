"""One loop for each case that is named. Its data holds something that the last batch before a fault hides."""

import os
import sys

import saboteur
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import closeranks as cr
from closeranks.state.data import training_state

SIZE = 2000


class Late(Dataset):
    """Only the samples from `first` on depend on what `read` gives."""

    def __init__(self, read, first=18, last=SIZE):
        self.read = read
        self.touched = range(first, last)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.tensor([index / 9 + (float(self.read()) if index in self.touched else 0)])


class Documents(IterableDataset):
    def __init__(self):
        self.values = [index / 9 for index in range(SIZE)]

    def __iter__(self):
        buffer = []
        for value in self.values:
            buffer.append(value)
            if len(buffer) > 8:
                yield torch.full((1,), buffer.pop(0))

    def blank(self, first):
        self.values[first : first + 2] = [0.0, 0.0]


class Steered(IterableDataset):
    level = 0

    def __iter__(self):
        return (torch.full((1,), index / 9 + self.level % 100_000 / 1000) for index in range(SIZE))


def moments():
    return optimizer.state[net.wide]["exp_avg"].sum() if optimizer.state else 0


def gradient():
    return 0 if net.wide.grad is None else net.wide.grad.sum()


def summing(tensor):
    return lambda: tensor.detach().sum()


class Wrapping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Collator:
    """As a library's, which holds the model."""

    def __init__(self, model):
        self.model = model

    def __call__(self, samples):
        batch = torch.stack(samples)
        return batch + (batch >= 2) * self.model.wide.detach().sum()


Collator.__module__ = Collator.__call__.__module__ = "torch.utils.data"


class Net(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.wide = nn.Parameter(torch.zeros(20_000))

    def forward(self, batch):
        return super().forward(batch) * (1 + self.wide.mean())


job = cr.init()
saboteur.seed(job.rank)
net = Net()
model = cr.replicate(net, groups=job.groups)
optimizer = torch.optim.Adam(model.parameters())
torch.utils.data.kept_by_a_library = net
unrestored = cr.transient(torch.zeros(20_000))
DATA = {
    "no_moments_yet": Late(moments),
    "moments": Late(moments),
    "gradient": Late(gradient),
    "parameter": Late(summing(net.wide)),
    "alias": Late(summing(net.wide.data)),
    "shape": Late(lambda: torch.utils.data.kept_by_a_library.wide.shape[0]),
    "library": Late(lambda: torch.utils.data.kept_by_a_library.wide.detach().sum()),
    "transient": Late(lambda: unrestored[0], 10, 12),
    "subclass": Late(moments),
    "collator": Late(int),
    "no_room": Late(moments),
    "unrepeatable": Steered(),
    "behind": Documents(),
    "unread": Documents(),
}
BLANKED = {"behind": 14, "unread": 18}
if "no_room" in sys.argv:
    training_state._SELDOM_READ = 0
seen = {name: [] for name in sys.argv[1:]}
for name in seen:
    kind = Wrapping if name == "subclass" else DataLoader
    collate = Collator(net) if name == "collator" else None
    loader = kind(DATA[name], 2, collate_fn=collate, num_workers=int(isinstance(DATA[name], Late)))
    for step in job.steps(12, data=loader, snapshot_every=4):
        with step:
            saboteur.enter(step)
            saboteur.reach(f"{name} again" if step.attempt else name)
            seen[name] += step.batch.flatten().tolist()
            optimizer.zero_grad()
            model(step.batch).square().sum().backward()
            optimizer.step()
            unrestored += 1
            if name == "unrepeatable":  # As a loss is, with kernels that do not repeat.
                loader.dataset.level = os.getpid()
            if step.index == 3 and name in BLANKED:
                loader.dataset.blank(BLANKED[name])
order = list(optimizer.state_dict()["state"])
saboteur.finish(job, {"model": model, "optimizer": optimizer}, order=order, **seen)
