"""A quick check of a process that is about to take a seat."""

import psutil
import torch

_SIZE = 128
_PATTERN_BYTES = 8 << 20
_LEAST_FREE_BYTES = 64 << 20


class UnfitError(RuntimeError):
    """This process, its device or its host must not be given a seat."""


def check_health(device: torch.device) -> None:
    """It takes milliseconds, and draws from no generator."""
    if (free := psutil.virtual_memory().available) < _LEAST_FREE_BYTES:
        raise UnfitError(f"the host has only {free >> 20} MB of memory free")
    try:
        # Small whole numbers are exact in any precision and in any order of summation.
        factor = torch.arange(_SIZE * _SIZE).view(_SIZE, _SIZE) * 7 % 11 % 3 - 1
        on_device = factor.to(device, torch.float32)
        is_right = torch.equal((on_device @ on_device).cpu().long(), factor @ factor)
        pattern = torch.arange(_PATTERN_BYTES // 8) * 0x0101_0101_0101
        is_kept = torch.equal(pattern.to(device, copy=True).bitwise_not_().cpu(), ~pattern)
    except RuntimeError as error:
        raise UnfitError(f"device {device} failed: {error}") from None
    if not is_right:
        raise UnfitError(f"device {device} got a matrix product wrong")
    if not is_kept:
        raise UnfitError(f"the memory of device {device} did not keep what was written to it")
