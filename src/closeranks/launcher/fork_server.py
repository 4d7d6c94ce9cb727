"""Imports torch once, and forks a process for each request. Its standard input is the agent's socket."""

import atexit
import gc
import os
import socket
import sys
from importlib import import_module

import msgspec
import psutil

from closeranks.control.channel import Channel

_PRELOADED = ("torch", "torch._dynamo", "torch.distributed.fsdp", "closeranks.training")


class Request(msgspec.Struct, tag=True):
    """Comes with the new process's standard input, output and error. Without a module it only pings."""

    module: str
    arguments: list[bytes]
    environment: dict[bytes, bytes]


class Forked(msgspec.Struct, tag=True):
    pid: int


def _serve(channel: Channel[Request]) -> tuple[Request, list[int]]:
    """Returns in each new process, and never in the server."""
    while True:
        for request, streams in channel.receive():
            if not request.module:
                channel.send(Forked(0))
            elif _fork_for_agent(channel):
                return request, streams
            for stream in streams:
                os.close(stream)


def _fork_for_agent(channel: Channel[Request]) -> bool:
    """Fork twice, so that the agent adopts the process. It runs only once the agent has been told of it."""
    news, tell = os.pipe()
    hold, release = os.pipe()
    if (middle := os.fork()) == 0:
        if os.fork():
            os._exit(0)
        os.setsid()
        os.write(tell, str(os.getpid()).encode())
        os.close(release)
        os.read(hold, 1)
        for descriptor in (news, tell, hold):
            os.close(descriptor)
        return True
    os.close(tell)
    os.waitpid(middle, 0)
    channel.send(Forked(int(os.read(news, 32))))
    for descriptor in (news, hold, release):
        os.close(descriptor)
    return False


def _thaw_if_needed() -> None:
    """To collect all of torch adds over a second to an exit, and what its garbage holds is never closed.

    A file that the script has left open would lose its last lines. And a Triton that is built with nanobind
    reports what is never collected as a leak.
    """
    names = getattr(sys.modules.get("triton._C.libtriton"), "__dict__", {})
    is_writing = any(file.fd > 2 and file.mode != "r" for file in psutil.Process().open_files())
    if is_writing or any(type(value).__module__ == "nanobind" for value in names.values()):
        gc.unfreeze()


def main() -> None:
    channel: Channel[Request] = Channel(socket.socket(fileno=os.dup(0)), Request)
    gc.disable()  # Importing makes next to no garbage, and looking for it takes a fifth of the time.
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()  # Else each child's first collection would copy nearly every page.
    gc.enable()
    atexit.register(_thaw_if_needed)
    try:
        request, streams = _serve(channel)
    except EOFError:
        os._exit(0)
    channel.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environb.clear()
    os.environb.update(request.environment)
    # A fresh interpreter would not share its seeds with its siblings.
    import_module("torch").default_generator.seed()
    import_module("numpy.random").seed()
    sys.argv = [os.fsdecode(argument) for argument in request.arguments]
    import_module(request.module).main(sys.argv)


if __name__ == "__main__":
    main()
