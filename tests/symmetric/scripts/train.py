"""A small model under DDP or FSDP2, whose ranks can be killed in the middle of a collective."""

import argparse
import os

import saboteur
import torch
from torch import nn

import closeranks as cr
from closeranks.backend.options import BackendOptions
from closeranks.backend.symmetric import choice
from closeranks.backend.symmetric.host import _Turn
from closeranks.backend.symmetric.stream import Stream

parser = argparse.ArgumentParser()
parser.add_argument("wrapper", choices=["replicate", "shard"])
parser.add_argument("--zero-cta", action="store_true")
parser.add_argument("--move", type=int, help="This rank's replacement claims to be on another host.")
args = parser.parse_args()

choice._BUFFER_BYTES |= {"cpu": 32 << 10, "cuda": 32 << 10}
phase = None


def sabotage(medium):
    meet = medium.meet

    def meet_and_die(self):
        """The peers have seen this rank's data, and will wait for it in the next round."""
        meet(self)
        saboteur.reach(f"{phase} collective")

    medium.meet = meet_and_die


sabotage(_Turn)
sabotage(Stream)

options = {"dp_cp": cr.GroupOptions(pg_options=BackendOptions(zero_cta=True))} if args.zero_cta else None
job = cr.init(symmetric_memory=args.wrapper == "replicate" and not args.zero_cta, options=options)
if job.is_replacement and job.rank == args.move:
    os.environ["CLOSERANKS_HOST"] = "elsewhere"
saboteur.seed(0)
model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
model.to(job.device)
if args.wrapper == "shard":
    cr.shard(model, groups=job.groups, blocks=[nn.Linear], symmetric_memory=True)
else:
    model = cr.replicate(model, groups=job.groups)
saboteur.seed(job.rank)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

state = {"model": model, "optimizer": optimizer}
for step in job.steps(12, state=state):
    with step:
        saboteur.enter(step)
        optimizer.zero_grad()
        inputs = torch.randn(4, 8).to(job.device)
        if args.zero_cta:
            gathered = inputs.repeat(job.world_size, 1)
            torch.distributed.all_gather_into_tensor(gathered, inputs, group=job.groups.dp_cp)
            inputs = inputs + gathered.mean()
        phase = "forward"
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        phase = "backward"
        loss.backward()
        phase = None
        saboteur.reach("update")
        optimizer.step()
links = job.groups.dp_cp.link.network.links.values()
saboteur.finish(job, state, libraries=sorted({link._communicator().library for link in links}))
