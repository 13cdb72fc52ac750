"""What the notebook knows of the ranks' process groups: where they listen, and what each rank has issued."""

from collections.abc import Mapping
from dataclasses import replace

from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol.traffic import Traffic


class Groups:
    def __init__(self, pool: Pool, size: int) -> None:
        self._traffic = dict.fromkeys(range(size), Traffic())
        self.traffic: Mapping[int, Traffic] = self._traffic
        self._listeners: set[tuple[str, int]] = set()
        pool.listen(m.Listeners, lambda _rank, _number, news: self._listeners.update(news.addresses))

    def note_traffic(self, rank: int, traffic: Traffic) -> None:
        self._traffic[rank] = traffic

    def begin_cell(self) -> None:
        self._traffic.update({rank: replace(one, sent={}, received={}) for rank, one in self._traffic.items()})

    def forget_listeners(self) -> None:
        self._listeners.clear()

    def cut(self) -> m.Cut:
        """The request that makes a rank's collectives fail."""
        return m.Cut(frozenset(self._listeners))
