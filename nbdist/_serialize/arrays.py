"""The arrays of one pickle, laid out so that what shared memory still does and nothing unused travels.

A pickle names each array by its index in a table. The table places every array in a block. A block is
bytes that travel, or the memory of an array that the receiver got earlier.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from . import memory
from .memory import Layout


class ArrayPlace(NamedTuple):
    """Where one array lies in a block. The offset and the strides are in bytes."""

    block: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    tensor: bool


class MemoryBlock(NamedTuple):
    on_device: bool
    trainable: bool
    lender: int | None  # the token of the receiver's array whose memory this is


class Table(NamedTuple):
    blocks: list[MemoryBlock]
    places: list[ArrayPlace]
    earlier: dict[int, ArrayPlace]  # by token, where the receiver's arrays lie in these blocks


class LayoutChanged(Exception):
    """The receiver's array with this token no longer has the layout that it arrived with."""


def lay_out(arrays: Sequence[Any], earlier: Mapping[int, Any]) -> tuple[Table, list[memoryview], list[Any]]:
    """Return the table, a buffer for each block, and the copies that must outlive those buffers.

    Pickling each array alone would unshare a slice from its base, and pickling each one's whole storage would send a
    dataset along with one row of it. So arrays that overlap share one block, which spans just what they use.
    `earlier` has, by token, the arrays of which the receiver has copies. If one spans a whole block, it lends its
    memory, and no bytes travel.
    """
    members = [*arrays, *earlier.values()]
    tokens = dict(enumerate(earlier, start=len(arrays)))  # of the earlier arrays, by their index among the members
    layouts = list(map(Layout.of, members))
    blocks: list[MemoryBlock] = []
    buffers: list[memoryview] = []
    places: dict[int, ArrayPlace] = {}
    for group in _groups(layouts):
        new = [index for index in group if index not in tokens]
        if not new:
            continue
        first = group[0]
        if len(group) == 1 and _wasteful(group, layouts):
            members[first] = memory.compact(members[first])
            layouts[first] = Layout.of(members[first])
        start, end = _extent(group, layouts)
        widest = max((layouts[index] for index in group), key=lambda layout: layout.itemsize)
        if any(memory.is_tensor(members[index]) for index in group):  # A tensor's offset counts whole elements.
            start -= (start - widest.address) % widest.itemsize

        lender = None
        for index in group:
            layout = layouts[index]
            places[index] = ArrayPlace(
                block=len(blocks),
                offset=layout.address - start,
                shape=layout.shape,
                strides=layout.strides,
                dtype=members[index].dtype,
                tensor=memory.is_tensor(members[index]),
            )
            if lender is None and index in tokens and _fills(layout, start, end):
                lender = tokens[index]
        trainable = any(getattr(arrays[index], "requires_grad", False) for index in new)
        blocks.append(MemoryBlock(on_device=widest.device != "cpu", trainable=trainable, lender=lender))
        if lender is None:
            buffers.append(memory.read(members[first], widest.device, start, end))
        else:
            buffers.append(memoryview(b""))

    new_places = [places[index] for index in range(len(arrays))]
    earlier_places = {token: places[index] for index, token in tokens.items() if index in places}
    return Table(blocks, new_places, earlier_places), buffers, members


def _groups(layouts: list[Layout]) -> list[list[int]]:
    """Return the indices of the arrays in each block."""
    return [group for cluster in memory.clusters(layouts) for group in _sharers(cluster, layouts)]


def _fills(layout: Layout, start: int, end: int) -> bool:
    return layout.dense and layout.extent == (start, end)


def _extent(group: list[int], layouts: list[Layout]) -> tuple[int, int]:
    starts, ends = zip(*(layouts[i].extent for i in group), strict=True)
    return min(starts), max(ends)


def _wasteful(group: list[int], layouts: list[Layout]) -> bool:
    """Whether keeping the strides would mostly send the gaps between elements, as for a column of a matrix."""
    start, end = _extent(group, layouts)
    return end - start > 2 * sum(layouts[i].nbytes for i in group) + (1 << 16)


def _sharers(cluster: list[int], layouts: list[Layout]) -> list[list[int]]:
    """Split arrays that interleave without sharing an element, where that saves much."""
    if not 1 < len(cluster) <= 32 or not _wasteful(cluster, layouts):
        return [cluster]
    if any(layouts[a].overlaps(layouts[b]) for a, b in combinations(cluster, 2)):
        return [cluster]
    return [[index] for index in cluster]


class Unpacker:
    """Builds the arrays of a table."""

    def __init__(self, table: Table, buffers: list[memoryview], device: str, resolve: Callable[[int], Any]) -> None:
        """`resolve` gives the receiver's array for a token."""
        self._table = table
        self._buffers = buffers
        self._device = device
        self._resolve = resolve
        self._storages: dict[int, Any] = {}
        self._with_tensors = {place.block for place in (*table.places, *table.earlier.values()) if place.tensor}

    def array(self, index: int) -> Any:
        return self._build(self._table.places[index])

    def reseat(self) -> None:
        """Move the receiver's earlier tensors, with their present values, into the blocks that contain them."""
        for token, place in self._table.earlier.items():
            if place.tensor and self._table.blocks[place.block].lender is None:
                old = self._resolve(token)
                new = self._build(place)
                if (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device):
                    overwrite(new, old)
                    old.data = new

    def _build(self, place: ArrayPlace) -> Any:
        import numpy as np

        if place.block not in self._storages:
            self._storages[place.block] = self._storage(place.block)
        storage, start = self._storages[place.block]
        if place.tensor:
            import torch

            width = place.dtype.itemsize
            steps = [step // width for step in place.strides]
            with torch.inference_mode(False):
                empty = torch.empty(0, dtype=place.dtype, device=storage.device)
                return empty.set_(storage, (start + place.offset) // width, place.shape, steps)
        if 0 in place.shape or not place.dtype.itemsize:
            return np.empty(place.shape, place.dtype)
        if place.block in self._with_tensors:
            storage = memory.bytes_of(storage).numpy()
        return np.ndarray(place.shape, place.dtype, storage, start + place.offset, place.strides)

    def _storage(self, index: int) -> tuple[Any, int]:
        """A block's memory, as a torch storage if it holds a tensor, and the block's offset in that."""
        import numpy as np

        block = self._table.blocks[index]
        buffer = self._buffers[index]
        data: Any = np.frombuffer(buffer, np.uint8) if block.lender is None else self._lent(block.lender)
        if memory.is_tensor(data):
            return data.untyped_storage(), data.storage_offset() * data.element_size()
        # A mapping cannot be resized, which FSDP does to parameters, and a small array should not pin a large file.
        copy = block.lender is None and (block.trainable or buffer.nbytes < memory.LARGE)
        if index not in self._with_tensors:
            return (data.copy() if copy else data), 0
        import torch

        tensor = torch.from_numpy(data).to(self._device if block.on_device else "cpu", copy=copy)
        return tensor.untyped_storage(), 0

    def _lent(self, token: int) -> Any:
        """Return the memory of an earlier array, after checking that it still lies as the sender takes it to."""
        lender = self._resolve(token)
        place = self._table.earlier[token]
        layout = Layout.of(lender)
        expected = self._device if self._table.blocks[place.block].on_device else "cpu"
        found = (layout.shape, layout.strides, lender.dtype, layout.device.partition(":")[0])
        if found != (place.shape, place.strides, place.dtype, expected.partition(":")[0]):
            raise LayoutChanged(token)
        return lender if place.tensor else lender.ravel(order="K").view("u1")


def overwrite(target: Any, source: Any) -> None:
    """Copy between arrays of one shape, even into a broadcast or read-only one."""
    # Along a broadcast dimension all elements are one, and torch refuses to write it more than once.
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in Layout.of(target).strides)
    if memory.is_tensor(target):
        target.detach()[once].copy_(source.detach()[once])
        return
    writeable = target.flags.writeable
    target.flags.writeable = True
    target[(*once, ...)] = source[(*once, ...)]
    target.flags.writeable = writeable
