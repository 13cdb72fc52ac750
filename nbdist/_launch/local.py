"""Ranks on this machine, as children of a supervisor."""

import fcntl
import logging
import os
import signal
import socket
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from .._environment import hardware, network, process_state
from .._environment.hardware import Node
from .._protocol import spill
from .._protocol.channel import Hub, Peer
from .._protocol.messages import Boot, Gauge
from . import supervisor, warm_supervisors
from .folders import Folders
from .launcher import Exited, Launcher, News, Said, Woken, Wrote, readable

_log = logging.getLogger(__name__)

_STREAMS = ("stdout", "stderr", "stack dump")


@dataclass
class _Process:
    rank: int
    key: str  # what the supervisor knows it by
    pipes: dict[int, str]  # the stream that each open descriptor carries


class LocalLauncher(Launcher):
    remote = False

    def __init__(self, overrides: Mapping[str, str], size: int, check: Callable[[], None]) -> None:
        self._overrides = overrides
        self._size = size
        self._answers: list[News] = []  # to requests that are answered here, without asking a rank
        self._processes: dict[int, _Process] = {}  # by rank
        self._owners: dict[int, _Process] = {}  # by the descriptor of each open pipe
        self._supervisor = warm_supervisors.get(overrides, hold=True)
        with ExitStack() as undo:
            undo.callback(warm_supervisors.release, self._supervisor)
            self._accelerators = self._supervisor.ready(check)
            self._folders = Folders(longest=70)
            undo.callback(self._remove_folders)
            self._supervisor.send(supervisor.Track(tuple(self._folders.paths), keep_track=True))
            self.folder = self._folders.main
            self.shared_memory = self._folders.shared_memory
            self._address = f"ipc://{self._folders.sockets}/control"
            self._hub = Hub(self._address)
            undo.pop_all()

    def nodes(self) -> list[Node]:
        names = (*process_state.GPU_VISIBILITY, "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        node = Node(
            host=socket.gethostname(),
            ranks=tuple(range(self._size)),
            accelerators=self._accelerators,
            cpus=hardware.allowed_cpus(),
            memory=hardware.available_memory(),
            forks=warm_supervisors.forks(),
            address=network.LOOPBACK,
            interface=network.LOOPBACK_INTERFACE,
            environ={name: os.environ[name] for name in names if name in os.environ},
        )
        return [node]

    def start(self, boot: Boot) -> None:
        folders = spill.Spill(self.folder, self.shared_memory, boot.spill.threshold)
        boot = replace(boot, address=self._address, spill=folders)
        if not self._supervisor.alive():
            self._replace_supervisor()
        ours, theirs = zip(*(os.pipe() for _ in _STREAMS), strict=True)
        process = _Process(rank=boot.rank, key=uuid.uuid4().hex, pipes=dict(zip(ours, _STREAMS, strict=True)))
        self._processes[boot.rank] = process
        for descriptor in ours:
            os.set_blocking(descriptor, False)
            self._owners[descriptor] = process
        if boot.world_size <= 16:  # Linux limits a user's memory in pipes, so only small worlds get a larger stdout.
            with suppress(OSError, AttributeError):
                fcntl.fcntl(ours[0], fcntl.F_SETPIPE_SZ, 1 << 20)
        self._supervisor.send(supervisor.Start(process.key, boot, trains="torch._dynamo" in sys.modules), theirs)
        for descriptor in theirs:
            os.close(descriptor)
        _log.debug("Asked the supervisor to start rank %s of %s.", boot.rank, boot.world_size)

    def _replace_supervisor(self) -> None:
        _log.debug("The supervisor has died, and is replaced.")
        dead = self._supervisor
        self._supervisor = warm_supervisors.get(self._overrides, hold=True)
        warm_supervisors.release(dead)
        self._supervisor.ready()
        self._supervisor.send(supervisor.Track(tuple(self._folders.paths), keep_track=True))

    def send(self, peer: Peer, number: int, message: object) -> None:
        if isinstance(message, Gauge):
            self._answers.append(Said(peer, number, hardware.usage(message.pid)))
        else:
            self._hub.send(peer, number, message)

    def poll(self, timeout: float | None, also: Sequence[Any]) -> list[News]:
        news, self._answers = self._answers, []
        for source in readable([self._hub.socket, *also, *self._owners], 0 if news else timeout):
            if source is self._hub.socket:
                news += map(Said._make, self._hub.receive())
            elif source in also:
                news.append(Woken(source))
            else:
                news += self._read(source)
        return news

    def _read(self, descriptor: int) -> list[News]:
        """Read what waits in one of a rank's pipes.

        The third pipe also tells of the rank's end. The supervisor writes the exit code there, and if the supervisor
        died too, the pipe just closes.
        """
        process = self._owners.get(descriptor)
        if process is None:
            return []
        stream = process.pipes[descriptor]
        try:
            data = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return []
        if stream != "stack dump":
            if data:
                return [Wrote(process.rank, stream, data)]
            self._close_pipe(descriptor)
            return []

        stacks, exit_mark, code = data.partition(supervisor.EXIT_MARK)
        news: list[News] = [Wrote(process.rank, stream, stacks)] if stacks else []
        if exit_mark or not data:
            self._close_pipe(descriptor)
            news += self._finish(process, int(code) if exit_mark else None)
        return news

    def _finish(self, process: _Process, code: int | None) -> list[News]:
        """Return the last output of a rank that has ended, and then the news of its end."""
        news: list[News] = []
        for descriptor in list(process.pipes):
            news += self._read(descriptor)
            if descriptor in process.pipes:
                self._close_pipe(descriptor)
        del self._processes[process.rank]
        _log.debug("Rank %s ended with code %s.", process.rank, code)
        return [*news, Exited(process.rank, code)]

    def _close_pipe(self, descriptor: int) -> None:
        del self._owners.pop(descriptor).pipes[descriptor]
        os.close(descriptor)

    def signal(self, rank: int, number: int) -> None:
        if rank in self._processes:
            self._supervisor.send(supervisor.Signal(self._processes[rank].key, number))
            _log.debug("Asked the supervisor to send signal %s to rank %s.", number, rank)

    def remove_strays(self) -> None:
        spill.remove_all(self._folders.paths)

    def close(self) -> None:
        self._hub.close()
        for rank in self._processes:
            self.signal(rank, signal.SIGKILL)
        for descriptor in list(self._owners):
            self._close_pipe(descriptor)
        if not os.path.exists(os.path.join(self.folder, supervisor.LAST_SNAPSHOT)):  # Or the supervisor does that.
            self._remove_folders()
        warm_supervisors.release(self._supervisor)

    def _remove_folders(self) -> None:
        self._folders.remove()
        self._supervisor.send(supervisor.Track(tuple(self._folders.paths), keep_track=False))
