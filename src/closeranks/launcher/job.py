"""Runs a job on this host: the store, the coordinator and the agent."""

import asyncio
import os
import shutil
import signal
import socket
import time
from dataclasses import replace

from closeranks.launcher.agent import Agent
from closeranks.launcher.children import Children
from closeranks.launcher.config import DEFAULT_MAX_RESTARTS, Config, LaunchError
from closeranks.launcher.journal import Journal
from closeranks.launcher.variables import Placement, job_variables
from closeranks.membership.coordinator import Coordinator, Rules
from closeranks.membership.messages import Begin, Fatal, FromHost, Join

_STORE_SERVER = "closeranks.launcher.store_server"
_LOOPBACK = "127.0.0.1"


def run(config: Config) -> int:
    """Returns the job's exit code. Raises `LaunchError` if it cannot start."""
    listener = _listen(config.master_port)
    journal = Journal(config)
    try:
        return asyncio.run(_Job(config, journal).run(listener))
    finally:
        journal.close(patience=30)
        for folder in journal.scratch:
            shutil.rmtree(folder, ignore_errors=True)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port), backlog=4096)
    except OSError as error:
        raise LaunchError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None


class _Job:
    def __init__(self, config: Config, journal: Journal) -> None:
        self._config, self._journal = config, journal
        self._name = socket.gethostname()
        self._store_pid = 0
        max_restarts = config.max_restarts
        rules = Rules(
            max_restarts=DEFAULT_MAX_RESTARTS if max_restarts is None else max_restarts,
            restart_all=bool(max_restarts),
        )
        self._coordinator = Coordinator(rules)

    async def run(self, listener: socket.socket) -> int:
        config, journal, loop = self._config, self._journal, asyncio.get_running_loop()
        variables = job_variables(config, journal.dump_folder)
        self._children = Children(variables, fork=config.fork, scratch=journal.scratch)
        port = listener.getsockname()[1]
        placement = Placement(
            host=self._name, address=_LOOPBACK, store_host=config.master_addr, store_port=port
        )
        self._agent = agent = Agent(
            config, placement, self._children, journal, self._to_coordinator, self._post
        )
        agent.watch.lead(True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                loop.add_signal_handler(number, agent.on_signal, number)
        loop.set_exception_handler(self._on_error)
        try:
            self._start_store(listener)
            self._to_coordinator(Join(config.node))
            return await agent.run()
        finally:
            self._store_pid = 0
            await self._children.close(patience=10)
            agent.workers.close()

    def _start_store(self, listener: socket.socket) -> None:
        def on_exit(status: int) -> None:
            if pid == self._store_pid:
                self._to_coordinator(Fatal(f"The job's store ended with status {status}."))

        self._children.signal(self._store_pid, signal.SIGKILL)
        with listener:
            streams = (listener.fileno(), 1, 2)
            pid = self._store_pid = self._children.run_module(_STORE_SERVER, [], {}, streams, on_exit)

    def _to_coordinator(self, message: FromHost) -> None:
        asyncio.get_running_loop().call_soon(self._coordinate, message)

    def _post(self, host: str | None, body: bytes) -> None:
        asyncio.get_running_loop().call_soon(self._agent.watch.on_post, self._name, body)

    def _coordinate(self, message: FromHost) -> None:
        for _, order in self._coordinator.handle(self._name, message, time.monotonic()):
            if isinstance(order, Begin) and order.restarts:  # The old store holds the old workers' addresses.
                listener = _listen(0)
                self._agent.placement = replace(self._agent.placement, store_port=listener.getsockname()[1])
                self._start_store(listener)
            self._agent.on_order(order)

    def _on_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        """A bug in a callback would otherwise leave the job waiting for ever."""
        loop.default_exception_handler(context)
        self._to_coordinator(Fatal("The launcher failed; please report the error above."))
