"""The `closeranks` backend of torch.distributed: a stable group around one swappable communicator.

    group.py         StableGroup turns torch's calls into an Operation        operations.py
    link.py          a Link owns one group's communicator, and records what it issues
    network.py       the Network holds every link of this process, and ends or begins a term for all
    communicator.py  what a communicator must do; gloo.py and device.py do it, kinds.py chooses
    work.py          the handle that the caller waits on
    wire.py          plain sockets between workers, for votes and for handing over state

This module imports nothing, because torch imports `registration` while it is itself being imported.
"""
