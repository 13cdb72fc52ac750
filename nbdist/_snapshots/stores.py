"""The chunks that lie in one node's folder of snapshots."""

from collections.abc import Container, Iterable, Mapping
from itertools import count

from .._base import sources
from .._protocol.snapshots import CHUNK
from .._protocol.stored_bytes import Place

_ALONE = 1 << 20  # a smaller chunk shares its file, which stays as long as any chunk in it is needed
_FEW_FILES = 8  # so many small files that are not needed may wait, to be removed together
_numbers = count(sources.first_serial())  # A named world's store is written by one process after another.

Files = dict[str, dict[int, int]]  # each with its chunks' sizes, in order


class Store:
    def __init__(self) -> None:
        self.places: dict[int, Place] = {}
        self._files: Files = {}
        self._sizes: dict[str, int] = {}
        self._begun: Files = {}  # the files that ranks were told to write, and may have written in part
        self.garbage: dict[str, int] = {}  # the files that are still to be removed, with their sizes

    def plan(self, chunks: Mapping[int, Mapping[int, int]]) -> dict[int, Files]:
        """By rank, the files to write so that all these chunks are here. Ranks with the same ones share the work."""
        holders: dict[int, list[int]] = {}
        for rank, own in chunks.items():
            for chunk in own.keys() - self.places.keys():
                holders.setdefault(chunk, []).append(rank)
        plan: dict[int, Files] = {}
        packs: dict[int, tuple[dict[int, int], int]] = {}  # by rank, its file of small chunks and the bytes in that
        for turn, (chunk, ranks) in enumerate(holders.items()):
            size = chunks[ranks[0]][chunk]
            rank = ranks[turn % len(ranks) if size >= _ALONE else 0]
            file, filled = packs.get(rank, ({}, CHUNK))
            if size >= _ALONE or filled >= CHUNK:
                file = {}
                filled = 0
                plan.setdefault(rank, {})[str(next(_numbers))] = file
            file[chunk] = size
            if size < _ALONE:
                packs[rank] = file, filled + size
        return plan

    def begin(self, files: Files) -> None:
        """Note that ranks are about to write these files. None of them counts until `conclude`."""
        self._begun |= files

    def conclude(self, complete: Container[str]) -> None:
        """Of the files that were begun, take in the `complete` ones. The others are garbage."""
        for name, chunks in self._begun.items():
            if name in complete:
                self._add(name, chunks)
            else:
                self.garbage[name] = sum(chunks.values())
        self._begun = {}

    def _add(self, name: str, chunks: dict[int, int]) -> None:
        offset = 0
        for chunk, size in chunks.items():
            self.places[chunk] = Place(name, offset)
            offset += size
        self._files[name] = chunks
        self._sizes[name] = offset

    def files_of(self, chunks: Iterable[int]) -> frozenset[str]:
        return frozenset(place.file for place in map(self.places.get, chunks) if place)

    def size(self, names: Iterable[str]) -> int:
        return sum(map(self._sizes.__getitem__, names))

    def keep_only(self, names: frozenset[str]) -> None:
        """Take all other files for garbage."""
        self.conclude(complete=())
        for name in self._files.keys() - names:
            for chunk in self._files.pop(name):
                del self.places[chunk]
            self.garbage[name] = self._sizes.pop(name)

    def must_prune(self, room: int) -> bool:
        """Whether the garbage must go now, if the store may take `room` bytes.

        Removing it costs a round trip, for which the next cell may be waiting. So a little is left while it fits.
        """
        garbage = sum(self.garbage.values())
        if garbage + sum(self._sizes.values()) > room:
            return True
        return garbage > _ALONE or len(self.garbage) > _FEW_FILES
