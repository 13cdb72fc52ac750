"""Writes the ranks' tensors into safetensors files, each whole and under its real name.

The bytes are stored only there. A rank's memory is found again as a stretch of a file or, if it was a shard or was
laid out in another order, is derived from the whole tensors.
"""

import json
import math
import mmap
import os
from collections.abc import Mapping, Sequence

import xxhash

from .._protocol import snapshots as s
from .._protocol.stored_bytes import Cutout, Place, SavedTensor
from . import file_pieces, whole_tensors
from .file_writing import FileWriting, PlannedFile
from .folder import Derivation, SavedState
from .whole_tensors import Whole

_DTYPES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_DTYPES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}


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


def write(writing: FileWriting, ranks: Sequence[Mapping[str, s.Shard]], saved: SavedState) -> None:
    """Also enters in `saved` where the tensors are, and which regions they stand for."""
    wholes, saved.renamed = gather(ranks)
    if not wholes:
        return
    wholes.sort(key=lambda whole: -whole.first.width)  # so that each is aligned
    files = [PlannedFile("tensors", "safetensors", _head(own), own) for own in writing.divide(wholes)]
    for file, name in zip(files, writing.write(files), strict=True):
        for whole, offset in zip(file.wholes, file.offsets(), strict=False):
            first = whole.first
            saved.tensors[whole.name] = SavedTensor(Place(name, offset), first.dtype, first.width, first.shape)
            for shard in filter(_is_one_stretch, whole.shards.values()):
                [(start, _)] = file_pieces.runs(shard)
                saved.note_stretch(shard.region, Place(name, offset + start))
    _derive_regions(writing.folder, ranks, wholes, saved)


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


def _is_one_stretch(shard: s.Shard) -> bool:
    """Whether the shard's region lies in the file just as it does in memory."""
    if not file_pieces.size(shard):
        return False
    return file_pieces.count_runs(shard) == 1 and file_pieces.fill_region(shard.region, [shard])


def _derive_regions(
    folder: str, ranks: Sequence[Mapping[str, s.Shard]], wholes: Sequence[Whole], saved: SavedState
) -> None:
    """A region counts as derived only if deriving it gives its very bytes.

    That is certain if it holds nothing but shards that were written from it. Otherwise it is tried out.
    """
    written = {(whole.name, shard.region, shard.cutout) for whole in wholes for shard in whole.shards.values()}
    for rank, shards in enumerate(ranks):
        pieces: dict[s.Region, dict[Cutout, tuple[str, s.Shard]]] = {}
        for name, shard in shards.items():
            saved_name = saved.renamed[rank].get(name, name)
            if saved_name in saved.tensors and saved.tensors[saved_name].shape == shard.shape:
                pieces.setdefault(shard.region, {})[shard.cutout] = saved_name, shard
        for region, own in pieces.items():
            if has_region(saved, region):
                continue
            derivation = [(name, shard.cutout) for name, shard in own.values()]
            sources = [shard for name, shard in own.values() if file_pieces.size(shard)]
            are_written = all((name, region, cutout) in written for name, cutout in derivation)
            is_certain = are_written and file_pieces.fill_region(region, sources)
            if is_certain or _gives(region, derivation, saved, folder):
                saved.derived[region.chunks] = derivation


def has_region(saved: SavedState, region: s.Region) -> bool:
    return region.chunks in saved.derived or all(chunk in saved.places for chunk in region.chunks)


def _gives(region: s.Region, derivation: Derivation, saved: SavedState, folder: str) -> bool:
    pieces = []
    for name, cutout in derivation:
        tensor = saved.tensors[name]
        with open(os.path.join(folder, tensor.place.file), "rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        pieces.append((whole_tensors.elements(data[tensor.place.offset :], tensor.width, tensor.shape), cutout))
    composed = whole_tensors.compose(region.size, pieces)
    chunks = [xxhash.xxh3_128_intdigest(composed[start : start + s.CHUNK]) for start in range(0, region.size, s.CHUNK)]
    return tuple(chunks) == region.chunks
