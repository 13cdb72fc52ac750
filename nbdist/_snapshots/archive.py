"""Keeps the bytes of the timeline's points in the stores, within the room that those have."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._base import text
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Sources
from .exchanges import Exchange, NotKept, require_success
from .points import MOST_POINTS, Point, Timeline, thinned
from .stores import Files, Store

_log = logging.getLogger(__name__)


class Room(NamedTuple):
    size: int  # in bytes, for each store
    may_drop_points: bool  # whether older points give way to a new one


class Archive:
    def __init__(self, timeline: Timeline) -> None:
        self.stores: dict[str, Store] = {}
        self._timeline = timeline
        self._store_ranks: dict[str, int] = {}  # for each store, a rank that can delete its files

    def sources(self, store: str, chunks: Iterable[int]) -> Sources:
        """Say where these chunks lie in a store. Those that it lacks are left out."""
        places = self.stores[store].places if store in self.stores else {}
        return Sources({chunk: places[chunk] for chunk in chunks if chunk in places})

    def store(self, point: Point, room: Room) -> Exchange[None]:
        """Make room for a point, and have the ranks write its new chunks. Raises NotKept."""
        # By store and rank, this has the size of each chunk of the point. A store picks out those that it lacks.
        fresh: dict[str, dict[int, dict[int, int]]] = {}
        for rank, state in point.ranks.items():
            self._store_ranks[state.store] = rank
            fresh.setdefault(state.store, {})[rank] = state.chunks(point.atoms)
        stores = {name: self.stores.setdefault(name, Store()) for name in fresh}
        plans = {name: stores[name].plan(fresh[name]) for name in stores}
        files = {name: _files_in(plan) for name, plan in plans.items()}
        added = {name: sum(sum(file.values()) for file in files[name].values()) for name in stores}
        for name, store in stores.items():
            found = store.files_of(chunk for own in fresh[name].values() for chunk in own)
            point.files[name] = found.union(point.whole_files.get(name, ()))

        def needed(points: Sequence[Point], name: str) -> frozenset[str]:
            """The files of a store that these points and the new one use."""
            return frozenset[str]().union(*(other.files.get(name, ()) for other in (*points, point)))

        def size(points: Sequence[Point]) -> int:
            """The bytes that the fullest store would hold, with these points and the new one."""
            return max(store.size(needed(points, name)) + added[name] for name, store in stores.items())

        self._make_room(size, room)
        for name, store in stores.items():
            store.keep_only(needed(self._timeline.all_points(), name))
        _log.debug("The snapshot has %s new bytes to write, and a store may hold %s.", sum(added.values()), room.size)
        yield from self._prune(name for name, store in stores.items() if store.must_prune(room.size - added[name]))
        yield from self._write(plans)
        for name in stores:
            point.files[name] = point.files[name].union(files[name])
        _log.debug("The snapshot is kept. It added %s bytes.", sum(added.values()))

    def clear(self) -> Exchange[None]:
        """Delete all files."""
        for store in self.stores.values():
            store.keep_only(frozenset())
        yield from self._prune(self.stores)

    def _make_room(self, size: Callable[[Sequence[Point]], int], room: Room) -> None:
        """Thin out older points, then drop what `redo` needs, until the new one fits. Raises NotKept."""
        timeline = self._timeline
        least = size(self._indispensable(room))
        if least > room.size:
            raise _lack_of_room(least, room)
        if not room.may_drop_points:
            return
        while len(timeline.points) > MOST_POINTS or size(timeline.all_points()) > room.size:
            if len(timeline.points) > 1:
                timeline.points = thinned(timeline.points)
            else:
                del timeline.undone[0]

    def _indispensable(self, room: Room) -> list[Point]:
        """Return the points that must stay while a new one is written."""
        if room.may_drop_points:
            return [self._timeline.last]
        return self._timeline.all_points()

    def _write(self, plans: Mapping[str, Mapping[int, Files]]) -> Exchange[None]:
        """Carry out each store's plan, which says which rank writes which files."""
        requests: dict[int, m.Request[Any]] = {}
        for plan in plans.values():
            for rank, files in plan.items():
                requests[rank] = s.Write({name: list(chunks) for name, chunks in files.items()})
        try:
            require_success((yield requests), "written")
        except (GeneratorExit, NotKept) as end:
            for name, plan in plans.items():
                self.stores[name].discard(_files_in(plan))
            if isinstance(end, NotKept):  # What was written in part must go, or a full disk would stay full.
                yield from self._prune(plans)
            raise
        for name, plan in plans.items():
            self.stores[name].add(_files_in(plan))

    def _prune(self, names: Iterable[str]) -> Exchange[None]:
        """Have the garbage of these stores removed, and wait until it is gone."""
        stores = {self._store_ranks[name]: self.stores[name] for name in names if self.stores[name].garbage}
        yield {rank: s.Prune(list(store.garbage)) for rank, store in stores.items()}
        for store in stores.values():
            store.garbage.clear()


def _lack_of_room(size: int, room: Room) -> NotKept:
    return NotKept(
        "room",
        f"A snapshot and the one before it would take {text.size(size)}, and they may take {text.size(room.size)}. "
        f"To allow that, run `%distributed start --snapshots {math.ceil(1.1 * size / (1 << 20))}MiB`.",
    )


def _files_in(plan: Mapping[int, Files]) -> Files:
    """Return the files of a store's plan, whichever rank writes them."""
    files: Files = {}
    for own in plan.values():
        files |= own
    return files
