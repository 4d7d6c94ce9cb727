"""The transport behind torch 2.16's ``new_transport("closeranks")``."""

import asyncio
import concurrent.futures
import secrets
import threading
from typing import Any

import msgspec
import torch

from closeranks._compat import one_sided

from . import frames
from .addresses import Address, Descriptor
from .endpoint import Endpoint
from .memory import as_buffer
from .peer import Peer
from .torch_memory import Memory, MutableView, View
from .work import Work, check_timeout


class _Url(msgspec.Struct):
    address: Address
    token: str


class TorchTransport(one_sided.transport_base()):  # type: ignore[misc]
    """Keeps the contract of torch's ``Transport``.

    What ``bind`` returns holds a random token, and so grants access to all registered memory.
    ``timeout`` is the default for waits. A transfer itself fails only when its peer is gone, or has been
    silent for ``peer_timeout``. ``host``, ``port``, ``advertise`` and ``tcp`` are as for ``Endpoint``.
    """

    def __init__(
        self,
        device: torch.device | str | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        advertise: str | None = None,
        tcp: bool = False,
        timeout: float = 30.0,
        peer_timeout: float = 60.0,
    ) -> None:
        check_timeout(timeout)
        super().__init__(device, timeout)
        if self.device is not None and self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the transport works on the CPU and on CUDA, not on {self.device}")
        self._timeout, self._tcp = timeout, tcp
        self._token = secrets.token_hex(32)
        self._endpoint = Endpoint(
            token=self._token, host=host, port=port, advertise=advertise, timeout=peer_timeout
        )
        self._lock = threading.RLock()
        self._peers: dict[str, Peer] = {}
        self._memories: dict[tuple[int, int, int | None], Memory] = {}
        self._pending: dict[concurrent.futures.Future[None], Memory | None] = {}
        self._closing = False

    @staticmethod
    def supported() -> bool:
        return True

    @property
    def peer_id(self) -> str:
        return self._endpoint.peer_id

    def bind(self, *, timeout: float | None = None) -> bytes:
        self._begin(timeout)
        return msgspec.json.encode(_Url(self._endpoint.address, self._token))

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        timeout = self._begin(timeout)
        try:
            url = msgspec.json.decode(peer_url, type=_Url)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise ValueError("peer_url is not what bind() of a closeranks transport returns") from None
        if url.address.peer_id in self._peers:
            return 0
        peer = self._endpoint.connect(url.address, token=url.token, tcp=self._tcp)
        try:
            peer.ready().wait(timeout)
            self._peers.setdefault(url.address.peer_id, peer)
        finally:
            if self._peers.get(url.address.peer_id) is not peer:
                peer.close()
        return 0

    def connected(self) -> bool:
        return bool(self._peers) and not self._closing

    def register_memory(self, tensor: torch.Tensor, *, timeout: float | None = None) -> Memory:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"only a tensor can be registered, not {type(tensor).__name__}")
        self.check_device(tensor.device)
        buffer = as_buffer(tensor)
        key = buffer.address, buffer.nbytes, buffer.device
        with self._lock:
            self._begin(timeout)
            if key not in self._memories:
                self._memories[key] = Memory(tensor, buffer, self._endpoint.register(buffer, writable=True))
            return self._memories[key]

    def unregister_memory(self, memory: Memory, *, timeout: float | None = None) -> None:
        with self._lock:
            self._begin(timeout)
            self._check_own(memory)
            if not memory.registered:
                return
            users = [used for future, used in self._pending.items() if not future.done()]
            if memory in users or any(view.memory is memory for view in self.views_on_streams()):
                raise RuntimeError("the memory has pending transfers; wait for them before unregistering")
            memory.region.unregister()
            memory.registered = False
            del self._memories[memory.buffer.address, memory.buffer.nbytes, memory.buffer.device]

    def check_transfer(self, local_buffer: View, remote_buffer: Descriptor, *, mutable: bool) -> None:
        if not isinstance(local_buffer, MutableView if mutable else View):
            wanted = "to_mutable_view()" if mutable else "to_view()"
            raise TypeError(f"local_buffer must come from {wanted}, but is {type(local_buffer).__name__}")
        self._check_own(local_buffer.memory)
        if not isinstance(remote_buffer, Descriptor):
            raise TypeError(f"remote_buffer is {type(remote_buffer).__name__}, not a closeranks descriptor")
        self._peer(remote_buffer.peer_id)
        if local_buffer.size() > remote_buffer.nbytes:
            raise ValueError(f"{local_buffer.size()} local bytes do not fit in {remote_buffer.nbytes} remote")
        local_buffer.memory.check()

    def write(
        self,
        local_buffer: View,
        remote_buffer: Descriptor,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> Any:
        work = self._transfer(local_buffer, remote_buffer, False, timeout, notification)
        return work if async_op else _finish(work)

    def read(
        self,
        local_buffer: MutableView,
        remote_buffer: Descriptor,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> Any:
        work = self._transfer(local_buffer, remote_buffer, True, timeout, notification)
        return work if async_op else _finish(work)

    def max_notification_size(self) -> int:
        return frames.MAX_NOTIFICATION

    def send_notification(self, peer: str, payload: bytes, *, timeout: float | None = None) -> Any:
        with self._lock:
            timeout = self._begin(timeout)
            return self._track(self._peer(peer).notify(payload), None, timeout)

    def wait_notifications(self, *, timeout: float | None = None) -> list[Any]:
        received = self._endpoint.notifications(self._begin(timeout))
        return [one_sided.interface().Notification(*each) for each in received]

    def close(self, *, timeout: float | None = None) -> None:
        timeout = self._timeout if timeout is None else timeout
        check_timeout(timeout)
        self.close_streams()
        with self._lock:
            self._closing = True
            pending = list(self._pending)
        if concurrent.futures.wait(pending, timeout).not_done:
            raise TimeoutError(f"transfers are still pending after {timeout:g} s; call close again")
        self._endpoint.close()
        with self._lock:
            for memory in self._memories.values():
                memory.registered = False
            self._memories.clear()

    async def close_async(self, *, timeout: float | None = None) -> None:
        await asyncio.to_thread(self.close, timeout=timeout)

    def _begin(self, timeout: float | None) -> float:
        check_timeout(timeout)
        if self._closing:
            raise RuntimeError("the transport is closed")
        return self._timeout if timeout is None else timeout

    def _check_own(self, memory: Memory) -> None:
        if not isinstance(memory, Memory) or memory.region.descriptor.peer_id != self.peer_id:
            raise TypeError("the memory was not registered by this transport")

    def _peer(self, peer_id: str) -> Peer:
        if peer_id not in self._peers:
            raise ValueError(f"peer {peer_id!r} is not connected")
        return self._peers[peer_id]

    def _transfer(
        self, local: View, remote: Descriptor, read: bool, timeout: float | None, notification: bytes | None
    ) -> Any:
        with self._lock:
            timeout = self._begin(timeout)
            self.check_transfer(local, remote, mutable=read)
            peer = self._peer(remote.peer_id)
            start = peer.read if read else peer.write
            work = start(local.buffer(), remote.slice(0, local.size()), notification=notification)
            return self._track(work, local.memory, timeout)

    def _track(self, work: Work[None], memory: Memory | None, timeout: float) -> Any:
        self._pending[work.future] = memory
        work.future.add_done_callback(self._forget)
        return one_sided.future_work(work.future, timeout)

    def _forget(self, future: concurrent.futures.Future[None]) -> None:
        with self._lock:
            del self._pending[future]


def _finish(work: Any) -> int:
    work.wait()
    return 0
