"""Writes each shard to its own place in a file of whole tensors, so that no process needs the other shards.

A shard lies in the file as *runs* of bytes: one if the tensor is split by rows, and one for each row if by columns.
Ranks and the notebook write with the same function.
"""

import heapq
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, groupby, pairwise, product

import xxhash

from .._compat import torch_values
from .._protocol.saved_files import FilePiece
from .._protocol.snapshots import CHUNK, Region, Shard
from .._protocol.stored_bytes import Cutout
from .._serialize import shards
from . import whole_tensors

_SHORTEST_RUN = 1024  # bytes, below which a system call for each run costs more than putting the tensor together
_BLOCK = 256 << 10  # bytes that are read at a time, few enough to stay in the CPU's cache while they are hashed

Blocks = Iterator[memoryview]  # Each block is valid only until the next is asked for.
Read = Callable[[Region, int, int], Blocks]  # It gives a region's bytes from a start to a stop.


def as_bytes(region: Region) -> Shard:
    """Describe a region as a whole tensor of bytes."""
    shape = (region.size,)
    return Shard("uint8", 1, shape, (), region, Cutout(torch_values.all_of(shape), False, 0, (1,)))


def size(shard: Shard) -> int:
    return whole_tensors.count(shard.cutout) * shard.width


def is_dense(shard: Shard) -> bool:
    """Whether the shard's elements follow each other in its region, in their logical order."""
    lengths = shards.local_shape(shard.cutout.held)
    expected = 1
    for length, step in zip(reversed(lengths), reversed(shard.cutout.strides), strict=True):
        if length > 1 and step != expected:
            return False
        expected *= length
    return (shard.cutout.offset + expected) * shard.width <= shard.region.size


def _whole_shape(shard: Shard) -> tuple[int, ...]:
    if shard.cutout.is_flat:
        return (math.prod(shard.shape),)
    return shard.shape


def _last_split(shard: Shard) -> int | None:
    """Return the last dimension of which the shard has only a part."""
    whole = torch_values.all_of(_whole_shape(shard))
    split = [dim for dim, stretches in enumerate(shard.cutout.held) if stretches != whole[dim]]
    return max(split, default=None)


def count_runs(shard: Shard) -> int:
    dim = _last_split(shard)
    if dim is None:
        return 1
    held = shard.cutout.held
    return math.prod(shards.local_shape(held[:dim])) * len(held[dim])


def runs(shard: Shard) -> Iterator[tuple[int, int]]:
    """Yield the offset in the whole tensor and the length of each run, in bytes, in the shard's logical order."""
    dim = _last_split(shard)
    if dim is None:
        yield 0, size(shard)
        return
    shape = _whole_shape(shard)
    held = shard.cutout.held
    steps = [math.prod(shape[axis + 1 :]) * shard.width for axis in range(len(shape))]
    outer_offsets = []
    for axis in range(dim):
        indices = chain.from_iterable(range(*stretch) for stretch in held[axis])
        outer_offsets.append([index * steps[axis] for index in indices])
    for offsets in product(*outer_offsets):
        for start, stop in held[dim]:
            yield sum(offsets) + start * steps[dim], (stop - start) * steps[dim]


def is_scattered(shard: Shard) -> bool:
    """Whether its runs are too short, or out of order, so that the tensor is better put together in memory first."""
    if any(list(stretches) != sorted(stretches) for stretches in shard.cutout.held):
        return True
    count = count_runs(shard)
    return count > 1 and size(shard) < count * _SHORTEST_RUN


def fill_region(region: Region, own: Iterable[Shard]) -> bool:
    """Whether these shards are all of the region, each byte once."""
    stretches = []
    for shard in own:
        if not is_dense(shard):
            return False
        start = shard.cutout.offset * shard.width
        stretches.append((start, start + size(shard)))
    bounded = [(0, 0), *sorted(stretches), (region.size, region.size)]
    return all(first[1] == second[0] for first, second in pairwise(bounded))


def write(pieces: Iterable[tuple[FilePiece, Blocks]]) -> list[int]:
    """Write the pieces through to the disk, each from its bytes in logical order. Return the hash of each."""
    digests = []
    for path, own in groupby(pieces, key=lambda pair: pair[0].path):
        # If the file were open for reading too, NFS would write back whole pages, over other machines' bytes.
        descriptor = os.open(path, os.O_WRONLY)
        try:
            digests += [_write_piece(descriptor, piece, blocks) for piece, blocks in own]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return digests


def _write_piece(descriptor: int, piece: FilePiece, blocks: Blocks) -> int:
    hasher = xxhash.xxh3_128()
    block = memoryview(b"")
    for offset, length in runs(piece.shard):
        position = piece.offset + offset
        stop = position + length
        while position < stop:
            if not block:
                block = next(blocks)
                hasher.update(block)
            written = os.pwrite(descriptor, block[: min(stop - position, CHUNK)], position)
            block = block[written:]
            position += written
    return hasher.intdigest()


def in_logical_order(shard: Shard, read: Read) -> Blocks:
    """Nothing is read until the first block is asked for."""
    if is_dense(shard):
        start = shard.cutout.offset * shard.width
        yield from read(shard.region, start, start + size(shard))
    else:
        yield _reordered(shard, read)


def _reordered(shard: Shard, read: Read) -> memoryview:
    cutout = shard.cutout
    start = cutout.offset * shard.width
    lengths = shards.local_shape(cutout.held)
    last = sum((length - 1) * step for length, step in zip(lengths, cutout.strides, strict=True))
    stop = min(start + (last + 1) * shard.width, shard.region.size)
    spanned = bytearray()
    for block in read(shard.region, start, stop):
        spanned += block
    return whole_tensors.packed(spanned, shard.width, cutout._replace(offset=0))


def read_back(path: str, head: bytes, digests: Mapping[FilePiece, int], check: Callable[[], None]) -> str | None:
    """Return the hash of a file, or None unless it holds the head and then just these pieces.

    A hash of whatever is there would not do. If a file system had lost one machine's writes, that hash would vouch for
    the damage. `check` is called now and then, and may raise.
    """
    whole = xxhash.xxh3_128(head)
    hashers = [xxhash.xxh3_128() for _ in digests]
    buffer = memoryview(bytearray(_BLOCK))
    with open(path, "rb") as file:
        if file.read(len(head)) != head:
            return None
        for _, left, index in heapq.merge(*(_runs_in_file(piece, index) for index, piece in enumerate(digests))):
            while left:
                check()
                block = buffer[: file.readinto(buffer[:left])]
                if not block:
                    return None
                whole.update(block)
                hashers[index].update(block)
                left -= len(block)
        if file.read(1):
            return None
    if [hasher.intdigest() for hasher in hashers] != list(digests.values()):
        return None
    return whole.hexdigest()


def _runs_in_file(piece: FilePiece, index: int) -> Iterator[tuple[int, int, int]]:
    for offset, length in runs(piece.shard):
        yield piece.offset + offset, length, index
