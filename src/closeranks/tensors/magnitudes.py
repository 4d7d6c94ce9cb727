"""The largest absolute value in a tensor, which is NaN if any value is. It reads each byte once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from closeranks._compat.bulk_tensors import largest_of_each

_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def real_values(tensor: Tensor) -> Tensor | None:
    """What `largest` takes, or None if the tensor holds no plain floating-point numbers."""
    values = tensor
    if type(tensor) is not Tensor or tensor.requires_grad:
        if is_lazy(tensor):
            return None
        values = tensor.detach()
    if type(values) is not Tensor or values.layout is not torch.strided or values.is_meta or values.is_nested:
        return None
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    has_memory = values.dtype in _DTYPES and values.numel() and values.untyped_storage().nbytes()
    return values if has_memory else None


def largest(values: Tensor) -> Tensor | float:
    """A device's answer stays there, and the host does not wait."""
    if not values.is_cpu:
        answer: Tensor = torch.linalg.vector_norm(values, float("inf"))
        return answer
    least, most = torch.aminmax(values)  # Several times as fast as the norm. Both are NaN, or neither.
    return max(most.item(), -least.item())


class Magnitudes:
    """`largest` of many tensors at one moment. A device's work is only queued, on the current stream."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._values = [float(largest(tensor)) if tensor.is_cpu else 0.0 for tensor in tensors]
        alike: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            if not tensor.is_cpu:
                alike[tensor.device, tensor.dtype].append(index)
        self._parts: list[tuple[list[int], Tensor, Any, Any]] = []
        for (device, _), indices in alike.items():
            began = _event(device)
            answers = largest_of_each([tensors[index] for index in indices]).to("cpu", non_blocking=True)
            self._parts.append((indices, answers, began, _event(device)))

    def values(self) -> list[float]:
        """It waits for the device to reach that moment."""
        for indices, answers, _, ended in self._parts:
            ended.synchronize()
            for index, value in zip(indices, answers.tolist(), strict=True):
                self._values[index] = value
        return self._values

    def device_seconds(self) -> float:
        """Call it after `values`."""
        return float(sum(began.elapsed_time(ended) for _, _, began, ended in self._parts)) / 1000


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Those that have `real_values`. The host waits for the answer."""
    found = [values for tensor in tensors if (values := real_values(tensor)) is not None]
    return all(map(math.isfinite, Magnitudes(found).values()))


def _event(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    event = module.Event(enable_timing=True)
    event.record(module.current_stream(device))
    return event
