"""It closes no file, as many scripts do not."""

import os

import saboteur
import torch

import closeranks as cr


class Tracker:
    def __del__(self, write=os.write):
        write(1, b"the tracker is closed\n")


job = cr.init()
tracker = Tracker()
model = cr.replicate(torch.nn.Linear(1, 1), groups=job.groups)
log = (saboteur.FOLDER / f"log{job.rank}").open("w")


def train(path):
    own = path.open("w")
    for step in job.steps(6, snapshot_every=4):
        with step:
            print(step.index, file=log)
            print(step.index, file=own)
            saboteur.enter(step)
    print("end", file=own)


train(saboteur.FOLDER / f"own{job.rank}")
print((saboteur.FOLDER / f"own{job.rank}").read_text().split(), file=log)
