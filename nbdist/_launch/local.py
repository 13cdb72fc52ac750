"""Ranks on this machine, as children of a supervisor."""

import fcntl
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

_STREAMS = ("stdout", "stderr", "stack dump")


@dataclass
class _Process:
    rank: int
    key: str
    pipes: dict[int, str]


class LocalLauncher(Launcher):
    remote = False

    def __init__(self, overrides: Mapping[str, str], size: int, check: Callable[[], None]) -> None:
        self._overrides, self._size = overrides, size
        self._answers: list[News] = []
        self._processes: dict[int, _Process] = {}
        self._owners: dict[int, _Process] = {}
        self._supervisor = warm_supervisors.get(overrides, hold=True)
        with ExitStack() as undo:
            undo.callback(warm_supervisors.release, self._supervisor)
            self._accelerators = self._supervisor.ready(check)
            self._folders = folders = Folders(longest=70)
            undo.callback(self._remove_folders)
            self._supervisor.send(supervisor.Track(tuple(folders.paths), keep_track=True))
            self.folder, self.shared_memory = folders.main, folders.shared_memory
            self._address = f"ipc://{folders.sockets}/control"
            self._hub = Hub(self._address)
            undo.pop_all()

    def nodes(self) -> list[Node]:
        names = (*process_state.GPU_VISIBILITY, "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        room = (self._accelerators, hardware.allowed_cpus(), hardware.available_memory(), warm_supervisors.forks())
        reach = (network.LOOPBACK, network.LOOPBACK_INTERFACE)
        environ = {name: os.environ[name] for name in names if name in os.environ}
        return [Node(socket.gethostname(), tuple(range(self._size)), *room, *reach, environ)]

    def start(self, boot: Boot) -> None:
        folders = spill.Spill(self.folder, self.shared_memory, boot.spill.threshold)
        boot = replace(boot, address=self._address, spill=folders)
        if not self._supervisor.alive():
            dead, self._supervisor = self._supervisor, warm_supervisors.get(self._overrides, hold=True)
            warm_supervisors.release(dead)
            self._supervisor.ready()
            self._supervisor.send(supervisor.Track(tuple(self._folders.paths), keep_track=True))
        ours, theirs = zip(*(os.pipe() for _ in _STREAMS), strict=True)
        process = self._processes[boot.rank] = _Process(
            boot.rank, uuid.uuid4().hex, dict(zip(ours, _STREAMS, strict=True))
        )
        for descriptor in ours:
            os.set_blocking(descriptor, False)
            self._owners[descriptor] = process
        if boot.world_size <= 16:  # pipe memory is rationed
            with suppress(OSError, AttributeError):
                fcntl.fcntl(ours[0], fcntl.F_SETPIPE_SZ, 1 << 20)
        self._supervisor.send(supervisor.Start(process.key, boot, "torch._dynamo" in sys.modules), theirs)
        for descriptor in theirs:
            os.close(descriptor)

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
            else:
                news += [Woken(source)] if source in also else self._read(source)
        return news

    def _read(self, descriptor: int) -> list[News]:
        if (process := self._owners.get(descriptor)) is None:
            return []
        stream = process.pipes[descriptor]
        try:
            data = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return []
        if stream != "stack dump":
            if not data:
                self._close_pipe(descriptor)
            return [Wrote(process.rank, stream, data)] if data else []
        words, ended, code = data.partition(supervisor.EXIT_MARK)
        news: list[News] = [Wrote(process.rank, stream, words)] if words else []
        if data and not ended:
            return news
        self._close_pipe(descriptor)
        for other in list(process.pipes):
            news += self._read(other)
            if other in process.pipes:
                self._close_pipe(other)
        del self._processes[process.rank]
        return [*news, Exited(process.rank, int(code) if ended else None)]

    def _close_pipe(self, descriptor: int) -> None:
        del self._owners.pop(descriptor).pipes[descriptor]
        os.close(descriptor)

    def signal(self, rank: int, number: int) -> None:
        if rank in self._processes:
            self._supervisor.send(supervisor.Signal(self._processes[rank].key, number))

    def remove_strays(self) -> None:
        spill.remove_all(self._folders.paths)

    def close(self) -> None:
        self._hub.close()
        for rank in self._processes:
            self.signal(rank, signal.SIGKILL)
        for descriptor in list(self._owners):
            self._close_pipe(descriptor)
        self._remove_folders()
        warm_supervisors.release(self._supervisor)

    def _remove_folders(self) -> None:
        self._folders.remove()
        self._supervisor.send(supervisor.Track(tuple(self._folders.paths), keep_track=False))
