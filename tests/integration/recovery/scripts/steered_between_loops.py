"""The code between the loops goes by the weights. With those of the set-up it would go another way."""

import sys

import saboteur
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import closeranks as cr

saving = {"checkpoint_dir": sys.argv[1], "checkpoint_every": 2} if len(sys.argv) > 1 else {}
job = cr.init()
saboteur.seed(0)
inputs = torch.randn(96, 8)
labels = inputs[:, :4].argmax(1)
net = nn.Sequential(nn.Linear(8, 80), nn.Tanh(), nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 4))
model = cr.replicate(net, groups=job.groups)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
lengths = []


def train(name, steps, data=None):
    lengths.append(0)
    for step in job.steps(steps, data=data, snapshot_every=2, **saving):
        with step:
            saboteur.enter(step)
            saboteur.reach(name)
            x, y = (inputs, labels) if data is None else step.batch
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            lengths[-1] += 1
    saboteur.reach(f"after {name}")


@torch.no_grad()
def mistakes():
    return net(inputs).argmax(1) != labels


@torch.compile(backend="eager")
def compiled_rate(wrong):
    return wrong.float().mean().item()


first = mistakes().sum().item()
for epoch in range(4):
    train(f"epoch {epoch}", 2)
    wrong = mistakes()
    counts = wrong.sum().item(), int(wrong.sum()), sum(wrong.tolist()), wrong.numpy().sum()
    if max(counts) >= first or wrong.sum() >= first or compiled_rate(wrong) * 96 > first - 1:
        raise SystemExit("training did not help")
    prune.l1_unstructured(net[2], "weight", amount=0.01)

hard = TensorDataset(inputs[mistakes()], labels[mistakes()])
loader = DataLoader(hard, 2, sampler=DistributedSampler(hard))
train("hard samples", len(loader), loader)
train("by a shape", 3 + len(mistakes().nonzero()) // 8)
saboteur.finish(job, {"model": model, "optimizer": optimizer}, lengths=lengths)
