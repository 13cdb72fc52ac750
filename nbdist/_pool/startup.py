"""What each rank is started with, and keeping that in step with the notebook."""

import os
import socket
import uuid
from collections.abc import Iterable
from contextlib import suppress
from itertools import count

from .._environment import network, placement, process_state
from .._environment.options import Options
from .._environment.placement import Placement, Seat
from .._protocol import messages as m
from .._protocol.messages import ProcessState
from .._protocol.spill import Spill
from .._protocol.streaming import WINDOW
from .._protocol.traffic import GroupSpec
from .pool import Pool

_lives = count(1)  # one sequence for all pools, since a cluster may still deliver messages from before a restart


class Startup:
    def __init__(self, pool: Pool, where: Placement, options: Options) -> None:
        self._pool, self.placement, self.options = pool, where, options
        self.seats: dict[int, Seat] = {}
        self._run_id, self._port = uuid.uuid4().hex, _free_port()
        self._states: dict[int, ProcessState] = {}

    def adjust(self, options: Options) -> None:
        self.options = options

    def threads(self, rank: int) -> int:
        seat = self.seats[rank]
        environ = seat.node.environ | process_state.changed_environment() if self._pool.launcher.remote else os.environ
        return placement.threads(self.options, seat.where.size, seat.cpus, environ)

    def spill(self) -> Spill:
        launcher, threshold = self._pool.launcher, self.options.spill_threshold
        # Only a file is streamed, and sent once for all ranks of a node.
        return Spill(launcher.folder, launcher.shared_memory, min(threshold, WINDOW) if launcher.remote else threshold)

    def _states_of(self, ranks: Iterable[int]) -> dict[int, ProcessState]:
        options, firsts = self.options, {rank: self.seats[rank].node.ranks[0] for rank in ranks}
        timeout, remote = options.collective_timeout, self._pool.launcher.remote
        by_node = {
            n: process_state.capture(options.env, self.threads(n), timeout, remote) for n in set(firsts.values())
        }
        return {rank: by_node[first] for rank, first in firsts.items()}

    def default_group(self) -> GroupSpec:
        members = tuple(range(self.placement.size))
        return GroupSpec("0", members, self.placement.torch_backend, self.options.collective_timeout)

    def launch(self, ranks: list[int]) -> None:
        pool, first = self._pool, not self.seats
        if first or pool.launcher.remote:  # a node may have come back as another machine
            nodes = pool.launcher.nodes()
            for node in nodes if first else ():
                placement.check_memory(len(node.ranks), node.memory, node.forks)
            self.placement, self.seats = placement.seat(self.placement, self.options, nodes)
        if first and (crowded := [seat.where for seat in self.seats.values() if seat.where.shares_gpus]):
            then = "NCCL goes through sockets here, which is for learning and testing, and not for speed"
            then = then if self.placement.backend == "nccl" else "gloo is used. For NCCL, add `--backend nccl`"
            pool.job.note(f"{crowded[0].reason}. {then}.")
        self._states |= self._states_of(ranks)
        for rank in ranks:
            seat, where = self.seats[rank], self.placement
            environ = placement.environment(where, seat, self._run_id, self._port) | self.options.env
            setting = (where.backend, where.numa, environ, self._states[rank], self.spill(), pool.launcher.remote)
            pool.start(m.Boot(rank, where.size, next(_lives), pool.marker, seat.device, *setting))

    def follow(self, ranks: tuple[int, ...], settings: dict[str, bytes]) -> None:
        wanted = {rank: state._replace(settings=settings) for rank, state in self._states_of(ranks).items()}
        if behind := {rank: now for rank, now in wanted.items() if self._states[rank] != now}:
            self._pool.ask_all({rank: m.Follow(now) for rank, now in behind.items()})
            self._states |= behind


def _free_port() -> int:
    """For MASTER_PORT. Nothing of ours listens on it, but a library may."""
    with suppress(OSError), socket.socket() as probe:
        probe.bind((network.LOOPBACK, 0))
        return int(probe.getsockname()[1])
    return 29500
