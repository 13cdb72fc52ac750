"""The memory of tensors and arrays, as regions that are hashed and stored in chunks."""

import bisect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

from .._protocol.snapshots import CHUNK, Region
from .._serialize import device_sums, memory
from . import rank_memory_kinds as kinds

_STRIDE = 1 << 20  # bytes written between the chances to abandon a snapshot
_SAMPLE = 1 << 12  # bytes at the start of a chunk
_WORTH_SAMPLING = 1 << 16

Fill = Callable[[int, Any], None]  # reads the chunk with this index into a buffer


class Buffer:
    """The memory that some tensors or arrays are views of: a tensor's storage, or that of an array's base."""

    def __init__(self, owner: Any) -> None:
        """`owner` is a storage, or an array that is no view of another.

        An array is not kept alive. The survey holds it, and counts references to tell which objects only it holds.
        """
        self.owner = weakref.ref(owner)
        self.region: Region | None = None  # once it has been hashed
        self.storage = None if isinstance(owner, np.ndarray) else owner
        self.is_paged = False
        self._measure()

    def _measure(self) -> None:
        if self.storage is None:
            self.start, self.end = memory.extent(self.owner())
            self.is_cpu = True
        else:
            self.start = self.storage.data_ptr()
            self.end = self.start + self.storage.nbytes()
            self.is_cpu = self.storage.device.type == "cpu"

    @property
    def size(self) -> int:
        return self.end - self.start

    def kind(self, own: torch.device) -> str:
        if self.is_paged:
            return kinds.PAGED
        if self.storage is None:
            return kinds.UNNAMED
        return kinds.of(self.storage, own)

    def contents(self) -> Any:
        """Its bytes: a memoryview that is valid while the owner lives, or else a tensor on the device."""
        if self.is_cpu:
            return memory.writable_at(self.start, self.size)
        return memory.bytes_of(self.storage)

    def can_hold(self, region: Region, *, may_resize: bool) -> bool:
        owner = self.owner()
        if isinstance(owner, np.ndarray) and not owner.flags.writeable:
            return self.region == region
        if region.on_device == self.is_cpu:
            return False
        if self.size == region.size:
            return True
        return may_resize and self.storage is not None and self.storage.resizable()

    def overwrite(self, region: Region, fill: Fill) -> None:
        """Only the chunks that differ are read."""
        present = self.region.chunks if self.region else ()
        if self.storage is not None and self.size != region.size:
            self.storage.resize_(region.size)
            self._measure()
            present = ()
        for index, part in enumerate(_in_chunks(self.contents())):
            if present[index : index + 1] != region.chunks[index : index + 1]:
                _fill_chunk(part, index, fill)
        self.region = region


def new_buffer(region: Region, fill: Fill, device: torch.device) -> Buffer:
    raw = torch.empty(region.size, dtype=torch.uint8, device=device if region.on_device else "cpu")
    buffer = Buffer(raw.untyped_storage())
    buffer.overwrite(region, fill)
    return buffer


def _in_chunks(contents: Any) -> list[Any]:
    return [contents[start : start + CHUNK] for start in range(0, len(contents), CHUNK)]


def _fill_chunk(part: Any, index: int, fill: Fill) -> None:
    if type(part) is memoryview:
        fill(index, part)
        return
    staged = torch.empty_like(part, device="cpu")
    fill(index, memory.writable(staged))
    part.copy_(staged)


class Memory:
    """Finds the one buffer of all the tensors and arrays that share memory, and can write out what it has hashed."""

    def __init__(self, *, for_folder: bool) -> None:
        """`for_folder` has every chunk known by the hash of its bytes, for which they must come to the CPU."""
        self.size = 0
        self.for_folder = for_folder
        self._by_owner: dict[int, Buffer] = {}
        self._buffers: list[Buffer] = []  # these keep the storages alive, so that no id is used twice
        self._lent: list[Buffer] = []  # what NumPy and torch may both see, by address
        self._chunks: dict[int, Any] = {}

    def locate(self, array: Any) -> tuple[Buffer, int]:
        """Its buffer, and the offset in bytes of its first element in that."""
        if memory.is_tensor(array):
            storage = array.untyped_storage()
            buffer = self.buffer_of(storage)
            buffer.is_paged |= kinds.is_paged(array)
            offset = array.storage_offset() * array.element_size()
            if buffer.storage is not storage:
                offset += storage.data_ptr() - buffer.start
            return buffer, offset
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        if memory.is_tensor(base.base):
            buffer = self.buffer_of(base.base.untyped_storage())
        else:
            buffer = self.buffer_of(base)
        if not array.size:
            return buffer, 0
        return buffer, memory.Layout.of(array).address - buffer.start

    def buffer_of(self, owner: Any) -> Buffer:
        if id(owner) in self._by_owner:
            return self._by_owner[id(owner)]
        buffer = Buffer(owner)
        self._buffers.append(buffer)
        if buffer.is_cpu and (buffer.storage is None or not owner.resizable()):
            buffer = self._sharing(buffer)
        self._by_owner[id(owner)] = buffer
        self.size += buffer.size
        return buffer

    def _sharing(self, new: Buffer) -> Buffer:
        """An earlier buffer that contains this one, or else the new one."""
        if not new.size:
            return new
        at = bisect.bisect_right(self._lent, new.start, key=lambda buffer: buffer.start)
        if at and new.end <= self._lent[at - 1].end:
            return self._lent[at - 1]
        self._lent.insert(at, new)
        return new

    def region_of(self, buffer: Buffer) -> Region:
        self.hash_all([buffer])
        assert buffer.region is not None
        return buffer.region

    def hash_all(self, buffers: Iterable[Buffer]) -> None:
        """Give these buffers their regions. Together, they wait for their device only once."""
        unhashed = [buffer for buffer in buffers if buffer.region is None]
        regions = self._regions([buffer.contents() for buffer in unhashed])
        for buffer, region in zip(unhashed, regions, strict=True):
            buffer.region = region

    def samples(self, buffers: Iterable[Buffer]) -> dict[int, int]:
        """Return a hash of the size and first bytes of each large chunk, with that size. See `Weight`."""
        large = [buffer for buffer in buffers if buffer.size >= _WORTH_SAMPLING]
        parts = [part for buffer in large for part in _in_chunks(buffer.contents())]
        hashes = self._hashes([part[:_SAMPLE] for part in parts])
        return {hash((start, len(part))): len(part) for start, part in zip(hashes, parts, strict=True)}

    def describe(self, raw: Any) -> Region:
        """`raw` is a memoryview, or a tensor of bytes on the device."""
        return self._regions([raw])[0]

    def _regions(self, contents: Sequence[Any]) -> list[Region]:
        split = list(map(_in_chunks, contents))
        parts = [part for own in split for part in own]
        hashes = self._hashes(parts)
        self._chunks.update(zip(hashes, parts, strict=True))
        remaining = iter(hashes)
        regions = []
        for raw, own in zip(contents, split, strict=True):
            chunks = tuple(islice(remaining, len(own)))
            regions.append(Region(len(raw), chunks, on_device=type(raw) is not memoryview))
        return regions

    def _is_summed(self, part: Any) -> bool:
        """Whether the part is known by the checksum that its device makes."""
        return type(part) is not memoryview and not self.for_folder

    def _hashes(self, parts: Sequence[Any]) -> list[int]:
        checksums = iter(device_sums.of(list(filter(self._is_summed, parts))))
        hashes = []
        for part in parts:
            if self._is_summed(part):
                hashes.append(next(checksums))
            else:
                with _on_cpu(part) as data:
                    hashes.append(xxhash.xxh3_128_intdigest(data))
        return hashes

    def write(self, chunk: int, file: Any) -> None:
        part = self._chunks[chunk]
        with _on_cpu(part) as data:
            for start in range(0, len(data), _STRIDE):
                file.write(data[start : start + _STRIDE])
            if self._hashes([part if self._is_summed(part) else data]) != [chunk]:
                raise RuntimeError("a thread changed a tensor while it was stored")


@contextmanager
def _on_cpu(part: Any) -> Iterator[memoryview]:
    if type(part) is memoryview:
        yield part
    else:
        staged = part.cpu()
        yield memory.writable(staged)


def tensor_in(buffer: Buffer, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Any:
    """A view, whose offset and strides count its elements."""
    storage = buffer.storage
    if storage is None:
        storage = torch.from_numpy(_as_array(buffer)).untyped_storage()
    size = storage.nbytes()
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    if storage.nbytes() != size:  # FSDP keeps views of storage that it has freed, which `set_` has just grown
        storage.resize_(size)
    return view


def array_in(buffer: Buffer, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    """A view, whose offset and strides count bytes."""
    if 0 in shape or not dtype.itemsize:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _as_array(buffer), offset, strides)


def _as_array(buffer: Buffer) -> Any:
    """Its bytes, in an array that keeps them alive."""
    if buffer.storage is not None:
        return memory.bytes_of(buffer.storage).numpy()
    interface = {"data": (buffer.start, False), "shape": (buffer.size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=buffer.owner()))
