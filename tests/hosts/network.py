"""Hosts in network namespaces of the test's own, joined by a bridge in one more. Nothing leaves them."""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.ports import free_port
from tests.recovery.harness import wait_until

SCRIPTS = Path(__file__).parent / "scripts"
SWITCH_ADDRESS = "10.213.0.250"
_LIBC, _PR_SET_PDEATHSIG = ctypes.CDLL(None), 1


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"needs {program} (Debian's iproute2, nftables and etcd-server)")


def die_with_parent():
    """For `preexec_fn`, so that a test run that is killed leaves no process."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass(frozen=True)
class Machine:
    address: str = "127.0.0.1"
    namespace: str | None = None

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.namespace] if self.namespace else []

    def run(self, *command, **options):
        subprocess.run([*self.prefix, *command], check=True, capture_output=True, text=True, **options)

    def drop(self, *, incoming=True, outgoing=True, to=None):
        """Until `heal`. With `to`, only what goes to that machine is dropped."""
        rules = {
            "input": 'iifname "eth0" drop' if incoming and to is None else "",
            "output": f'oifname "eth0" {f"ip daddr {to.address}" if to else ""} drop' if outgoing else "",
        }
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0;\n{rule}\n}}" for hook, rule in rules.items()
        ]
        self.run("nft", "-f", "-", input="table ip faults {\n" + "\n".join(chains) + "\n}\n")

    def heal(self):
        self.run("nft", "flush", "ruleset")


class Network:
    def __init__(self):
        self._name = f"closeranks-{os.getpid()}-{secrets.token_hex(3)}"
        self._machines, self._cables = [], []

    def __enter__(self):
        require("ip", "nft")
        try:
            self.switch = self._namespace("switch", SWITCH_ADDRESS)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a network namespace, which takes root: {error.stderr.strip()}")
        self._ip(self.switch, "link add bridge0 type bridge", f"address add {SWITCH_ADDRESS}/24 dev bridge0")
        self._ip(self.switch, "link set bridge0 address 02:00:00:00:00:fa up")
        return self

    def __exit__(self, *exception):
        for cable in self._cables:
            cable.kill()
            cable.communicate()
        for machine in self._machines:
            subprocess.run(["ip", "netns", "delete", machine.namespace], check=False)

    def _namespace(self, name, address):
        machine = Machine(address, f"{self._name}-{name}")
        Machine().run("ip", "netns", "add", machine.namespace)
        self._machines.append(machine)
        self._ip(machine, "link set lo up")
        return machine

    @staticmethod
    def _ip(machine, *commands):
        Machine().run("ip", "-n", machine.namespace, "-batch", "-", input="\n".join(commands) + "\n")

    def machine(self, *, delay=0):
        """`delay` is in seconds, each way."""
        number = len(self._machines)
        machine, port = self._namespace(number, f"10.213.0.{number}"), f"port{number}"
        if delay:
            command = [
                *self.switch.prefix,
                sys.executable,
                "-S",
                SCRIPTS / "delay.py",
                "eth0",
                port,
                str(delay),
            ]
            self._cables.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert self._cables[-1].stdout.readline() == b"ready\n"
        else:
            self._ip(self.switch, f"link add {port} type veth peer name eth0")
        self._ip(
            self.switch, f"link set eth0 netns {machine.namespace}", f"link set {port} master bridge0 up"
        )
        self._ip(machine, f"address add {machine.address}/24 dev eth0", "link set eth0 up")
        return machine


class Etcd:
    """A cluster whose members all run on `machine`."""

    def __init__(self, folder, machine=None, members=1):
        require("etcd")
        self._folder, self._machine = Path(folder), machine or Machine()
        self._ports = [(free_port(), free_port()) for _ in range(members)]
        self.endpoints = ",".join(f"{self._machine.address}:{client}" for client, _ in self._ports)
        self.members = []

    def __enter__(self):
        url = f"http://{self._machine.address}"
        cluster = ",".join(f"m{n}={url}:{peer}" for n, (_, peer) in enumerate(self._ports))
        self._folder.mkdir(parents=True)
        for number, (client, peer) in enumerate(self._ports):
            flags = {
                "name": f"m{number}",
                "data-dir": self._folder / str(number),
                "listen-client-urls": f"{url}:{client}",
                "advertise-client-urls": f"{url}:{client}",
                "listen-peer-urls": f"{url}:{peer}",
                "initial-advertise-peer-urls": f"{url}:{peer}",
                "initial-cluster": cluster,
            }
            command = [*self._machine.prefix, "etcd", *(f"--{key}={value}" for key, value in flags.items())]
            with (self._folder / f"{number}.log").open("w") as log:
                self.members.append(
                    subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=die_with_parent)
                )
        try:
            for number in range(len(self.members)):
                log = self._folder / f"{number}.log"
                wait_until(lambda log=log: "ready to serve client requests" in log.read_text(), "etcd", 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for member in self.members:
            member.kill()
            member.wait()
