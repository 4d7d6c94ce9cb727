"""Weight sync between two processes, beside memcpy, a bare socket, Gloo's broadcast and NIXL.

    python benchmarks/weights.py                      # NIXL is included if torch 2.16 and nixl are there
    python benchmarks/weights.py --device cuda --megabytes 8000

Every case runs in each round, so that all see the same machine. Times are medians, after warm-up rounds
that take the memory. All traffic stays on loopback.
"""

import argparse
import importlib.util
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack

import numpy as np
import torch
import torch.distributed as dist

from closeranks.transport import Endpoint
from closeranks.weights import Publisher, Subscriber

WARM_UP = 2
PUBLISH, UPDATE, TCP_UPDATE = "publish", "update, one host", "update over TCP"
MEMCPY, MEMCPY_EACH = "memcpy, one block", "memcpy, tensor by tensor"
SOCKET, TCP_READ = "bare socket, one block", "transport read over TCP"
GLOO, NIXL = "Gloo broadcast, tensor by tensor", "NIXL read, tensor by tensor"


class Side:
    """One of the two processes. Rank 0 has the weights, and rank 1 gets them."""

    def __init__(self, rank, pipe, folder, options, count):
        self.rank, self.pipe, self.folder, self.options = rank, pipe, folder, options
        self.stack = ExitStack()
        self.cuda = options.device == "cuda"
        elements = options.megabytes * 1_000_000 // 4 // count
        self.state = {str(index): torch.ones(elements, device=options.device) for index in range(count)}
        self.tensors = list(self.state.values())
        self.block = torch.ones(elements * count, device=options.device)

    def swap(self, ours=None):
        """Trade a value with the other side, in turn, since it may not fit in the pipe."""
        if self.rank == 0:
            self.pipe.send(ours)
        theirs = self.pipe.recv()
        if self.rank == 1:
            self.pipe.send(ours)
        return theirs

    def timed(self, action):
        """The time that the slower side takes, from a common start."""
        self.synchronize()
        self.swap()
        start = time.perf_counter()
        if action is not None:
            action()
            self.synchronize()
        seconds = time.perf_counter() - start
        return max(seconds, self.swap(seconds))

    def synchronize(self):
        if self.cuda:
            torch.cuda.synchronize()

    def memcpy(self):
        if self.rank == 1:
            return {MEMCPY: None, MEMCPY_EACH: None}
        other = torch.ones_like(self.block)
        whole, parts = (
            [(other, self.block)],
            list(zip(other.chunk(len(self.tensors)), self.tensors, strict=True)),
        )
        if not self.cuda:
            whole, parts = ([(a.numpy(), b.numpy()) for a, b in pairs] for pairs in (whole, parts))
        copy = torch.Tensor.copy_ if self.cuda else np.copyto
        return {
            MEMCPY: lambda: [copy(*pair) for pair in whole],
            MEMCPY_EACH: lambda: [copy(*pair) for pair in parts],
        }

    def weights(self):
        channel = f"{self.folder}/{len(self.tensors)}"
        names = {UPDATE: False} if self.cuda and not self.options.tcp else {UPDATE: False, TCP_UPDATE: True}
        if self.rank == 0:
            publisher = self.stack.enter_context(Publisher(channel))
            return {PUBLISH: lambda: publisher.publish(self.state)} | dict.fromkeys(names)

        def updater(tcp):
            subscriber = self.stack.enter_context(Subscriber(channel, tcp=tcp))

            def update():
                assert subscriber.update(self.state, timeout=60) is not None

            return update

        return {PUBLISH: None} | {name: updater(tcp) for name, tcp in names.items()}

    def tcp(self):
        endpoint = self.stack.enter_context(Endpoint(token=self.folder))
        address, descriptors = self.swap(
            (endpoint.address, [endpoint.register(t).descriptor for t in self.tensors])
        )
        data = memoryview(self.block.numpy()).cast("B")
        if self.rank == 0:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self.swap(listener.getsockname())
                sock = self.stack.enter_context(listener.accept()[0])
            return {SOCKET: lambda: sock.sendall(data), TCP_READ: None}
        sock = self.stack.enter_context(socket.create_connection(self.swap()))
        peer = endpoint.connect(address, tcp=True)

        def receive():
            assert sock.recv_into(data, len(data), socket.MSG_WAITALL) == len(data)

        return {SOCKET: receive, TCP_READ: lambda: peer.read(self.tensors, descriptors).wait()}

    def gloo(self):
        def broadcast():
            for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in self.tensors]:
                work.wait()

        return {GLOO: broadcast}

    def nixl(self):
        from closeranks._compat import one_sided

        transport = self.stack.enter_context(one_sided.interface().new_transport("nixl", "cpu"))
        memories = [transport.register_memory(tensor) for tensor in self.tensors]
        url, remotes = self.swap((transport.bind(), [each.to_remote_buffer() for each in memories]))
        if self.rank == 0:
            return {NIXL: None}
        transport.connect(url)
        pairs = [(memory.to_mutable_view(), remote) for memory, remote in zip(memories, remotes, strict=True)]
        return {NIXL: lambda: [transport.read(*pair) for pair in pairs]}

    def measure(self, *makers):
        cases = {name: action for maker in makers for name, action in maker().items()}
        rounds = []
        for number in range(WARM_UP + self.options.repeats):
            self.tensors[-1][-1] = number if self.rank == 0 else -1
            rounds.append({name: self.timed(action) for name, action in cases.items()})
            assert self.tensors[-1][-1] == number, "the weights did not arrive"
        self.swap()
        self.stack.close()
        return {name: statistics.median(each[name] for each in rounds[WARM_UP:]) for name in cases}


def has_nixl():
    return all(map(importlib.util.find_spec, ("nixl", "torch.distributed._transport")))


def report(times, count, options):
    print(f"\n{options.megabytes} MB in {count} tensors, {options.device}, torch {torch.__version__}")
    for name, seconds in times.items():
        print(f"  {name:36}{seconds * 1e3:9.1f} ms {options.megabytes / 1e3 / seconds:8.2f} GB/s")
    both = times[PUBLISH] + times[UPDATE]
    if options.device == "cuda":
        print(f"  publish + update: {both * 1e3:.1f} ms (target for 8000 MB: at most 40)")
        return
    print(f"  publish / memcpy              {times[PUBLISH] / times[MEMCPY]:5.2f} (target: at most 1.3)")
    print(f"  (publish + update) / memcpy   {both / times[MEMCPY]:5.2f} (target: at most 2.5)")
    if GLOO in times:
        print(f"  (publish + update) / Gloo     {both / times[GLOO]:5.2f} (target: at most 0.5)")
    for name in (TCP_READ, TCP_UPDATE):
        print(f"  {name:30}{times[SOCKET] / times[name]:5.0%} of a bare socket (target: at least 80%)")


def run(rank, pipes, folder, options):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    peers = options.device == "cpu" and not options.no_peers
    if peers:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for count in options.tensors:
        side = Side(rank, pipes[rank], folder, options, count)
        makers = [
            side.memcpy,
            side.weights,
            *([] if side.cuda else [side.tcp]),
            *([side.gloo] if peers else []),
        ]
        times = side.measure(*makers)
        if peers and has_nixl():  # on its own, because its progress thread takes a share of a core when idle
            times |= side.measure(side.nixl)
        if rank == 0:
            report(times, count, options)
        del side, makers
    if peers:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--tensors", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tcp", action="store_true", help="with --device cuda, time TCP too")
    parser.add_argument("--no-peers", action="store_true", help="leave out Gloo and NIXL")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run, (multiprocessing.Pipe(), folder, options), nprocs=2, start_method="fork"
        )


if __name__ == "__main__":
    main()
