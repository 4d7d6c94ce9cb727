"""A set-up with no seed, which reads the clock and its files, and writes without asking who it is."""

import copy
import datetime
import json
import os
import pickle
import random
import shutil
import time
import uuid
from pathlib import Path

import helper
import numpy as np
import saboteur
import torch

import closeranks as cr

FOLDER = saboteur.FOLDER
above = {
    "rank": os.environ.get("RANK", "0"),
    "name": f"{datetime.datetime.now():%H%M%S%f}",
    "seed": [int(time.time() * 1e6), torch.seed()],
    "order": np.random.permutation(50).tolist(),
    "draws": [random.random(), torch.rand(()).item()],
    "words": list({"alpha", "beta", "gamma", "delta", "epsilon", "zeta"}),
    "settings": json.loads((FOLDER / "settings.json").read_text()),
}
(FOLDER / "runs" / above["name"]).mkdir(parents=True)

job = cr.init()
out = FOLDER / f"out{job.rank}"
below = {
    "was_there": (out / "best.pt").exists(),
    "found": sorted(path.name for path in FOLDER.glob("edit*")),
    "time": [time.time_ns(), time.strftime("%c"), time.perf_counter()],
    "entropy": [
        uuid.uuid4().hex,
        np.random.default_rng().random(),
        random.Random().random(),
        torch.Generator().seed(),
    ],
    "draws": [random.random(), np.random.rand(), torch.rand(()).item()],
    "code": ["script one", helper.VERSION],
}
held = [time.time, os.urandom, os.listdir, open]
shutil.rmtree(out, ignore_errors=True)
out.mkdir()
log = (out / "log.txt").open("w")
print("header", file=log, flush=True)
torch.save("untrained", out / "best.pt")

model = cr.replicate(torch.nn.Linear(1200, 1200), groups=job.groups)
teacher = copy.deepcopy(model.module)
print(json.dumps([job.rank, above, below, saboteur.digest(teacher.state_dict())]) + "\n", end="")
for step in job.steps(8, state={"model": model}, snapshot_every=1):
    with step:
        saboteur.enter(step)
        saboteur.reach("kill")
    if step.committed:
        print(step.index, file=log, flush=True)
        if step.index == 1:
            torch.save("trained", out / "best.pt")
import late  # noqa: E402

assert pickle.loads(pickle.dumps(held)) == [time.time, os.urandom, os.listdir, open]
Path(out / "late.txt").write_text(late.VERSION)
