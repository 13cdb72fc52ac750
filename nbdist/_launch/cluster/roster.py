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
    clock: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=CLOCK_SAMPLES))  # delay and skew

    @property
    def relays(self) -> bool:
        return self.arrival.first in self.arrival.ranks


class Roster:
    def __init__(self, size: int) -> None:
        self.size = size
        self.workers: dict[bytes, Worker] = {}  # by connection
        self._by_rank: dict[int, Worker] = {}

    def objection(self, fields: Mapping[str, Any]) -> str | None:
        """Why a worker that says this of itself cannot join."""
        host, theirs, ours = fields.get("host"), fields.get("versions", {}), join_file.versions()
        if odd := [name for name in ours if theirs.get(name) != ours[name]]:
            there, here = (" and ".join(f"{name} {one.get(name)}" for name in odd) for one in (theirs, ours))
            return (
                f"host {host} has {there}, but the notebook has {here}. They must be the same, so install those there"
            )
        if (size := fields["world_size"]) != self.size:
            return f"torchrun on host {host} started {size} ranks in all, but the notebook asked for {self.size}"
        if twice := self._by_rank.keys() & fields["ranks"]:
            return f"host {host} brings {text.who(twice)}, which joined already"
        return None

    def add(self, connection: bytes, worker: Worker) -> None:
        self.workers[connection] = worker
        self._by_rank |= dict.fromkeys(worker.arrival.ranks, worker)

    def remove(self, connection: bytes) -> Worker | None:
        worker = self.workers.pop(connection, None)
        for rank in worker.arrival.ranks if worker else ():
            del self._by_rank[rank]
        return worker

    def relaying(self) -> list[Worker]:
        return sorted((one for one in self.workers.values() if one.relays), key=lambda one: one.arrival.first)

    def relay_for(self, rank: int) -> Worker | None:
        return self._by_rank.get(self._by_rank[rank].arrival.first) if rank in self._by_rank else None

    def missing(self) -> set[int]:
        return set(range(self.size)) - self._by_rank.keys()

    def roll_call(self) -> str:
        hosts = text.alike({rank: worker.arrival.host for rank, worker in self._by_rank.items()})
        present = "".join(f"{text.who(ranks)} joined from {host}, " for host, ranks in hosts.items())
        if not self.missing():
            return f"{present}but not all are ready"
        return f"{present}{'but ' * bool(present)}{text.who(self.missing())} did not join"

    def nodes(self) -> list[Node]:
        """Those that are prepared."""
        found = []
        for relay in self.relaying():
            if relay.node is not None:
                own = {
                    rank: one.arrival.identity for rank, one in self._by_rank.items() if self.relay_for(rank) is relay
                }
                found.append(replace(relay.node, ranks=tuple(sorted(own)), identities=own))
        return found
