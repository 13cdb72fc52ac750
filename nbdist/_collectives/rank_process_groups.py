"""Makes a rank's process groups, cuts them when they are stuck, and makes them again under the same names."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from .._compat import capabilities, rank_groups
from .._protocol import messages as m
from .._protocol import regrouping as r
from .._protocol.traffic import GroupSpec, Lane
from . import rank_repoint, rank_sockets
from .rank_connecting import Connector
from .rank_counter import CollectiveCounter
from .rank_init_calls import InitCalls
from .rank_nccl import NcclCut


class RankGroups:
    def __init__(self, boot: m.Boot, timeout: Callable[[], float]) -> None:
        self.rank = boot.rank
        self.size = boot.world_size
        self.counter = CollectiveCounter(boot.rank)
        self.init_calls = InitCalls(boot.rank, self._default_spec)
        self.announce: Callable[[int, object], None] = lambda *_: None  # sends the notebook a message unasked
        self.connector = Connector(boot.rank, self.counter)
        self.nccl_cut = self._new_nccl_cut()
        self._timeout = timeout
        self._specs: dict[str, GroupSpec] = {}  # by name, with the default group first
        self._outdated: list[tuple[str, Any]] = []  # old groups whose holders have not been repointed yet
        self._stuck: list[tuple[str, Any]] = []  # old groups that are kept, as freeing them would wait for ever
        self._store_link: str | None = None  # this rank's symbolic link to the store's file
        self._server: Any = None  # the TCP store, which lasts as long as it is held
        self._open_port: socket.socket | None = None

    def track_new_groups(self) -> None:
        rank_groups.on_creation(self._creating)

    def _new_nccl_cut(self) -> NcclCut:
        return NcclCut(partial(self.counter.recorded, "nccl"))

    def _default_spec(self) -> GroupSpec:
        default = next(iter(self._specs.values()))
        return default._replace(timeout=self._timeout())

    def begin_cell(self, tally: int) -> None:
        self.counter.begin_cell(tally)

    def end_cell(self) -> None:
        self.init_calls.end_cell()

    def specs(self) -> tuple[GroupSpec, ...]:
        live = rank_groups.by_name()
        return tuple(spec for name, spec in self._specs.items() if name in live)

    @contextmanager
    def _creating(self, name: str, ranks: list[int], backend: str, timeout: timedelta | None) -> Iterator[None]:
        """Surround the making of any group. Note how to make it again, and where its sockets listen, for a cut."""
        members = tuple(ranks or range(self.size))
        if self.rank not in members:
            yield
            return
        self._specs[name] = GroupSpec(name, members, backend, timeout.total_seconds() if timeout else None)
        before = rank_sockets.listeners()
        creation = Lane(name, members, "creation")
        with self.counter.inside("new_group", creation):
            yield
            self.connector.connect(rank_groups.by_name()[name], creation)
        self.counter.members[name] = members
        self.announce(0, m.Listeners(frozenset(rank_sockets.listeners() - before)))

    def brace(self, _: m.Brace) -> m.Done:
        """Called on the control thread."""
        self.nccl_cut.brace()
        return m.Done()

    def cut(self, request: m.Cut) -> m.Done:
        """Make every wait for another rank fail, of whichever kind it is. Called on the control thread."""
        self.nccl_cut.abort()
        rank_sockets.cut(request.listeners)
        self.counter.severed.set()
        if self._store_link is not None:
            # A rank in `new_group` polls the store's file. A link that points at itself makes that fail.
            with suppress(OSError):
                os.symlink(self._store_link, f"{self._store_link}.cut")
                os.replace(f"{self._store_link}.cut", self._store_link)
        return m.Done()

    def join(self, request: r.Join) -> r.Joined:
        """Leave all groups, and make those of the request. Whatever held an old group then holds its namesake."""
        self._close_port()
        self._leave_all()
        default, *others = request.groups
        excepthook = sys.excepthook
        with rank_groups.named(default.name):
            self._initialise(request)
        sys.excepthook = excepthook  # torch wraps it once more each time.
        if rank_groups.NAMING:
            for spec in others:
                with rank_groups.named(spec.name):
                    rank_groups.new_group(spec.members, _timeout_of(spec), spec.backend)
        rank_groups.set_names_used(request.names_used)
        new = rank_groups.by_name()
        outdated = self._outdated
        self._outdated = []
        rank_repoint.everywhere([(group, new[name]) for name, group in outdated if name in new])
        return r.Joined(self.counter.traffic(), capabilities.new_notes())

    def _leave_all(self) -> None:
        self.nccl_cut.wait_for_aborts()
        if self.counter.has_left_work():
            self._stuck += rank_groups.by_name().items()
        self._outdated += rank_groups.by_name().items()  # They stay there, should this Join fail half way.
        rank_groups.destroy_all(self.init_calls.destroy)
        self._specs = {}
        self.counter.members = {}
        self.counter.restart()
        self.nccl_cut = self._new_nccl_cut()

    def host_store(self, request: r.HostStore) -> int:
        """Serve a TCP store, and return its port. It is given a socket, or it would listen on every interface."""
        listener = socket.create_server((request.host, 0), backlog=1024)
        port: int = listener.getsockname()[1]
        store: Any = dist.TCPStore  # type: ignore[attr-defined]
        self._server = store(
            request.host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def listen(self, request: r.Listen) -> int:
        self._close_port()
        self._open_port = socket.create_server((request.host, 0), backlog=1024)
        return int(self._open_port.getsockname()[1])

    def _close_port(self) -> None:
        if self._open_port is not None:
            self._open_port.close()

    def _initialise(self, request: r.Join) -> None:
        default = request.groups[0]
        init = partial(
            self.init_calls.init, default.backend, timeout=_timeout_of(default), rank=self.rank, world_size=self.size
        )
        if request.init_method == "file":
            self._store_link = f"{request.rendezvous}.{self.rank}"
            os.symlink(request.rendezvous, self._store_link)
            init(store=dist.FileStore(self._store_link, -1))  # type: ignore[attr-defined]
            return
        host, _, port = request.rendezvous.rpartition(":")
        self.announce(0, m.Listeners(frozenset([(host, int(port))])))
        # As under torchrun, the store is already there, and every rank is its client.
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="True")
        init(init_method="env://" if request.init_method == "env" else f"tcp://{request.rendezvous}")


def _timeout_of(spec: GroupSpec) -> timedelta | None:
    return None if spec.timeout is None else timedelta(seconds=spec.timeout)
