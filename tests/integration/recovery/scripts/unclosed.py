"""It closes no file, as many scripts do not."""

import gzip
import os
import zipfile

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
tracker.notes = gzip.open(saboteur.FOLDER / f"notes{job.rank}.gz", "wt")  # noqa: SIM115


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
print("end", file=tracker.notes)
archive = zipfile.ZipFile(saboteur.FOLDER / f"archive{job.rank}.zip", "w")
archive.writestr("notes", "end")
