"""A compiled model whose classes are in the script and beside it. It counts what each process compiles."""

import atexit
import dataclasses
import json
import logging
import os
import sys

import saboteur
import torch
import torch.distributed as dist
from parts import Block, seen_ranks
from torch import nn

import closeranks as cr

CASE = sys.argv[1]
torch.set_num_interop_threads(1)
logging.getLogger("train").addHandler(logging.FileHandler(saboteur.FOLDER / "said.txt"))


@dataclasses.dataclass(frozen=True)
class Sizes:
    width: int = 8


class Net(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes
        self.blocks = nn.Sequential(Block(sizes.width), Block(sizes.width))

    def forward(self, x):
        shift = dist.get_rank() if CASE == "baked" else 0
        return self.blocks[:2](x + shift) / self.sizes.width


job = cr.init(device="cuda" if CASE == "gpu" else "cpu")
seen_ranks.append(job.rank)
if CASE == "fails" and job.is_rehearsal:
    raise LookupError("no licence for a rehearsal")
atexit.register(lambda: print(f"rank {job.rank} exits\n", end=""))
torch.manual_seed(0)
model = cr.replicate(Net(Sizes()).to(job.device), groups=job.groups)
model.module.blocks[0].register_forward_hook(lambda module, inputs, output: output * 2)
compiled = torch.compile(model, backend="inductor" if CASE == "gpu" else "aot_eager")
optimizer = torch.optim.AdamW(model.parameters())
saboteur.seed(job.rank)
state = {"model": model, "optimizer": optimizer}
graphs = torch._dynamo.utils.counters["stats"]
graphs_before = graphs["unique_graphs"]
for step in job.steps(6, state=state):
    with step:
        if not job.is_rehearsal:
            saboteur.enter(step)
            saboteur.reach("kill")
        elif CASE == "slow":
            with saboteur.undiverted():
                (saboteur.FOLDER / "rehearsing").touch()
            saboteur.time.sleep(1000)
        else:
            print("a rehearsal is heard")
            torch.save("a rehearsal's", saboteur.FOLDER / "rehearsal.pt")
            logging.getLogger("train").warning("a rehearsal's")
        optimizer.zero_grad()
        compiled(torch.randn(4, 8, device=job.device)).square().mean().backward()
        optimizer.step()
logging.getLogger("train").warning("done")
print(json.dumps({"pid": os.getpid(), "graphs": graphs["unique_graphs"] - graphs_before}) + "\n", end="")
saboteur.finish(job, state, seen_ranks=seen_ranks)
