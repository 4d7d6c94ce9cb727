"""A script whose set-up overwrites and removes what its steps write, as one with no resume of its own may."""

import argparse
import json
import logging
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.distributed as dist

import closeranks as cr

parser = argparse.ArgumentParser()
parser.add_argument("work", type=Path)
parser.add_argument("--stop")
parser.add_argument("--at", type=int, default=7)
parser.add_argument("--lose", type=int, help="The step in which rank 0 is killed, once.")
args = parser.parse_args()
job = cr.init()
torch.manual_seed(0)
model = cr.replicate(torch.nn.Linear(4, 1), groups=job.groups)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

out = args.work / "out"
timed = args.work / "timed" / f"{time.time_ns()}-{job.rank}"
timed.mkdir(parents=True)
own = args.work / f"rank-{'ab'[job.rank]}-{os.getpid()}"
own.mkdir()
scratch = tempfile.TemporaryDirectory()
if job.rank == 0:
    shutil.rmtree(out / "samples", ignore_errors=True)
    (out / "samples").mkdir(parents=True)
    shutil.rmtree(args.work / "shards", ignore_errors=True)
    (args.work / "shards").mkdir()
    (args.work / "shards" / f"{time.time_ns()}.bin").write_text("made anew by each set-up")
    (out / "appended.csv").unlink(missing_ok=True)
    (out / "STOP").unlink(missing_ok=True)
    (out / "history.json").write_text("[]")
    (out / "settings.json").write_text(json.dumps(args.stop))
    torch.save(model.state_dict(), out / "best.pt")
    torch.save(model.state_dict(), timed / "best.pt")
    table = (out / "table.csv").open("w")
    table.write("step,loss\n")
    with (out / "appended.csv").open("a") as file:
        file.write("step\n")
    logging.basicConfig(filename=out / "train.log", filemode="w", level="INFO", format="%(message)s")
    predictions = np.memmap(out / "predictions.bin", np.float32, "w+", shape=(12,))
    with h5py.File(out / "curves.h5", "w") as curves:
        curves.create_dataset("loss", (12,), "f4")
dist.barrier()

best_path = None
for step in job.steps(12, checkpoint_dir=args.work / "checkpoints", checkpoint_every=3, snapshot_every=2):
    with step:
        if (job.rank, step.index, step.attempt) == (0, args.lose, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        if step.index == args.at and args.stop == "bug":
            raise ValueError("planted")
        if step.index == args.at and args.stop == "term":
            signal.raise_signal(signal.SIGTERM)
        optimizer.zero_grad()
        loss = model(torch.full((1, 4), 0.1 * (step.index + job.rank))).square().mean()
        loss.backward()
        optimizer.step()
    (timed / f"part-{step.index}.json").write_text(str(loss.item()))
    (own / f"part-{step.index}").write_text(str(loss.item()))
    if step.index == 2:
        best_path = Path(scratch.name, f"step-{step.index}.pt")
        torch.save(model.state_dict(), best_path)
    if job.rank == 0:
        table.write(f"{step.index},{loss.item()}\n")
        logging.info("step %d", step.index)
        predictions[step.index] = loss.item()
        with (out / "appended.csv").open("a") as file:
            file.write(f"{step.index}\n")
        with h5py.File(out / "curves.h5", "a") as curves:
            curves["loss"][step.index] = loss.item()
        (out / "samples" / f"{step.index}.txt").write_text(f"{loss.item()}\n")
        if step.index < 4:
            history = json.loads((out / "history.json").read_text())
            (out / "history.json").write_text(json.dumps([*history, loss.item()]))
            torch.save(model.state_dict(), out / "best.pt")
            torch.save(model.state_dict(), timed / "best.pt")

if job.rank == 0:
    bests = [out / "best.pt", timed / "best.pt", best_path, Path(scratch.name, "step-2.pt")]
    with h5py.File(out / "curves.h5") as curves:
        found = [curves["loss"][:].tolist(), *(torch.load(path)["module.weight"].tolist() for path in bests)]
    found += [[path.read_text() for path in sorted(folder.glob("part-*"))] for folder in (timed, own)]
    found.append(len(list((args.work / "shards").iterdir())))
    (out / "result.json").write_text(json.dumps(found))
