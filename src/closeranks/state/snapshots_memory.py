"""The memory of one generation, and the copies into it."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from pathlib import Path

import psutil
import torch
from torch import Tensor

from closeranks._compat.host_copies import copy_all, page_lock, page_unlock
from closeranks.state.layouts import Layout

ALIGNMENT = 256
_HEADROOM = 1 << 16
"""The index grows a little from step to step."""
_LONE_COPY_BYTES = 1 << 15
"""Above this torch would copy with a team of threads, which takes cores from the step."""
_CGROUPS = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))


def _offsets(layouts: Sequence[Layout]) -> list[int]:
    """Where each tensor lies, and at last where they end. The head comes before them."""
    sizes = (prod(layout.shape) * getattr(torch, layout.dtype).itemsize for layout in layouts)
    return list(accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=ALIGNMENT))


def available_memory() -> int:
    """What the host, and the control groups of this process, can still give."""
    room = [psutil.virtual_memory().available]
    try:
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        lines = []
    for _, controller, path in lines:
        if controller in ("", "memory"):
            own = _CGROUPS / controller / path.lstrip("/")
            room += [left for folder in (own, *own.parents) if (left := _room_in(folder)) is not None]
    return int(min(room))


def _room_in(cgroup: Path) -> int | None:
    for limit, used in _CGROUP_FILES:
        try:
            stat = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
            cache = sum(int(stat.get(f"total_{n}", stat.get(n, 0))) for n in ("active_file", "inactive_file"))
            return int((cgroup / limit).read_text()) - int((cgroup / used).read_text()) + cache
        except (OSError, ValueError):  # No such group, or no limit.
            continue
    return None


def in_units(size: int) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:.1f} {unit}"


class Shelf:
    """One file of the agent's, mapped. One thread at a time may use it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapping: mmap.mmap | None = None
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._has_tried_to_lock = False
        self._unlock: Callable[[], object] = lambda: None
        self._layouts: list[Layout] | None = None
        self._views: list[Tensor] = []
        self._end = 0

    def reserve(self, size: int) -> memoryview:
        """The first `size` bytes. Raises `MemoryError` rather than wake the kernel's killer."""
        if self._mapping is None or len(self._mapping) < size:
            growth = size - os.fstat(self.descriptor).st_size
            if growth > _HEADROOM and growth > (available := available_memory()):
                raise MemoryError(
                    f"a snapshot of {in_units(size)} needs {in_units(growth)} more host memory, and "
                    f"{in_units(available)} is available"
                )
            self.unmap()
            if growth > 0:
                os.ftruncate(self.descriptor, size + _HEADROOM)
            self._mapping = mmap.mmap(self.descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._memory = torch.frombuffer(self._mapping, dtype=torch.uint8)
        return memoryview(self._mapping)[:size]

    def lock(self, device: torch.device) -> None:
        if not self._has_tried_to_lock and page_lock(self._memory, device):
            # The driver must not go on believing in pages whose addresses get another use.
            self._unlock = unlock = weakref.finalize(self, page_unlock, self._memory)
            unlock.atexit = False
        self._has_tried_to_lock = True

    def unmap(self) -> None:
        self._unlock()
        self._mapping, self._memory = None, torch.empty(0, dtype=torch.uint8)
        self._has_tried_to_lock, self._layouts, self._views = False, None, []

    def empty(self) -> None:
        self.unmap()
        os.ftruncate(self.descriptor, 0)

    def end_of(self, layouts: list[Layout]) -> int:
        return self._end if layouts == self._layouts else _offsets(layouts)[-1]

    def views(self, layouts: list[Layout]) -> list[Tensor]:
        """The tensors as they lie here, in memory that has been reserved."""
        if layouts != self._layouts:
            offsets = _offsets(layouts)
            self._views = [
                self._memory[start:end]
                .view(getattr(torch, layout.dtype))
                .as_strided(layout.shape, layout.strides)
                for layout, start, end in zip(layouts, offsets, offsets[1:], strict=False)
            ]
            self._layouts, self._end = layouts, offsets[-1]
        return self._views


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool = False) -> None:
    """Between dense tensors of equal layouts. A device's copies go to the current stream."""
    together: tuple[list[Tensor], list[Tensor]] = [], []
    alone = []
    for target, source in zip(targets, sources, strict=True):
        if source.is_cpu and target.is_cpu and source.nbytes > _LONE_COPY_BYTES:
            alone.append((target.data_ptr(), source.data_ptr(), source.nbytes))
        else:
            together[0].append(target)
            together[1].append(source)
    with torch.no_grad():
        copy_all(*together, non_blocking=non_blocking)
    for arguments in alone:
        ctypes.memmove(*arguments)
