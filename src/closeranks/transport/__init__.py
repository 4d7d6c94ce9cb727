"""One-sided movement of bytes between processes. Importing this package does not import torch.

The owner registers memory and hands out a descriptor. A peer then reads or writes it, with no
matching call::

    owner = Endpoint(token=token, host="10.0.0.5")   # loopback unless told otherwise
    memory = SharedMemory(1 << 30)                   # or SharedMemory.from_fd(fd), any buffer, a tensor
    region = owner.register(memory, writable=True)
    send(owner.address, region.descriptor)           # msgspec structs; both also have serialize()

    endpoint = Endpoint(token=token, listen=False)
    peer = endpoint.connect(address)
    peer.read(buffer, descriptor.slice(0, len(buffer))).wait(timeout=30)
    work = peer.read(tensors, descriptors)           # many pairs in one transfer, CPU or CUDA
    work.cancel()                                    # from any thread; the buffers are then free
    await peer.write(memory, descriptor, notification=b"generation 7")

    owner.notifications(timeout=5)                   # [Notification(peer=..., payload=b"generation 7")]
    region.unregister()                              # no peer writes after this returns

Nothing has a name in the file system, so a killed process leaves nothing behind.
"""

from .addresses import Address, Descriptor
from .endpoint import Endpoint
from .errors import Cancelled, PeerLost, Refused, Stale, TransportError
from .mailbox import Notification
from .memory import SharedMemory
from .peer import Peer, Pin
from .regions import Region
from .work import Work

__all__ = [
    "Address",
    "Cancelled",
    "Descriptor",
    "Endpoint",
    "Notification",
    "Peer",
    "PeerLost",
    "Pin",
    "Refused",
    "Region",
    "SharedMemory",
    "Stale",
    "TransportError",
    "Work",
]
