"""The job's TCPStore, in a process of its own so that the agent need not import torch.

Its standard input is the listening socket, on which clients queue until torch has loaded.
"""

import os
import signal
import socket
import warnings


def main(arguments: list[str]) -> None:
    with warnings.catch_warnings(action="ignore"):
        from torch.distributed import TCPStore

    listener = socket.socket(fileno=os.dup(0))
    host, port = listener.getsockname()[:2]
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    for number in (signal.SIGINT, signal.SIGTERM):  # A scheduler signals every process. The agent decides.
        signal.signal(number, signal.SIG_IGN)
    while store is not None:
        signal.pause()


if __name__ == "__main__":
    main([])
