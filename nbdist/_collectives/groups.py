"""What the notebook knows of the ranks' process groups: where they listen, and what each rank has issued."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol.traffic import GroupSpec, Traffic


class GroupCounts(NamedTuple):
    traffic: dict[int, Traffic]
    tally: int


class Groups:
    def __init__(self, pool: Pool, size: int, earlier: GroupCounts | None = None) -> None:
        """`earlier` is what another process has counted of the same ranks."""
        self._traffic, self._tally = earlier or GroupCounts(dict.fromkeys(range(size), Traffic()), 0)
        self.traffic: Mapping[int, Traffic] = self._traffic
        self._listeners: set[tuple[str, int]] = set()
        pool.listen(m.Listeners, lambda _rank, _number, news: self._listeners.update(news.addresses))

    def counts(self) -> GroupCounts:
        return GroupCounts(self._traffic, self._tally)

    def note_traffic(self, rank: int, traffic: Traffic) -> None:
        if traffic.tally != self._tally:  # Its sends and receives are from before the counts started over.
            traffic = replace(traffic, sent={}, received={})
        self._traffic[rank] = traffic

    def with_threads(self) -> list[int]:
        """Return the ranks whose counts may move even between cells."""
        return [rank for rank, traffic in self._traffic.items() if traffic.threads]

    def use_nccl(self) -> bool:
        return any(lane.kind == "nccl" for traffic in self._traffic.values() for lane in traffic.issued)

    def begin_cell(self) -> None:
        """Start counting sends and receives from zero, unless a thread may have some open."""
        if not self.with_threads():
            self._tally += 1
            for rank, traffic in self._traffic.items():
                self.note_traffic(rank, traffic)

    @property
    def tally(self) -> int:
        return self._tally

    def forget_listeners(self) -> None:
        self._listeners.clear()

    def cut(self) -> m.Cut:
        """Return the request that makes a rank's collectives fail."""
        return m.Cut(frozenset(self._listeners))


def merge_groups(default: GroupSpec, known: Iterable[tuple[GroupSpec, ...]]) -> tuple[GroupSpec, ...]:
    """List every group that any rank has, the default group first. All ranks must make them in one order."""
    merged = {}
    for specs in known:
        for spec in specs:
            if spec.name != default.name:
                merged[spec.name, spec.members] = spec
    return (default, *merged.values())
