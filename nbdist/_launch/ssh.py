"""Workers on machines that ssh reaches. Each comes back through a port that its own ssh forwards."""

import logging
import os
import random
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from .._base.errors import BadOption, RankCrashed
from .._environment import network
from . import commands
from .cluster import agent_process, node
from .cluster.launcher import Cluster
from .cluster.provider import Provider

_log = logging.getLogger(__name__)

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
    return os.environ | {"SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not apply to a jump host.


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
        sessions = _Sessions(python)
        cluster.provider = sessions
        for index, host in enumerate(hosts):
            there = replace(cluster.join_info, port=random.SystemRandom().choice(_PORTS))
            forward = f"-R{network.LOOPBACK}:{there.port}:{network.LOOPBACK}:{cluster.join_info.port}"
            log = os.path.join(cluster.agent_folder, f"ssh-{index}")
            plan = node.plan(there, size, len(hosts), index, host)
            process = commands.start(_ssh(host, node.command(python), forward), plan, log, _environment())
            sessions.started.append(_SshSession(host, process, log))
            _log.debug("Started a worker on host %s, through the ssh with pid %s.", host, process.pid)
        return cluster


class _SshSession(NamedTuple):
    host: str
    process: subprocess.Popen[bytes]
    log: str


class _Sessions(Provider):
    """Explains a missing or lost worker from the output of its ssh."""

    def __init__(self, python: str | None) -> None:
        self._python = python
        self.started: list[_SshSession] = []

    def delay(self) -> None:
        for host, process, log in self.started:
            if process.poll() is not None or _NO_FORWARD in commands.tail(log):
                raise RankCrashed(_complaint(host, commands.tail(log), self._python))

    def cause_of_loss(self, host: str) -> str | None:
        session = next(session for session in self.started if session.host == host)
        with suppress(subprocess.TimeoutExpired):
            session.process.wait(0.5)
            return ": ".join(["its ssh ended", *commands.tail(session.log).splitlines()[-1:]]).rstrip(".")
        return None

    def close(self) -> None:
        for session in self.started:
            commands.end(session.process)
