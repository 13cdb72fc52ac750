"""What the notebook knows of the ranks' process groups: where they listen, and what each rank has issued."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol.traffic import GroupSpec, Traffic


class Groups:
    def __init__(self, pool: Pool, size: int) -> None:
        self._traffic = dict.fromkeys(range(size), Traffic())
        self.traffic: Mapping[int, Traffic] = self._traffic
        self._tally = 0
        self._listeners: set[tuple[str, int]] = set()
        pool.listen(m.Listeners, lambda _rank, _number, news: self._listeners.update(news.addresses))

    def note_traffic(self, rank: int, traffic: Traffic) -> None:
        self._traffic[rank] = traffic if traffic.tally == self._tally else replace(traffic, sent={}, received={})

    def with_threads(self) -> list[int]:
        """The ranks whose counts may move even between cells."""
        return [rank for rank, one in self._traffic.items() if one.threads]

    def begin_cell(self) -> int:
        """Return the tally that the ranks count their sends and receives in."""
        if not self.with_threads():
            self._tally += 1
            for rank, traffic in self._traffic.items():
                self.note_traffic(rank, traffic)
        return self._tally

    def forget_listeners(self) -> None:
        self._listeners.clear()

    def cut(self) -> m.Cut:
        """The request that makes a rank's collectives fail."""
        return m.Cut(frozenset(self._listeners))


def merge_groups(default: GroupSpec, known: Iterable[tuple[GroupSpec, ...]]) -> tuple[GroupSpec, ...]:
    """Every group that any rank has, in one order for all."""
    merged = {(spec.name, spec.members): spec for specs in known for spec in specs if spec.name != default.name}
    return (default, *merged.values())
