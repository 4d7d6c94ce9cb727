"""Fits once for each case that is named. Only late samples show what the workers were started with."""

import json
import sys
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import saboteur
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

import closeranks as cr
from closeranks.integrations.lightning import Trainer

SIZE = 20_000
LATE = 32
SHIFTS = [0.0] * SIZE


class Samples(Dataset):
    def __init__(self):
        self.tensor = torch.arange(SIZE) / 9
        self.array = np.ones(SIZE)
        self.records = [{"weight": 1.0} for _ in range(2000)]

    def __len__(self):
        return 48

    def __getitem__(self, index):
        value = self.tensor[index] * float(self.array[index]) * self.records[index]["weight"]
        return index, (value + SHIFTS[index]).reshape(1)

    def change(self):
        self.tensor[LATE:] += 1
        self.array = np.concatenate([self.array[:LATE], self.array[LATE:] * 2])
        self.records[LATE + 2]["weight"] += 1
        self.records[LATE + 3]["weight"] += 1
        SHIFTS[LATE:] = [shift + 1 for shift in SHIFTS[LATE:]]


class Data(pl.LightningDataModule):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.samples = Samples()

    def collate(self, samples):
        indices, values = default_collate(samples)
        if self.case == "trainer" and indices[0] >= LATE:
            weight = self.trainer.lightning_module.wide
            moments = self.trainer.optimizers[0].state.get(weight, {})
            values += weight.detach().sum() + moments.get("exp_avg", torch.zeros(1)).sum()
        return values

    def train_dataloader(self):
        return DataLoader(self.samples, 2, collate_fn=self.collate, num_workers=1)


class Model(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.wide = nn.Parameter(torch.zeros(SIZE))
        self.seen = []

    def reach(self, hook):
        if hook == self.case:
            self.trainer.datamodule.samples.change()

    def setup(self, stage):
        self.reach("setup")

    def on_train_start(self):
        self.reach("train_start")

    def on_train_epoch_start(self):
        self.reach("epoch_start")

    def training_step(self, batch):
        saboteur.enter(SimpleNamespace(index=self.global_step))
        saboteur.reach(self.case)
        self.seen += batch.flatten().tolist()
        return (batch * self.wide.mean() - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


job = cr.init()
for case in sys.argv[1:]:
    pl.seed_everything(1)
    model = Model(case)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_epochs=2, enable_checkpointing=False, use_distributed_sampler=False, **quiet)
    trainer.snapshot_every = 3
    trainer.fit(model, datamodule=Data(case))
    result = {"seen": model.seen, "weights": saboteur.digest(model.state_dict())}
    (saboteur.FOLDER / f"{case}{job.rank}.json").write_text(json.dumps(result))
