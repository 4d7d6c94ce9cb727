"""The demo's training script. It reports to the demo in lines of JSON.

python -m closeranks.demo.train TEXT STEPS DEVICE [VICTIM STEP]
"""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import closeranks as cr
from closeranks.demo.model import CONTEXT, GPT


def report(**fields: object) -> None:
    sys.stdout.write(json.dumps(fields) + "\n")


def main(text: str, steps: str, device: str, victim: str = "", fatal_step: str = "") -> None:
    torch.use_deterministic_algorithms(device != "cpu")
    job = cr.init(device=device)
    torch.manual_seed(job.rank)
    tokens = torch.frombuffer(bytearray(Path(text).read_bytes()), dtype=torch.uint8)
    windows = TensorDataset(tokens.unfold(0, CONTEXT + 1, CONTEXT))
    loader = DataLoader(windows, batch_size=8, sampler=DistributedSampler(windows, job.world_size, job.rank))
    model = cr.replicate(GPT().to(job.device), groups=job.groups)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(steps))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for step in job.steps(int(steps), state=state, data=loader):
        with step:
            optimizer.zero_grad()
            loss = model(step.batch[0].to(job.device, torch.long))
            if (str(job.rank), str(step.index), step.attempt) == (victim, fatal_step, 0):
                loss.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
            loss.backward()
            optimizer.step()
            scheduler.step()
            if job.rank == 0:
                report(step=step.index, loss=loss.item())

    weights = torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])
    report(rank=job.rank, weights=hashlib.sha256(weights.numpy().data).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
