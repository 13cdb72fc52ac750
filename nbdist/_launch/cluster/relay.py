"""What runs on a node: a worker, which stands in for the notebook there.

    notebook <=== one encrypted connection ===> worker ---> supervisor --- fork ---> the node's ranks

The ranks are not the agent's own processes, so it sees no crash of theirs, and stops no survivor. A node's first
worker relays for all its ranks, which is how a large value gets there once. The others only hold their places.
"""

import json
import os
import signal
import socket
import sys
import time
from collections.abc import Sized
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from ..._base.errors import BadOption, RankCrashed
from ..._environment import network, process_state
from ..._protocol import messages as m
from ..._protocol.spill import Spill
from ..._protocol.streaming import MessageStream
from ..launcher import Said, Woken, readable
from ..local import LocalLauncher
from . import join_file
from .connection import Disconnected, Uplink
from .join_file import JoinInfo


@dataclass(frozen=True)
class Arrival:
    """A worker's first frame. It and a refusal are JSON, which any version of nbdist can read."""

    host: str
    versions: dict[str, str]
    world_size: int
    ranks: list[int]
    first: int  # the lowest rank on its node, whose worker relays
    identity: dict[str, str]  # the variables, such as RANK, that torchrun gave it
    restarts: bool  # whether torchrun would start it again


class Prepare(NamedTuple):
    """Get ready to start ranks. The answer is Prepared, or Leaving."""

    serial: int
    environ: dict[str, str]


class Prepared(NamedTuple):
    serial: int
    node: Any


class LauncherCall(NamedTuple):
    """Asks a worker to call a method of its node's `LocalLauncher`."""

    method: str
    arguments: tuple[Any, ...] = ()


class Ping(NamedTuple):
    sent: float
    answered: float = 0
    warned: bool = False  # whether the worker has been warned of the job's end


class Dismiss(NamedTuple):
    """The world has stopped."""


class Leaving(NamedTuple):
    reason: str


class _Relay:
    """Passes the notebook's calls to a `LocalLauncher`, and that launcher's news back."""

    def __init__(self, uplink: Uplink, address: str, cpus: int | None, warned: Sized) -> None:
        self._uplink = uplink
        self._address = address
        self._cpus = cpus
        self._warned = warned
        self._local: LocalLauncher | None = None
        self.stream = MessageStream(uplink.post, self._spill, lends=False)

    def _spill(self) -> Spill:
        assert self._local is not None
        return Spill(self._local.folder, self._local.shared_memory, 0)

    def serve(self) -> None:
        while True:
            # While the stream is congested the ranks' pipes are left to fill, which holds back a flood of output.
            if self._local is None or self.stream.congested:
                readable(self._uplink.sources, None)
            else:
                for news in self._local.poll(None, self._uplink.sources):
                    if isinstance(news, Said) and news.peer.role == m.MAIN:
                        self.stream.send(news)
                    elif not isinstance(news, Woken):
                        self.stream.send_now(news)
            for frame in self._uplink.receive():
                if frame.startswith(b"{"):
                    raise BadOption(f"the notebook turned this worker away: {json.loads(frame)['refused']}")
                message = self.stream.receive(frame)
                if isinstance(message, Dismiss):
                    return
                self._handle(message)

    def _handle(self, message: object) -> None:
        if isinstance(message, Ping):
            self.stream.send_now(message._replace(answered=time.time(), warned=len(self._warned) > 0))
        elif isinstance(message, Prepare):
            self.release()
            self._local = LocalLauncher(message.environ, 0, lambda: None)
            (node,) = self._local.nodes()
            interface = network.interface_of(self._address)
            node = replace(node, cpus=self._cpus or node.cpus, address=self._address, interface=interface)
            self.stream.send_now(Prepared(message.serial, node))
        elif isinstance(message, LauncherCall) and message.method == "close":
            self.release()
        elif isinstance(message, LauncherCall) and self._local is not None:
            getattr(self._local, message.method)(*map(_adapted_to_node, message.arguments))

    def release(self) -> None:
        local, self._local = self._local, None
        if local is not None:
            self.stream.abandon()
            local.close()


def _adapted_to_node(argument: object) -> object:
    """Lay the notebook's process state over this node's own, in the messages that carry it."""
    if isinstance(argument, m.Boot | m.Follow):
        return replace(argument, state=process_state.over_this_process(argument.state))
    return argument


def work(
    key: JoinInfo, arrival: Arrival, cpus: int | None = None, address: str | None = None, warned: Sized = ()
) -> None:
    """Serve until the world stops. Raise Disconnected, BadOption or RankCrashed if this worker must give up."""
    uplink = Uplink(key)
    relay = _Relay(uplink, address or network.address_towards(key.host), cpus, warned)
    try:
        uplink.post(json.dumps(asdict(arrival)).encode())
        relay.serve()
    except (Exception, SystemExit) as error:
        relay.stream.send_now(Leaving(str(error)))
        raise
    finally:
        uplink.close()
        relay.release()


def under_torchrun(path: str) -> None:
    """Be a worker that torchrun started. `path` is that of the join file."""

    def end(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        sys.exit(f"its worker got {signal.Signals(number).name}, as when torchrun stops or restarts its workers")

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, end)
    try:
        work(join_file.read(path), _from_environment())
    except (BadOption, Disconnected, RankCrashed) as error:
        sys.exit(f"nbdist: {error}")


def _from_environment() -> Arrival:
    try:
        rank, local_rank, size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
        restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
    except (KeyError, ValueError):
        raise BadOption(
            "RANK, LOCAL_RANK and WORLD_SIZE are not set. Run the torchrun command that the notebook printed."
        ) from None
    if os.environ.get("OMP_NUM_THREADS") == "1":  # This is torchrun's default, and not the user's choice.
        del os.environ["OMP_NUM_THREADS"]
    identity = {name: value for name, value in os.environ.items() if process_state.is_ranks_own(name)}
    identity = {name: value for name, value in identity.items() if name not in process_state.GPU_VISIBILITY}
    return Arrival(
        host=socket.gethostname(),
        versions=join_file.versions(),
        world_size=size,
        ranks=[rank],
        first=rank - local_rank,
        identity=identity,
        restarts=restarts,
    )
