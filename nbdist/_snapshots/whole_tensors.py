"""Converts between the ranks' memory and whole tensors in their logical order, as a saved folder holds them.

Elements are only moved, never read, so NumPy can do it for every dtype of torch's.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._protocol.snapshots import Shard
from .._protocol.stored_bytes import Cutout
from .._serialize import shards


class Whole(NamedTuple):
    name: str
    shards: dict[int, Shard]  # by rank. Together they hold each element once

    @property
    def first(self) -> Shard:
        return next(iter(self.shards.values()))

    @property
    def size(self) -> int:
        return math.prod(self.first.shape) * self.first.width


def elements(data: Any, width: int, shape: Sequence[int]) -> Any:
    """A contiguous array over the start of a buffer."""
    import numpy as np

    return np.ndarray(tuple(shape), _dtype(width), data)


def _dtype(width: int) -> str:
    # NumPy copies integers faster than opaque bytes.
    return f"u{width}" if width <= 8 else f"V{width}"


def _in_region(region: Any, width: int, cutout: Cutout) -> Any:
    import numpy as np

    strides = tuple(step * width for step in cutout.strides)
    return np.ndarray(shards.local_shape(cutout.held), _dtype(width), region, cutout.offset * width, strides)


def count(cutout: Cutout) -> int:
    return math.prod(shards.local_shape(cutout.held))


def packed(region: Any, width: int, cutout: Cutout) -> memoryview:
    """The bytes of a shard in their logical order, however they lie in its region."""
    return _bytes_of(_in_region(region, width, cutout).copy(order="C"))


def _bytes_of(array: Any) -> memoryview:
    return memoryview(array.reshape(-1).view("u1"))


def assemble(pieces: Sequence[tuple[Shard, Any]]) -> memoryview:
    """The bytes of the whole tensor, from each of its shards with the bytes of that shard's region."""
    import numpy as np

    first = pieces[0][0]
    whole = np.empty(first.shape, _dtype(first.width))
    for shard, region in pieces:
        if count(shard.cutout):
            target = whole.reshape(-1) if shard.cutout.is_flat else whole
            shards.place(_in_region(region, shard.width, shard.cutout), shard.cutout.held, target)
    return _bytes_of(whole)


def compose(size: int, pieces: Iterable[tuple[Any, Cutout]]) -> memoryview:
    """The bytes of a region, from each whole tensor that it holds a part of. What lies between them is zero."""
    region = memoryview(bytearray(size))
    for whole, cutout in pieces:
        if count(cutout):
            source = whole.reshape(-1) if cutout.is_flat else whole
            shards.cut(source, cutout.held, _in_region(region, whole.itemsize, cutout))
    return region
