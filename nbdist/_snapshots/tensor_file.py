"""Writes the ranks' tensors into one safetensors file, each whole and under its real name.

The bytes are stored only there. A rank's memory is found again as a stretch of the file or, if it was a shard or was
laid out in another order, is derived from the whole tensors.
"""

import json
import math
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import xxhash

from .._pool.pool import Pool
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Cutout, Place, SavedTensor
from . import restoring, whole_tensors
from .folder import Derivation, FolderWriter, HashedFile, SavedState

_BATCH = 1 << 30  # bytes that lie in the temp folder at a time
_DTYPES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_DTYPES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}


class Whole(NamedTuple):
    name: str
    shards: dict[int, s.Shard]  # by rank. Together they hold each element once

    @property
    def first(self) -> s.Shard:
        return next(iter(self.shards.values()))

    @property
    def size(self) -> int:
        return math.prod(self.first.shape) * self.first.width


def gather(ranks: Sequence[Mapping[str, s.Shard]]) -> tuple[list[Whole], list[dict[str, str]]]:
    """Return the tensors, and for each rank the names under which its own differ from those of a lower rank.

    A tensor that lacks a shard, because a rank has lost it, is left out.
    """
    wholes = []
    renamed: list[dict[str, str]] = [{} for _ in ranks]
    for name in dict.fromkeys(name for shards in ranks for name in shards):
        by_holders: dict[tuple[int, ...], dict[int, s.Shard]] = {}
        for rank, shards in enumerate(ranks):
            if name in shards:
                by_holders.setdefault(shards[name].holders or (rank,), {})[rank] = shards[name]
        names_by_content: dict[object, str] = {}
        for group in by_holders.values():
            distinct = _without_replicas(group)
            if not _is_complete(distinct):
                continue
            content = tuple(shard._replace(holders=()) for shard in distinct.values())
            if content not in names_by_content:
                names_by_content[content] = f"{name}@rank{min(group)}" if names_by_content else name
                wholes.append(Whole(names_by_content[content], distinct))
            if names_by_content[content] != name:
                for rank in group:
                    renamed[rank][name] = names_by_content[content]
    return wholes, renamed


def _without_replicas(group: Mapping[int, s.Shard]) -> dict[int, s.Shard]:
    first_holders = {shard.cutout.held: rank for rank, shard in sorted(group.items(), reverse=True)}
    return {rank: group[rank] for rank in sorted(first_holders.values())}


def _is_complete(shards: Mapping[int, s.Shard]) -> bool:
    kinds = {(shard.dtype, shard.shape) for shard in shards.values()}
    held = sum(whole_tensors.count(shard.cutout) for shard in shards.values())
    return len(kinds) == 1 and held == math.prod(kinds.pop()[1])


def write(pool: Pool, writer: FolderWriter, ranks: Sequence[Mapping[str, s.Shard]], saved: SavedState) -> None:
    """Also enters in `saved` where the tensors are, and which regions they stand for."""
    wholes, saved.renamed = gather(ranks)
    if not wholes:
        return
    wholes.sort(key=lambda whole: -whole.first.width)  # so that each is aligned
    offsets: dict[str, int] = {}
    with writer.file("tensors", "safetensors") as file:
        file.write(_head(wholes))
        for batch in _batches(wholes):
            offsets |= _write_batch(pool, batch, file)
    for whole in wholes:
        place = Place(file.name, offsets[whole.name])
        saved.tensors[whole.name] = SavedTensor(place, whole.first.dtype, whole.first.width, whole.first.shape)
        if _is_verbatim(whole):
            for index, chunk in enumerate(whole.first.region.chunks):
                saved.places[chunk] = place._replace(offset=place.offset + index * s.CHUNK)
    _derive_regions(os.path.join(writer.folder, file.name), ranks, saved)


def _head(wholes: Sequence[Whole]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for whole in wholes:
        entry = {"dtype": "U8", "shape": (whole.size,), "data_offsets": (offset, offset + whole.size)}
        if whole.first.dtype in _DTYPES:
            entry |= {"dtype": _DTYPES[whole.first.dtype], "shape": whole.first.shape}
        header[whole.name] = entry
        offset += whole.size
    head = json.dumps(header).encode()
    head += b" " * (-len(head) % 8)
    return len(head).to_bytes(8, "little") + head


def _batches(wholes: Sequence[Whole]) -> Iterator[list[Whole]]:
    batch: list[Whole] = []
    size = 0
    for whole in wholes:
        batch.append(whole)
        size += whole.size
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    yield batch


def _write_batch(pool: Pool, batch: Sequence[Whole], file: HashedFile) -> dict[str, int]:
    """Return each tensor's offset."""
    regions: dict[int, dict[s.Region, None]] = {}
    for whole in batch:
        for rank, shard in whole.shards.items():
            regions.setdefault(rank, {})[shard.region] = None
    offsets = {}
    with ExitStack() as exports:
        data: dict[s.Region, Any] = {}
        for rank, own in regions.items():
            data |= exports.enter_context(restoring.exported_regions(pool, rank, list(own)))
        for whole in batch:
            pool.job.check()
            offsets[whole.name] = file.size
            if _is_verbatim(whole):
                file.write(data[whole.first.region])
            elif whole.size:
                assembled = whole_tensors.assemble([(shard, data[shard.region]) for shard in whole.shards.values()])
                file.write(assembled.reshape(-1).view("u1"))
    return offsets


def _is_verbatim(whole: Whole) -> bool:
    """Whether one region's bytes are the tensor's, in the same order."""
    shard = whole.first
    if len(whole.shards) > 1 or shard.region.size != whole.size or shard.cutout.is_flat:
        return False
    expected = 1
    for length, step in zip(reversed(shard.shape), reversed(shard.cutout.strides), strict=True):
        if length > 1 and step != expected:
            return False
        expected *= length
    return True


def _derive_regions(path: str, ranks: Sequence[Mapping[str, s.Shard]], saved: SavedState) -> None:
    """A region counts as derived only if deriving it gives its very bytes."""
    with open(path, "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    for rank, shards in enumerate(ranks):
        pieces: dict[s.Region, dict[Cutout, str]] = {}
        for name, shard in shards.items():
            saved_name = saved.renamed[rank].get(name, name)
            if saved_name in saved.tensors and saved.tensors[saved_name].shape == shard.shape:
                pieces.setdefault(shard.region, {})[shard.cutout] = saved_name
        for region, names in pieces.items():
            derivation = [(name, cutout) for cutout, name in names.items()]
            if not has_region(saved, region) and _gives(region, derivation, saved, data):
                saved.derived[region.chunks] = derivation


def has_region(saved: SavedState, region: s.Region) -> bool:
    return region.chunks in saved.derived or all(chunk in saved.places for chunk in region.chunks)


def _gives(region: s.Region, derivation: Derivation, saved: SavedState, data: memoryview) -> bool:
    pieces = []
    for name, cutout in derivation:
        tensor = saved.tensors[name]
        pieces.append((whole_tensors.elements(data[tensor.place.offset :], tensor.width, tensor.shape), cutout))
    composed = whole_tensors.compose(region.size, pieces)
    chunks = [xxhash.xxh3_128_intdigest(composed[start : start + s.CHUNK]) for start in range(0, region.size, s.CHUNK)]
    return tuple(chunks) == region.chunks
