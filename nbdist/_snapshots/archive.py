"""Keeps the bytes of the timeline's points in the stores, within the room that those have.

A snapshot that is given up for a cell leaves its finished files, and the next one uses those that it still needs. So
the chunks of a frozen model are written only once, however many tries that takes.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import ge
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


class _Bulk(NamedTuple):
    """Measures of the ranks' state that take no pass over it."""

    least: int  # the bytes that the fullest store would hold at least
    size: int  # of all tensors
    effort: int  # a measure of the other objects


class _Refusal(NamedTuple):
    """A state that turned out not to fit only once it had been hashed."""

    after: Point
    bulk: _Bulk
    needed: int  # bytes


class Archive:
    def __init__(self, timeline: Timeline) -> None:
        self.stores: dict[str, Store] = {}
        self.new_bytes = 0  # that the snapshot under way adds to the fullest store, at least
        self._timeline = timeline
        self._store_ranks: dict[str, int] = {}  # for each store, a rank that can delete its files
        self._bulk = _Bulk(0, 0, 0)  # of the snapshot that is under way
        self._refusals: dict[Room, _Refusal] = {}

    def sources(self, store: str, chunks: Iterable[int]) -> Sources:
        """Say where these chunks lie in a store. Those that it lacks are left out."""
        places = self.stores[store].places if store in self.stores else {}
        return Sources({chunk: places[chunk] for chunk in chunks if chunk in places})

    def take_stock(self, weights: Mapping[int, s.Weight]) -> None:
        """Learn the ranks' stores, and which files they had finished when the last snapshot was given up."""
        self._store_ranks = {weight.store: rank for rank, weight in weights.items()}
        for name in self._store_ranks:
            self.stores.setdefault(name, Store())
        complete = {file for weight in weights.values() for file in weight.files}
        for store in self.stores.values():
            store.conclude(complete)

    def check_room(self, weights: Collection[s.Weight], room: Room) -> None:
        """Raise NotKept for a state that cannot fit, before the ranks make a pass over its bytes.

        Its size does not tell, since equal and unchanged chunks are stored once. But each sample that the points lack
        stands for a new chunk. Where that is too few, and hashing has shown so, the state must shrink for another try.
        """
        points = self._indispensable(room)
        least = 0
        self.new_bytes = 0
        for name, samples in samples_by_store(weights).items():
            known = frozenset[int]().union(*(point.samples.get(name, ()) for point in points))
            new = sum(size for sample, size in samples.items() if sample not in known)
            self.new_bytes = max(self.new_bytes, new)
            least = max(least, self.stores[name].size(_files_of(points, name)) + new)
        self._bulk = _Bulk(least, sum(weight.size for weight in weights), sum(weight.effort for weight in weights))
        if all(weight.manifest for weight in weights):  # There is no pass left to spare.
            return
        refusal = self._refusals.get(room)
        if refusal is not None and refusal.after is self._timeline.last and all(map(ge, self._bulk, refusal.bulk)):
            least = max(least, refusal.needed)
        if least > room.size:
            raise _lack_of_room(least, room)

    def store(self, point: Point, room: Room) -> Exchange[None]:
        """Make room for a point, and have the ranks write its new chunks. Raises NotKept."""
        # By store and rank, this has the size of each chunk of the point. A store picks out those that it lacks.
        fresh: dict[str, dict[int, dict[int, int]]] = {}
        for rank, state in point.ranks.items():
            fresh.setdefault(state.store, {})[rank] = state.chunks(point.atoms)
        stores = {name: self.stores[name] for name in fresh}
        plans = {name: stores[name].plan(fresh[name]) for name in stores}
        files = {name: _files_in(plan) for name, plan in plans.items()}
        added = {name: sum(sum(file.values()) for file in files[name].values()) for name in stores}
        for name, store in stores.items():
            found = store.files_of(chunk for own in fresh[name].values() for chunk in own)
            point.files[name] = found.union(point.whole_files.get(name, ()))

        def size(points: Sequence[Point]) -> int:
            """The bytes that the fullest store would hold, with these points and the new one."""
            return max(store.size(_files_of([*points, point], name)) + added[name] for name, store in stores.items())

        self._make_room(size, room)
        for name, store in stores.items():
            store.keep_only(_files_of([*self._timeline.all_points(), point], name))
        _log.debug("The snapshot has %s new bytes to write, and a store may hold %s.", sum(added.values()), room.size)
        yield from self._prune(name for name, store in stores.items() if store.must_prune(room.size - added[name]))
        yield from self._write(plans)
        for name in stores:
            point.files[name] = point.files[name].union(files[name])
        _log.debug("The snapshot is kept. It added %s bytes.", sum(added.values()))

    def tidy(self) -> Exchange[None]:
        """Delete all files that no point uses."""
        for name, store in self.stores.items():
            store.keep_only(_files_of(self._timeline.all_points(), name))
        yield from self._prune(self._store_ranks)

    def _make_room(self, size: Callable[[Sequence[Point]], int], room: Room) -> None:
        """Thin out older points, then drop what `redo` needs, until the new one fits. Raises NotKept."""
        timeline = self._timeline
        least = size(self._indispensable(room))
        if least > room.size:
            self._refusals[room] = _Refusal(timeline.last, self._bulk, least)
            raise _lack_of_room(least, room)
        self._refusals.pop(room, None)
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
        for name, plan in plans.items():
            self.stores[name].begin(_files_in(plan))
            for rank, files in plan.items():
                requests[rank] = s.Write({file: list(chunks) for file, chunks in files.items()})
        answers = yield requests
        require_success(answers, "written")
        for name, plan in plans.items():
            self.stores[name].conclude(_files_in(plan))

    def _prune(self, names: Iterable[str]) -> Exchange[None]:
        """Have the garbage of these stores removed, and wait until it is gone."""
        stores = {self._store_ranks[name]: self.stores[name] for name in names if self.stores[name].garbage}
        yield {rank: s.Prune(list(store.garbage)) for rank, store in stores.items()}
        for store in stores.values():
            store.garbage.clear()


def samples_by_store(weights: Iterable[s.Weight]) -> dict[str, dict[int, int]]:
    found: dict[str, dict[int, int]] = {}
    for weight in weights:
        found.setdefault(weight.store, {}).update(weight.samples)
    return found


def _files_of(points: Iterable[Point], store: str) -> frozenset[str]:
    return frozenset[str]().union(*(point.files.get(store, ()) for point in points))


def _lack_of_room(size: int, room: Room) -> NotKept:
    mebibytes = math.ceil(1.1 * size / (1 << 20))
    return NotKept(
        "room",
        f"A snapshot and the one before it would take at least {text.size(size)}, and they may take "
        f"{text.size(room.size)}. To allow that, run `%distributed start --snapshots {mebibytes}MiB`.",
    )


def _files_in(plan: Mapping[int, Files]) -> Files:
    """Return the files of a store's plan, whichever rank writes them."""
    files: Files = {}
    for own in plan.values():
        files |= own
    return files
