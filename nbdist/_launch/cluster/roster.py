"""The workers that have joined a cluster, and the ranks that they bring."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..._base import text
from ..._environment.hardware import Node
from ..._protocol.streaming import MessageStream
from . import join_file
from .relay import Arrival

CLOCK_SAMPLES = 16


@dataclass
class Worker:
    arrival: Arrival
    stream: MessageStream
    node: Node | None = None  # once it is prepared
    running: set[int] = field(default_factory=set)
    # The round-trip time and the clock skew that each recent ping measured.
    clock: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=CLOCK_SAMPLES))

    @property
    def relays(self) -> bool:
        return self.arrival.first in self.arrival.ranks


class Roster:
    def __init__(self, size: int) -> None:
        self.size = size
        self.workers: dict[bytes, Worker] = {}  # by connection
        self._by_rank: dict[int, Worker] = {}

    def objection(self, fields: Mapping[str, Any]) -> str | None:
        """Return why the worker with this `Arrival` cannot join, if it cannot."""
        host = fields.get("host")
        theirs = fields.get("versions", {})
        ours = join_file.versions()
        differing = [name for name in ours if theirs.get(name) != ours[name]]
        if differing:
            there = " and ".join(f"{name} {theirs.get(name)}" for name in differing)
            here = " and ".join(f"{name} {ours[name]}" for name in differing)
            return (
                f"host {host} has {there}, but the notebook has {here}. They must be the same, so install those there"
            )
        size = fields["world_size"]
        if size != self.size:
            return f"torchrun on host {host} started {size} ranks in all, but the notebook asked for {self.size}"
        already_joined = self._by_rank.keys() & fields["ranks"]
        if already_joined:
            return f"host {host} brings {text.who(already_joined)}, which joined already"
        return None

    def add(self, connection: bytes, worker: Worker) -> None:
        self.workers[connection] = worker
        self._by_rank |= dict.fromkeys(worker.arrival.ranks, worker)

    def remove(self, connection: bytes) -> Worker | None:
        worker = self.workers.pop(connection, None)
        if worker is not None:
            for rank in worker.arrival.ranks:
                del self._by_rank[rank]
        return worker

    def relaying(self) -> list[Worker]:
        """Return the one worker of each node that relays for it, in rank order."""
        relays = [worker for worker in self.workers.values() if worker.relays]
        return sorted(relays, key=lambda worker: worker.arrival.first)

    def relay_for(self, rank: int) -> Worker | None:
        if rank not in self._by_rank:
            return None
        return self._by_rank.get(self._by_rank[rank].arrival.first)

    def missing(self) -> set[int]:
        return set(range(self.size)) - self._by_rank.keys()

    def roll_call(self) -> str:
        """Say who has joined and who has not, as the start of a sentence."""
        hosts = text.alike({rank: worker.arrival.host for rank, worker in self._by_rank.items()})
        present = "".join(f"{text.who(ranks)} joined from {host}, " for host, ranks in hosts.items())
        if not self.missing():
            return f"{present}but not all are ready"
        absent = f"{text.who(self.missing())} did not join"
        return f"{present}but {absent}" if present else absent

    def nodes(self) -> list[Node]:
        """Return the nodes that are prepared, each with the ranks that have joined from it."""
        found = []
        for relay in self.relaying():
            if relay.node is None:
                continue
            ranks = [rank for rank in self._by_rank if self.relay_for(rank) is relay]
            identities = {rank: self._by_rank[rank].arrival.identity for rank in ranks}
            found.append(replace(relay.node, ranks=tuple(sorted(ranks)), identities=identities))
        return found
