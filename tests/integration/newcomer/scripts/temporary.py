"""The loop keeps its results in temporary places, which the set-up has made and written to."""

import os
import tempfile
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory, mkdtemp, mkstemp
from time import time

import saboteur
import torch

import closeranks as cr

tempfile.tempdir = str(saboteur.FOLDER / "tmp")
above = TemporaryDirectory()
job = cr.init()
model = cr.replicate(torch.nn.Linear(1, 1), groups=job.groups)
began = time()
descriptor, name = mkstemp()
os.close(descriptor)
with TemporaryDirectory() as passing:
    Path(passing, "scratch").write_text("gone before the loop")
with TemporaryDirectory() as folder, NamedTemporaryFile() as file:
    places = [*(Path(each, "best") for each in (above.name, folder, mkdtemp())), Path(name), Path(file.name)]
    for place in places[:-1]:
        place.write_text("untrained")
    file.write(b"untrained")
    file.flush()
    for step in job.steps(6, snapshot_every=1):
        with step:
            saboteur.enter(step)
            if step.index == 1:
                for place in places:
                    place.write_text(f"trained since {began}")
    found = [place.read_text() for place in places]
saboteur.finish(job, {}, found=found, expected=f"trained since {began}")
