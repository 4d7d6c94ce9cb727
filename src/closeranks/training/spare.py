"""What a spare does while it waits, so that a recovery does not have to."""

import gc
import os
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist
from torch import nn

from closeranks._compat import inductor
from closeranks._compat.dtensors import sharded_alone
from closeranks._compat.nccl import DeviceLibrary
from closeranks._compat.optimizers import keep_off_devices
from closeranks.state.discovery.roots import look_ahead
from closeranks.state.rng import RngState
from closeranks.tensors.checksums import checksums

_LAZY_IMPORTS = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "torch.profiler")


def warm_up(device_type: str, index: int | None) -> None:
    """Import what torch imports on first use, and load the device's libraries if the device is known."""
    for name in _LAZY_IMPORTS:
        import_module(name)
    if device_type != "cpu":  # On the CPU it would take its seconds from the ranks.
        inductor.preload()
    device = torch.device("cpu") if index is None else torch.device(device_type, index)
    if index is not None:
        torch.accelerator.set_device_index(index)
    generators = RngState.capture(device)
    _train_a_little(device, torch.float32)
    _shard_a_little(device)
    if index is not None:
        if torch.get_device_module(device).is_bf16_supported(including_emulation=False):
            _train_a_little(device, torch.bfloat16)
        checksums([torch.zeros(8, device=device)])  # Its kernel is compiled on first use.
        _load_collective_library(device)
        torch.accelerator.synchronize()
        torch.get_device_module(device).empty_cache()
    generators.restore(device)
    look_ahead()
    gc.collect()  # A full collection takes a tenth of a second, and would otherwise be due in the set-up.


def _adam(model: nn.Module) -> torch.optim.AdamW:
    optimizer = torch.optim.AdamW(model.parameters())
    keep_off_devices(optimizer)
    return optimizer


def _train_a_little(device: torch.device, dtype: torch.dtype) -> None:
    """A device loads each kernel when it is first launched, so this uses the commonest layers."""
    with torch.enable_grad():
        model = nn.Sequential(
            nn.Embedding(64, 64), nn.TransformerEncoderLayer(64, 2, 64, activation="gelu", batch_first=True)
        ).to(device, dtype)
        optimizer = _adam(model)
        tokens = torch.zeros(4, 32, dtype=torch.long, device=device)
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _shard_a_little(device: torch.device) -> None:
    """DTensor traces each new operation on fake tensors, and the first few take ten times as long."""
    with torch.device("meta"):
        layers = nn.ModuleList([nn.Embedding(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)])
    for layer in layers:
        for name, parameter in layer.named_parameters():
            setattr(layer, name, nn.Parameter(sharded_alone(parameter.detach(), device)))
    layers.to_empty(device=device)
    for parameter in layers.parameters():
        parameter.grad = torch.zeros_like(parameter.detach().zero_())
    _adam(layers).step()


def _load_collective_library(device: torch.device) -> None:
    """A process's first communicator takes several times as long as a later one."""
    DeviceLibrary(
        dist.HashStore(),
        ranks=[0],
        rank=0,
        name=f"warm-up-{os.getpid()}",
        device=device,
        timeout=timedelta(minutes=5),
        options=None,
        recoverable=True,
    ).shutdown()
