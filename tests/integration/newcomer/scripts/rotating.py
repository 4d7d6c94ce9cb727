"""The loop removes, rewrites and renames what the set-up has written, and a handler notes a failure."""

import shutil
import sys

import saboteur
import torch

import closeranks as cr

job = cr.init()
model = cr.replicate(torch.nn.Linear(1, 1), groups=job.groups)
out = saboteur.FOLDER / f"out{job.rank}"
(out / "first").mkdir(parents=True)
torch.save(model.state_dict(), out / "first" / "weights.pt")
for name in ("renamed", "read"):
    (out / name).write_text("untrained" * 99)
(out / "status").write_text("running")
try:
    for step in job.steps(8, snapshot_every=4, checkpoint_dir=sys.argv[1]):
        with step:
            saboteur.enter(step)
            if step.index == 1:
                shutil.rmtree(out / "first")
                for name in ("renamed", "read"):
                    (out / name).write_text("trained" * 99)
            if step.index == 4:
                (out / "renamed").rename(out / "old")
                seen = (out / "read").read_text()
                (out / "read").unlink()
except ArithmeticError:
    (out / "FAILED").touch()
    (out / "status").write_text("failed")
    raise
with (out / "log").open("a") as log:
    log.write("once")
saboteur.reach("after_loop")
saboteur.finish(job, {}, seen=seen, files={path.name: path.read_text() for path in out.iterdir()})
