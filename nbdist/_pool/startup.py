"""What each rank is started with, and keeping that in step with the notebook."""

import os
import socket
import uuid
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from .._base import sources
from .._environment import network, placement, process_state
from .._environment.options import Options
from .._environment.placement import Placement, Seat
from .._protocol import messages as m
from .._protocol.messages import ProcessState
from .._protocol.spill import Spill
from .._protocol.streaming import WINDOW
from .._protocol.traffic import GroupSpec
from .pool import Pool

# One sequence serves all pools, since a cluster may still deliver messages from before a restart.
_lives = count(sources.first_serial())


class StartupRecord(NamedTuple):
    """What another process needs to start a rank as this one would."""

    asked: Placement
    placement: Placement
    seats: dict[int, Seat]
    run_id: str
    port: int
    states: dict[int, ProcessState]
    settings: dict[str, bytes]


class Startup:
    def __init__(self, pool: Pool, where: Placement, options: Options) -> None:
        self._pool = pool
        self.placement = where
        self.options = options
        self.seats: dict[int, Seat] = {}
        self._run_id = uuid.uuid4().hex
        self._port = _free_port()
        self._states: dict[int, ProcessState] = {}  # what each rank was last told to follow
        self._asked = where
        self._settings: dict[str, bytes] = {}  # as they were last sent
        self.inherited: StartupRecord | None = None  # While it is set, the ranks follow that, and not this process.

    def record(self) -> StartupRecord:
        return StartupRecord(
            asked=self._asked,
            placement=self.placement,
            seats=self.seats,
            run_id=self._run_id,
            port=self._port,
            states=self._states,
            settings=self._settings,
        )

    def take_over(self, earlier: StartupRecord) -> None:
        """Carry on with ranks that another process has started."""
        self.inherited = earlier
        self.placement = earlier.placement
        self.seats = earlier.seats
        self._run_id = earlier.run_id
        self._port = earlier.port
        self._states = dict(earlier.states)
        self._settings = earlier.settings

    def adjust(self, options: Options) -> None:
        self.options = options

    def threads(self, rank: int) -> int:
        seat = self.seats[rank]
        environ = seat.node.environ | process_state.changed_environment() if self._pool.launcher.remote else os.environ
        return placement.threads(self.options, seat.where.size, seat.cpus, environ)

    def spill(self) -> Spill:
        launcher = self._pool.launcher
        threshold = self.options.spill_threshold
        if launcher.remote:  # Only a file is streamed, and sent once for all ranks of a node.
            threshold = min(threshold, WINDOW)
        return Spill(launcher.folder, launcher.shared_memory, threshold)

    def _states_of(self, ranks: Iterable[int]) -> dict[int, ProcessState]:
        """Capture the notebook's process state for these ranks, once for each node."""
        if self.inherited is not None:
            return {rank: self.inherited.states[rank]._replace(settings={}) for rank in ranks}
        options = self.options
        remote = self._pool.launcher.remote
        first_on_node = {rank: self.seats[rank].node.ranks[0] for rank in ranks}
        by_node = {
            first: process_state.capture(options.env, self.threads(first), options.collective_timeout, remote)
            for first in set(first_on_node.values())
        }
        return {rank: by_node[first] for rank, first in first_on_node.items()}

    def default_group(self) -> GroupSpec:
        members = tuple(range(self.placement.size))
        return GroupSpec("0", members, self.placement.torch_backend, self.options.collective_timeout)

    def launch(self, ranks: list[int]) -> None:
        """Start a process for each of these ranks, without waiting for it."""
        launcher = self._pool.launcher
        if not self.seats:
            nodes = launcher.nodes()
            for node in nodes:
                placement.check_memory(len(node.ranks), node.memory, node.forks)
            self.placement, self.seats = placement.seat(self.placement, self.options, nodes)
            self._say_if_gpus_are_shared()
        elif launcher.remote:  # A node may have come back as another machine.
            self.placement, self.seats = placement.seat(self.placement, self.options, launcher.nodes())
        self._states |= self._states_of(ranks)
        for rank in ranks:
            self._pool.start(self._boot(rank))

    def _say_if_gpus_are_shared(self) -> None:
        crowded = [seat.where for seat in self.seats.values() if seat.where.shares_gpus]
        if not crowded:
            return
        if self.placement.backend == "nccl":
            then = "NCCL goes through sockets here, which is for learning and testing, and not for speed"
        else:
            then = "gloo is used. For NCCL, add `--backend nccl`"
        self._pool.job.note(f"{crowded[0].reason}. {then}.")

    def _boot(self, rank: int) -> m.Boot:
        seat = self.seats[rank]
        environ = placement.environment(self.placement, seat, self._run_id, self._port) | self.options.env
        return m.Boot(
            rank=rank,
            world_size=self.placement.size,
            life=next(_lives),
            marker=self._pool.marker,
            device=seat.device,
            backend=self.placement.backend,
            numa=self.placement.numa,
            environ=environ,
            state=self._states[rank],
            spill=self.spill(),
            remote=self._pool.launcher.remote,
        )

    def follow(self, ranks: tuple[int, ...], settings: dict[str, bytes]) -> None:
        """Send the notebook's process state and `settings` to those of these ranks that do not have them yet."""
        if self.inherited is not None:
            settings = self.inherited.settings
        self._settings = settings
        wanted = {rank: state._replace(settings=settings) for rank, state in self._states_of(ranks).items()}
        behind = {rank: state for rank, state in wanted.items() if self._states[rank] != state}
        if behind:
            self._pool.ask_all({rank: m.Follow(state) for rank, state in behind.items()})
            self._states |= behind


def _free_port() -> int:
    """Choose a MASTER_PORT. Nothing of ours listens on it, but a library may."""
    with suppress(OSError), socket.socket() as probe:
        probe.bind((network.LOOPBACK, 0))
        return int(probe.getsockname()[1])
    return 29500
