"""Memory as the transport sees it: an address, a size, a device, and whatever keeps it alive."""

import errno
import mmap
import os
import weakref
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from . import cuda
from .cuda import DeviceMemory

_MADV_POPULATE_WRITE = 23  # Linux 5.14


def _release(fd: int, pid: int, locked_for: list[int], array: NDArray[np.uint8]) -> None:
    os.close(fd)
    if locked_for and pid == os.getpid():
        cuda.page_unlock(array.ctypes.data, locked_for[0])


class SharedMemory:
    """Zeroed host memory that another process can map, given ``fd``. It has no name anywhere.

    It lives until every process has dropped it. ``array`` is its bytes, and keeps them mapped.
    Pages are taken on first touch, or all at once with ``populate``, which is faster.
    """

    array: NDArray[np.uint8]
    address: int
    nbytes: int
    fd: int
    device: None = None

    def __init__(self, nbytes: int, *, populate: bool = False) -> None:
        fd = os.memfd_create("closeranks")
        try:
            os.ftruncate(fd, max(nbytes, 1))
            self._adopt(fd, nbytes, writable=True)
        finally:
            os.close(fd)
        if populate:
            try:
                self._mapping.madvise(_MADV_POPULATE_WRITE)
            except OSError as error:
                if error.errno != errno.EINVAL:  # an older kernel takes the pages on first touch
                    raise

    @classmethod
    def from_fd(cls, fd: int, nbytes: int | None = None, *, writable: bool = True) -> Self:
        """Map the first ``nbytes`` (by default all) of a memfd. The caller still owns ``fd``."""
        memory = cls.__new__(cls)
        memory._adopt(fd, os.fstat(fd).st_size if nbytes is None else nbytes, writable=writable)
        return memory

    def _adopt(self, fd: int, nbytes: int, *, writable: bool) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self._mapping = mmap.mmap(fd, max(nbytes, 1), prot=protection)
        self.array = np.frombuffer(self._mapping, np.uint8)[:nbytes]
        self.address, self.nbytes, self.fd = self.array.ctypes.data, nbytes, os.dup(fd)
        self._locked_for: list[int] = []
        weakref.finalize(self, _release, self.fd, os.getpid(), self._locked_for, self.array).atexit = False

    def page_lock(self, device: int) -> None:
        """Pin the pages for fast copies to and from CUDA devices, for as long as this object lives."""
        if self.nbytes and not self._locked_for:
            cuda.page_lock(self.address, self.nbytes, device)
            self._locked_for.append(device)


Shareable = SharedMemory | DeviceMemory


def map_shared(fd: int, nbytes: int, device: int | None, *, writable: bool) -> Shareable:
    """Map what a peer exported: host memory if ``device`` is None, and otherwise device memory."""
    if device is None:
        return SharedMemory.from_fd(fd, nbytes, writable=writable)
    return DeviceMemory.from_fd(fd, nbytes, device)


@dataclass(frozen=True, slots=True)
class Buffer:
    """A contiguous run of bytes, valid while this object lives."""

    address: int
    nbytes: int
    device: int | None
    writable: bool
    owner: Any


def as_buffer(source: Any) -> Buffer:
    """The bytes of shareable memory, a contiguous tensor, or anything with the buffer protocol."""
    if isinstance(source, Buffer):
        return source
    if isinstance(source, SharedMemory):
        return Buffer(source.address, source.nbytes, None, source.array.flags.writeable, source)
    if isinstance(source, DeviceMemory):
        return Buffer(source.address, source.nbytes, source.device, True, source)
    if hasattr(source, "data_ptr"):
        return _tensor_buffer(source)
    view = memoryview(source)
    if not view.c_contiguous:
        raise ValueError(f"the transport needs contiguous memory; this buffer has strides {view.strides}")
    array = np.frombuffer(view, np.uint8)
    return Buffer(array.ctypes.data, array.nbytes, None, not view.readonly, array)


def _tensor_buffer(tensor: Any) -> Buffer:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"the transport needs a tensor on the CPU or on CUDA, not on {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError(f"the transport needs a contiguous tensor; this one has strides {tensor.stride()}")
    if tensor.nbytes and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
        raise ValueError(f"this {type(tensor).__name__} has no memory of its own; pass its local tensor")
    device = tensor.get_device() if tensor.is_cuda else None
    # The storage, not the tensor: `tensor.data = other` must not free bytes that a transfer is using.
    return Buffer(tensor.data_ptr(), tensor.nbytes, device, True, tensor.untyped_storage())
