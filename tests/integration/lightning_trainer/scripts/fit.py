"""Trains a tiny classifier once for each case that is named: `fit.py stock|ours CASE...`.

Faults are set off at points called CASE:WHERE, by the trainer's global step. `stock` never calls cr.init.
"""

import json
import os
import re
import shutil
import signal
import sys
from types import SimpleNamespace

import lightning.pytorch as pl
import saboteur
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    TQDMProgressBar,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, default_collate
from torchmetrics import AUROC, Accuracy

kind, *cases = sys.argv[1:]
if kind == "ours":
    import closeranks as cr
    from closeranks.integrations.lightning import Trainer

    job = cr.init()
    assert rank_zero_only.rank == job.rank
else:
    Trainer = pl.Trainer

RANK = int(os.environ["RANK"])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORKERS = {"num_workers": 1, "persistent_workers": True}


class Points(Dataset):
    """It draws random numbers, as augmentation does."""

    def __init__(self, count):
        self.points = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + torch.randn(4) / 10, index % 3


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(RANK)
        return ((torch.randn(4, generator=generator), index % 3) for index in range(15))


class Data(pl.LightningDataModule):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.scale = 1.0

    def prepare_data(self):
        """Lightning makes a Gloo group of its own around this."""

    def collate(self, samples):
        points, labels = default_collate(samples)
        if self.case == "resumed" and labels[0] == 0:  # A worker sees the step at which it was started.
            points += self.trainer.global_step / 100
        return points * self.scale, labels

    def train_dataloader(self):
        if self.case == "manual":
            sampler = WeightedRandomSampler(range(1, 13), 12)
            return {
                "long": DataLoader(Points(24), 3, shuffle=True, **WORKERS),
                "short": DataLoader(Points(12), 3, sampler=sampler),
            }
        if self.case == "stream":
            return DataLoader(Stream(), 3)
        workers = int(self.case == "resumed")
        return DataLoader(Points(30), 3, shuffle=True, collate_fn=self.collate, num_workers=workers)

    def val_dataloader(self):
        return DataLoader(Points(18), 3, **(WORKERS if self.case == "manual" else {}))

    test_dataloader = val_dataloader


class Classifier(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.body = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2))
        self.head = nn.Linear(16, 3)
        self.accuracy = Accuracy("multiclass", num_classes=3)
        self.area = AUROC("multiclass", num_classes=3)
        self.noise = 0.0

    def forward(self, points):
        return self.head(self.body(points + self.noise))

    def on_train_epoch_start(self):
        self.noise = torch.rand(()).item() / 10
        self.trainer.datamodule.scale *= 1.1 if self.case == "ddp" else 1

    def training_step(self, batch, index):
        logits = saboteur.in_backward(self(batch[0]), f"{self.case}:backward")
        saboteur.in_backward(logits, f"{self.case}:backward of batch {index}")
        loss = cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        logits = self(batch[0])
        self.log("val_loss", cross_entropy(logits, batch[1]), sync_dist=True)
        self.area.update(logits.float(), batch[1])
        self.log("area", self.area)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        if self.case == "stream":
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Classifier):
    automatic_optimization = False

    def training_step(self, batches):
        for optimizer, (points, labels) in zip(self.optimizers(), batches.values(), strict=True):
            with self.toggled_optimizer(optimizer):
                loss = cross_entropy(saboteur.in_backward(self(points), "manual:backward"), labels)
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
            saboteur.enter(SimpleNamespace(index=self.global_step))
        self.lr_schedulers().step()
        self.log("loss", loss)

    def configure_optimizers(self):
        first = torch.optim.Adam(self.body.parameters(), 0.05)
        second = torch.optim.SGD(self.head.parameters(), 0.05, momentum=0.9)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.9)]


class Sharded(Classifier):
    def configure_model(self):
        for part in (self.body, self.head):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Witness(pl.Callback):
    def __init__(self, case):
        self.case = case
        self.events = []

    def see(self, event, trainer):
        self.events.append([event, trainer.global_step, trainer.current_epoch])
        if not trainer.sanity_checking:
            saboteur.enter(SimpleNamespace(index=trainer.global_step))
            saboteur.reach(f"{self.case}:{event}")


for name in """sanity_check_end train_start train_end train_epoch_start train_epoch_end train_batch_start
    train_batch_end validation_batch_end validation_end save_checkpoint test_end exception""".split():  # noqa: SIM905
    setattr(Witness, f"on_{name}", lambda self, trainer, *_, name=name, **__: self.see(name, trainer))


class Preemption(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if (RANK, trainer.global_step) == (1, 2):
            signal.raise_signal(signal.SIGTERM)


def reach_after(owner, method, point):
    stock = getattr(owner, method)
    setattr(owner, method, lambda *given, **named: (stock(*given, **named), saboteur.reach(point))[0])


def options_for(case, folder):
    best = ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
    match case:
        case "ddp":
            options = {"max_epochs": 3, "accumulate_grad_batches": 2, "val_check_interval": 3}
            return options | {"gradient_clip_val": 0.5, "callbacks": [best, LearningRateMonitor()]}
        case "manual":
            options = {"max_epochs": 9, "num_sanity_val_steps": 0, "check_val_every_n_epoch": 2}
            options |= {"strategy": "ddp_find_unused_parameters_true", "profiler": "simple"}
            stopping = EarlyStopping("val_loss", min_delta=9, patience=1, check_on_train_epoch_end=False)
            return options | {"callbacks": [stopping, TQDMProgressBar()], "precision": "bf16-mixed"}
        case "stream":
            steps = ModelCheckpoint(every_n_train_steps=2, save_last="link")
            options = {"max_steps": 8, "accumulate_grad_batches": 2, "limit_val_batches": 2}
            return options | {"callbacks": [steps, WeightAveraging()], "max_time": {"days": 1}}
        case "begun" | "resumed":
            last = ModelCheckpoint(folder / "saved", save_last=True, enable_version_counter=False)
            return {"max_epochs": 3, "callbacks": [last]}
        case "twice":
            return {"max_epochs": 1, "callbacks": [best]}
        case "stopped":
            return {"max_epochs": 1, "callbacks": [OnExceptionCheckpoint(folder), Preemption()]}
        case "fp16":
            scaler = torch.amp.GradScaler(DEVICE, 2.0**17, growth_interval=2)  # It skips some updates.
            precision = MixedPrecision("16-mixed", DEVICE, scaler)
            return {"max_epochs": 2, "plugins": [precision], "callbacks": [best]}
        case "fsdp" | "fsdp_resumed":
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
            options = {"max_epochs": 3, "accumulate_grad_batches": 2, "val_check_interval": 3}
            last = ModelCheckpoint(folder / "saved", save_last=True, save_on_train_epoch_end=True)
            return options | {"strategy": strategy, "callbacks": [last]}


def describe(folder):
    """All that the checkpoints and the logs hold, but for times and the folder's name."""

    def plain(value):
        if isinstance(value, dict):
            return {plain(key): plain(item) for key, item in value.items() if key != "Timer"}
        return re.sub(f".*/(begun|fsdp|{folder.name})/", "", value) if isinstance(value, str) else value

    found = {"versions": sorted(plain(str(path)) for path in folder.rglob("version_*"))}
    for path in sorted(folder.rglob("*.ckpt")):
        files = [path]
        if path.is_dir():
            files = [path / "meta.pt", folder / "whole.pt"]
            dcp_to_torch_save(path, files[1])
        contents = [plain(torch.load(file, map_location="cpu", weights_only=False)) for file in files]
        found[plain(str(path))] = {
            key: saboteur.digest(value) for content in contents for key, value in content.items()
        }
    return found | {plain(str(path)): path.read_text().splitlines() for path in folder.rglob("metrics.csv")}


class Interruption(pl.Callback):
    def __init__(self, case):
        self.last_epoch = {"begun": 0, "fsdp": 1}.get(case)

    def on_train_epoch_end(self, trainer, _):
        trainer.should_stop |= trainer.current_epoch == self.last_epoch


def train(case):
    folder = saboteur.FOLDER / case
    origin = {"resumed": "begun", "fsdp_resumed": "fsdp"}.get(case)
    if origin in cases:
        if RANK == 0:
            shutil.copytree(folder.with_name(origin) / "saved", folder / "saved")
        torch.distributed.barrier()
    pl.seed_everything(1, workers=True)
    witness = Witness(case)
    options = options_for(case, folder)
    options["callbacks"] += [witness, Interruption(case)]
    options["logger"] = [
        CSVLogger(folder),
        *([TensorBoardLogger(folder, "board")] if case == "twice" else []),
    ]
    if case not in ("ddp", "manual"):
        options |= {"enable_progress_bar": False, "enable_model_summary": False}
    if kind == "stock":
        options |= {"devices": 2, "accelerator": "cpu"}
    trainer = Trainer(default_root_dir=folder, log_every_n_steps=1, **options)
    trainer.snapshot_every = 3
    reach_after(trainer.logger, "save", f"{case}:logged")
    reach_after(trainer.strategy, "save_checkpoint", f"{case}:saved")
    model = {"manual": Manual, "fsdp": Sharded, "fsdp_resumed": Sharded}.get(case, Classifier)(case)
    data = Data(case)
    if case == "twice":
        trainer.validate(model, data, verbose=False)
    trainer.fit(model, data, ckpt_path={"begun": "last", "fsdp": folder / "saved/last.ckpt"}.get(origin))
    if case == "twice":
        trainer.fit_loop.max_epochs += 2
        trainer.fit(model, data)
    result = {
        "weights": saboteur.digest(model.state_dict()),
        "optimizers": saboteur.digest([optimizer.state_dict() for optimizer in trainer.optimizers]),
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "next number": torch.rand(()).item(),
    }
    if case == "ddp":
        result["test"] = trainer.test(model, data, ckpt_path="best", verbose=False)
    torch.distributed.barrier()
    return result | {"events": witness.events, "files": {} if RANK else describe(folder)}


for case in cases:
    (saboteur.FOLDER / f"{case}{RANK}.json").write_text(json.dumps(train(case)))
