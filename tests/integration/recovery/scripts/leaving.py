"""The ways in which a script leaves its loop before the end."""

import sys
from contextlib import suppress

import saboteur
import torch
from torch import nn

import closeranks as cr

CASE = sys.argv[1]
job = cr.init()
torch.manual_seed(0)
model = cr.replicate(nn.Linear(4, 1), groups=job.groups)
optimizer = torch.optim.Adam(model.parameters())
saboteur.seed(job.rank)
state = {"model": model, "optimizer": optimizer}
batches = [torch.full((4,), float(n)) for n in range(5 - 2 * job.rank if "short" in CASE else 5)]
with suppress(StopAsyncIteration):
    for step in job.steps(12, state=state, data=batches):
        if CASE == "short above" and step.epoch == 1:
            break
        with step:
            saboteur.enter(step)
            if CASE == "short inside" and step.epoch == 1:
                break
            optimizer.zero_grad()
            model(step.batch).square().sum().backward()
            optimizer.step()
        saboteur.reach("below")
        if step.index == 6 and CASE == "raise":
            raise StopAsyncIteration
        if step.index == 6 and CASE == "exit":
            saboteur.finish(job, state)
            sys.exit()
saboteur.finish(job, state)
