"""The demo's training script in plain form: a small GPT learns the bytes of a text.

    closeranks run --nproc-per-node 3 --spares 1 --run-dir runs/gpt examples/gpt.py README.md

Kill any worker while it runs (`closeranks status runs/gpt` shows their process ids). The digest at the end is
the same.
"""

import argparse
import hashlib
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import closeranks as cr
from closeranks.demo.model import CONTEXT, GPT

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()

job = cr.init()
torch.manual_seed(job.rank)
tokens = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8)
windows = TensorDataset(tokens.unfold(0, CONTEXT + 1, CONTEXT))
loader = DataLoader(windows, batch_size=8, sampler=DistributedSampler(windows, job.world_size, job.rank))
model = cr.replicate(GPT().to(job.device), groups=job.groups)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
for step in job.steps(args.steps, state=state, data=loader):
    with step:
        optimizer.zero_grad()
        loss = model(step.batch[0].to(job.device, torch.long))
        loss.backward()
        optimizer.step()  # The commit point. What follows it sees only real values.
        scheduler.step()
        if job.rank == 0 and step.index % 20 == 0:
            print(f"step {step.index}: loss {loss.item():.3f}")

if job.rank == 0:
    weights = torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])
    print("weights", hashlib.sha256(weights.numpy()).hexdigest())
