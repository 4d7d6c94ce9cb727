"""Loops that the cheapest recovery would get wrong, and loops that no recovery can serve."""

import os
import sys

import saboteur
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import closeranks as cr

habit = sys.argv[1]
if "--no-snapshots" in sys.argv:
    saboteur.forbid_precautions()
job = cr.init()
saboteur.seed(job.rank)
world = job.groups.world
nets = [nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 4)) for _ in range(2)]
if habit == "own_ddp":
    model, critic = (
        DistributedDataParallel(net, process_group=world, find_unused_parameters=True) for net in nets
    )
elif habit == "plain_ddp":
    model, critic = (DistributedDataParallel(net, process_group=world) for net in nets)
else:
    model, critic = (cr.replicate(net, groups=job.groups) for net in nets)
optimizer, second = (torch.optim.Adam(net.parameters(), 0.01) for net in nets)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
meter = saboteur.Tally()
state = {
    "model": model,
    "critic": critic,
    "optimizer": optimizer,
    "second": second,
    "plateau": plateau,
    "meter": meter,
}
if habit == "forgetful":
    del state["optimizer"]
if habit == "stock_group":
    dist.new_group(backend="gloo")


class Clock:
    def __iter__(self):
        while True:
            yield torch.tensor(list(os.urandom(4)), dtype=torch.float32)


late_group = None
for step in job.steps(12, state=state, data=Clock() if habit == "unrepeatable" else None):
    with step:
        saboteur.enter(step)
        if habit == "uneven" and step.index == 3 and job.rank == 1:
            break
        if habit == "early":
            with torch.no_grad():
                model.module[0].weight.mul_(0.99)
        if habit == "late_group":
            late_group = late_group or dist.new_group()
            names = [None] * job.world_size
            dist.all_gather_object(names, job.rank, group=late_group)
            meter.values += names
        loss = saboteur.in_backward(model(torch.randn(3, 4))).square().mean()
        if habit != "uneven":
            loss.backward()
        if habit != "accumulating" or step.index % 2:
            optimizer.step()
            optimizer.zero_grad()
        saboteur.reach("updated")
        if habit == "gan":
            second.zero_grad()
            saboteur.in_backward(critic(torch.randn(3, 4)), "second_backward").square().mean().backward()
            second.step()
        if habit == "meter":
            meter.values.append(loss.item())
        if habit == "plateau":
            total = loss.detach()
            dist.all_reduce(total, group=world)
            plateau.step(total.item())
saboteur.reach("after_loop")
saboteur.finish(job, state)
