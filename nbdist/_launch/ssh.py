"""Workers on machines that ssh reaches. Each comes back through a port that its own ssh forwards."""

import os
import random
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from .._base.errors import BadOption, RankCrashed
from .._environment import network
from . import commands
from .cluster import agent_process, node
from .cluster.launcher import Cluster
from .cluster.provider import Provider

_PATIENCE = 300
_PORTS = range(20_000, 32_000)  # below those that Linux hands out
_SETTINGS = (
    "BatchMode=yes",
    "RemoteCommand=none",
    "ConnectTimeout=20",
    "ServerAliveInterval=30",
    "ServerAliveCountMax=4",
)
_NO_FORWARD = "forwarding failed"


def _ssh(host: str, command: str, *more: str) -> list[str]:
    return ["ssh", "-T", *(f"-o{setting}" for setting in _SETTINGS), *more, "--", host, command]


def _environment() -> dict[str, str]:
    return os.environ | {"SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not reach a jump host


def _complaint(host: str, output: str, python: str | None) -> str:
    fix = node.explain(output, python)
    if _NO_FORWARD in output:
        fix = "Its sshd must allow TCP forwarding. If it does, the port was taken: run the cell again."
    fix = fix or f"This must work in a terminal, with no question asked: ssh {shlex.quote(host)} true"
    return f"host {host} did not start its ranks:\n{output}\n{fix}"


def count_gpus(host: str, python: str | None) -> int:
    done = commands.run(_ssh(host, node.command(python, "print_gpus")), _environment())
    if done.returncode:
        raise BadOption(_complaint(host, done.stderr.strip()[-2000:], python))
    return int(done.stdout.split()[-1])


def connect(size: int, hosts: Sequence[str], python: str | None) -> Cluster:
    with Cluster.opening(size, network.LOOPBACK, _PATIENCE) as cluster:
        cluster.drive(agent_process.idle)
        cluster.provider = sessions = _Sessions(python)
        for index, host in enumerate(hosts):
            there = replace(cluster.join_info, port=random.SystemRandom().choice(_PORTS))
            forward = f"-R{network.LOOPBACK}:{there.port}:{network.LOOPBACK}:{cluster.join_info.port}"
            log = os.path.join(cluster.agent_folder, f"ssh-{index}")
            plan = node.plan(there, size, len(hosts), index, host)
            sessions.started.append(
                (host, commands.start(_ssh(host, node.command(python), forward), plan, log, _environment()), log)
            )
        return cluster


class _Sessions(Provider):
    def __init__(self, python: str | None) -> None:
        self._python = python
        self.started: list[tuple[str, subprocess.Popen[bytes], str]] = []

    def delay(self) -> None:
        for host, process, log in self.started:
            if process.poll() is not None or _NO_FORWARD in commands.tail(log):
                raise RankCrashed(_complaint(host, commands.tail(log), self._python))

    def cause_of_loss(self, host: str) -> str | None:
        _, process, log = next(one for one in self.started if one[0] == host)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
            return ": ".join(["its ssh ended", *commands.tail(log).splitlines()[-1:]]).rstrip(".")
        return None

    def close(self) -> None:
        for _, process, _ in self.started:
            commands.end(process)
