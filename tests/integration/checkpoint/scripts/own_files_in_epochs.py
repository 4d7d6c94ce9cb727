"""The code between its loops works with files. Its set-up moves the last run's aside."""

import argparse
import copy
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import closeranks as cr

parser = argparse.ArgumentParser()
parser.add_argument("work", type=Path)
for flag in ("--stop", "--lose", "--warm"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()
job = cr.init()
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
weights = args.work / "model.pt"
if weights.exists():  # Without --warm, the checkpoint replaces all that this changes.
    net.load_state_dict(torch.load(weights))
reference = copy.deepcopy(net).requires_grad_(False) if args.warm else None
model = cr.replicate(net, groups=job.groups)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
out = args.work / "out"
if job.rank == 0:
    if out.exists():
        out.rename(args.work / f"old-{len(list(args.work.glob('old-*')))}")
    out.mkdir()
    (out / "results.json").write_text("[]")
np.savez(args.work / f"arrays{job.rank}.npz", scales=np.arange(4.0))
dist.barrier()

arrays = None
for epoch in range(4):
    for step in job.steps(3, checkpoint_dir=args.work / "checkpoints"):
        with step:
            if args.lose and (job.rank, epoch, step.index, step.attempt) == (1, 2, 0, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            if args.stop and (epoch, step.index) == (2, 1):
                signal.raise_signal(signal.SIGTERM)
            arrays = arrays or np.load(args.work / f"arrays{job.rank}.npz")
            optimizer.zero_grad()
            loss = model(torch.full((1, 4), 0.1 * (arrays["scales"][epoch] + job.rank))).square().mean()
            loss.backward()
            optimizer.step()
    parts = [tempfile.mkdtemp() if job.rank == 0 else None]
    dist.broadcast_object_list(parts)
    Path(parts[0], str(job.rank)).write_text(str(loss.item()))
    dist.barrier()
    if job.rank == 0:
        losses = [Path(parts[0], str(rank)).read_text() for rank in range(2)]
        shutil.rmtree(parts[0])
        results = json.loads((out / "results.json").read_text())
        (out / "results.json").write_text(json.dumps([*results, losses]))
        (out / f"epoch-{epoch}.json").write_text(json.dumps(losses))
        torch.save(net.state_dict(), weights)
