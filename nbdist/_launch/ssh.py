"""Workers on machines that ssh reaches. Each comes back through a port that is forwarded for it.

The user's ssh configuration says how to reach a host, but it may also hold forwardings and other settings that were
meant for a terminal. ssh can drop the forwardings only together with ours. So the worker's ssh makes none, and ours is
added afterwards through the connection's control socket, by an ssh that reads no configuration.
"""

import logging
import os
import random
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from .._base import helper_thread
from .._base.errors import BadOption, RankCrashed
from .._environment import network
from . import commands
from .cluster import agent_process, node
from .cluster.launcher import Cluster
from .cluster.provider import Provider

_log = logging.getLogger(__name__)

_PATIENCE = 300
_PORTS = range(20_000, 32_000)  # below those that Linux hands out
_SETTINGS = {
    "BatchMode": "yes",
    "ClearAllForwardings": "yes",
    "ConnectTimeout": "20",
    "ControlPersist": "no",
    "LogLevel": "INFO",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "RequestTTY": "no",
    "ServerAliveCountMax": "4",
    "ServerAliveInterval": "30",
}
# OpenSSH before 8.7 refuses these, so each is given only to an ssh that lists it.
_NEWER_SETTINGS = {"ForkAfterAuthentication": "no", "SessionType": "default", "StdinNull": "no"}
_NO_FORWARD = "Its sshd must allow TCP forwarding. If it does, the port was taken: run the cell again."


def _environment() -> dict[str, str]:
    return os.environ | {"SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not apply to a jump host.


def _configuration(host: str) -> dict[str, str]:
    """Return the settings that the user's ssh has for this host, by their names in lower case."""
    done = commands.run(["ssh", "-G", "--", host], _environment())
    if done.returncode:
        raise BadOption(_complaint(host, done.stderr.strip()))
    lines = [line.partition(" ") for line in done.stdout.splitlines()]
    return {name: value for name, _, value in lines}


def _ssh(host: str, configuration: Mapping[str, str], command: str, *more: str) -> list[str]:
    known = {name: value for name, value in _NEWER_SETTINGS.items() if name.lower() in configuration}
    settings = [f"-o{name}={value}" for name, value in (_SETTINGS | known).items()]
    return ["ssh", *settings, *more, "--", host, command]


def _socket_flag(path: str) -> str:
    return "-S" + path.replace("%", "%%")


def _control(path: str, host: str, order: str, *more: str) -> subprocess.CompletedProcess[str]:
    """Give an order to the open connection whose control socket is at `path`."""
    return commands.run(["ssh", "-F", os.devnull, _socket_flag(path), "-O", order, *more, "--", host], _environment())


def _complaint(host: str, output: str, fix: str = "") -> str:
    fix = fix or f"This must work in a terminal, with no question asked: ssh {shlex.quote(host)} true"
    return f"host {host} did not start its ranks:\n{output}\n{fix}"


def count_gpus(host: str, python: str | None) -> int:
    command = _ssh(host, _configuration(host), node.command(python, "print_gpus"), "-oControlMaster=no")
    done = commands.run(command, _environment())
    if done.returncode:
        output = done.stderr.strip()[-2000:]
        raise BadOption(_complaint(host, output, node.explain(output, python)))
    return int(done.stdout.split()[-1])


def connect(size: int, hosts: Sequence[str], python: str | None) -> Cluster:
    with Cluster.opening(size, network.LOOPBACK, _PATIENCE) as cluster:
        cluster.drive(agent_process.idle)
        sessions = _Sessions()
        cluster.provider = sessions
        for index, host in enumerate(hosts):
            there = replace(cluster.join_info, port=random.SystemRandom().choice(_PORTS))
            forward = f"-R{network.LOOPBACK}:{there.port}:{network.LOOPBACK}:{cluster.join_info.port}"
            log = os.path.join(cluster.agent_folder, f"ssh-{index}")
            plan = node.plan(there, size, len(hosts), index, host)
            sessions.started.append(_SshSession(host, python, plan, forward, log))
        return cluster


class _SshSession:
    """The ssh that runs one host's worker. It shares a connection that the user has open, or else makes its own."""

    def __init__(self, host: str, python: str | None, plan: bytes, forward: str, log: str) -> None:
        self.host = host
        self._python = python
        self._forward = forward
        self._log_file = log
        self._refusal: str | None = None  # ssh's words, if the port could not be forwarded
        configuration = _configuration(host)
        self._socket = configuration.get("controlpath", "")
        self._is_shared = bool(self._socket) and _control(self._socket, host, "check").returncode == 0
        if self._is_shared:
            role = "-oControlMaster=no"
        else:
            role = "-oControlMaster=yes"
            self._socket = f"{log}.control"
        command = _ssh(host, configuration, node.command(python), role, _socket_flag(self._socket))
        self._process = commands.start(command, plan, log, _environment())
        helper_thread.start(self._add_forwarding)
        _log.debug("Started a worker on host %s, through the ssh with pid %s.", host, self._process.pid)

    def _has_ended(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def _add_forwarding(self) -> None:
        """Forward the port once ssh has logged in. The worker keeps trying to connect meanwhile."""
        while not os.path.exists(self._socket):
            if self._has_ended(0.02):
                return
        done = _control(self._socket, self.host, "forward", self._forward)
        if done.returncode and not self._has_ended(1):  # If ssh has ended, its own output tells more.
            self._refusal = done.stderr.strip()

    def raise_if_failed(self) -> None:
        if self._refusal is not None:
            raise RankCrashed(_complaint(self.host, self._refusal, _NO_FORWARD))
        if self._has_ended(0):
            output = commands.tail(self._log_file)
            raise RankCrashed(_complaint(self.host, output, node.explain(output, self._python)))

    def cause_of_loss(self) -> str | None:
        if not self._has_ended(0.5):
            return None
        return ": ".join(["its ssh ended", *commands.tail(self._log_file).splitlines()[-1:]]).rstrip(".")

    def close(self) -> None:
        commands.end(self._process)
        if self._is_shared:  # The user's connection stays open, and would keep the port.
            _control(self._socket, self.host, "cancel", self._forward)


class _Sessions(Provider):
    """Explains a missing or lost worker from the output of its ssh."""

    def __init__(self) -> None:
        self.started: list[_SshSession] = []

    def delay(self) -> None:
        for session in self.started:
            session.raise_if_failed()

    def cause_of_loss(self, host: str) -> str | None:
        return next(session for session in self.started if session.host == host).cause_of_loss()

    def close(self) -> None:
        for session in self.started:
            session.close()
