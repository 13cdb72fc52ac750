"""The memory of tensors and arrays, as regions that are hashed and stored in chunks."""

import bisect
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from .._protocol.snapshots import CHUNK, Region
from .._serialize import memory

_STRIDE = 1 << 20  # bytes written between the chances to abandon a snapshot


class Span(NamedTuple):
    """A region while it is in use."""

    start: int
    end: int
    owner: str
    number: int


class Memory:
    """Each stretch of memory belongs to the first record that holds it."""

    def __init__(self) -> None:
        self.held: dict[str, list[Any]] = {}  # by record, a tensor of bytes for each region
        self._storages: dict[int, tuple[Any, Span]] = {}
        self._lent: list[Span] = []  # what NumPy and torch may both see, by address
        self._chunks: dict[int, Any] = {}

    def locate(self, array: Any, owner: str) -> tuple[Span, int]:
        """Its region, and where its first element is in that."""
        if memory.is_tensor(array):
            storage = array.untyped_storage()
            if id(storage) not in self._storages:
                lent = array.is_cpu and not storage.resizable()
                self._storages[id(storage)] = storage, self._add(memory.bytes_of(storage), owner, lent)
            span = self._storages[id(storage)][1]
            return span, storage.data_ptr() - span.start + array.storage_offset() * array.element_size()
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        if memory.is_tensor(base.base):
            span = self.locate(base.base, owner)[0]
        else:
            start, end = memory.extent(base)
            window = np.asarray(_Window(base, start, end))
            span = self._add(
                torch.from_numpy(window) if end > start else torch.empty(0, dtype=torch.uint8), owner, True
            )
        return span, memory.Layout.of(array).address - span.start if array.size else 0

    def _add(self, raw: Any, owner: str, lent: bool) -> Span:
        own = self.held.setdefault(owner, [])
        span = Span(raw.data_ptr(), raw.data_ptr() + len(raw), owner, len(own))
        if lent and len(raw):
            at = bisect.bisect_left(self._lent, (span.end,))
            if at and (other := self._lent[at - 1]).end > span.start:
                if other.start <= span.start and span.end <= other.end:
                    return other
                raise pickle.PicklingError("it shares part of its memory with an older array")
            self._lent.insert(at, span)
        own.append(raw)
        return span

    def forget(self, owner: str) -> None:
        if self.held.pop(owner, None):
            self._storages = {key: pair for key, pair in self._storages.items() if pair[1].owner != owner}
            self._lent = [span for span in self._lent if span.owner != owner]

    def describe(self, raw: Any) -> Region:
        """`raw` is a tensor of bytes or a memoryview."""
        chunks = []
        for start in range(0, len(raw), CHUNK):
            part = raw if len(raw) <= CHUNK else raw[start : start + CHUNK]
            chunks.append(_with_bytes(part, xxhash.xxh3_128_intdigest))
            self._chunks[chunks[-1]] = part
        return Region(len(raw), tuple(chunks), memory.is_tensor(raw) and not raw.is_cpu)

    def write(self, chunk: int, file: Any) -> None:
        def put(data: memoryview) -> None:
            for start in range(0, len(data), _STRIDE):
                file.write(data[start : start + _STRIDE])
            if xxhash.xxh3_128_intdigest(data) != chunk:
                raise RuntimeError("a thread changed a tensor while it was stored")

        _with_bytes(self._chunks[chunk], put)


class _Window:
    """Shows NumPy the bytes that an array spans, and keeps it alive."""

    def __init__(self, array: Any, start: int, end: int) -> None:
        self._array = array
        self.__array_interface__ = {"data": (start, False), "shape": (end - start,), "typestr": "|u1", "version": 3}


def _with_bytes(part: Any, use: Callable[[memoryview], Any]) -> Any:
    if not memory.is_tensor(part):
        return use(part)
    part = part.cpu()
    return use(memory.read(part, "cpu", part.data_ptr(), part.data_ptr() + len(part)))


def load(region: Region, fill: Callable[[int, Any], None], device: torch.device) -> Any:
    """A tensor of bytes. `fill(chunk, buffer)` reads one."""
    with torch.inference_mode(False):
        raw = torch.empty(region.size, dtype=torch.uint8, device=device if region.on_device else "cpu")
    for part, chunk in zip(_parts(raw), region.chunks, strict=True):
        staged = part if part.is_cpu else torch.empty_like(part, device="cpu")
        fill(chunk, memory.writable(staged))
        if staged is not part:
            part.copy_(staged)
    return raw


def _parts(raw: Any) -> Iterator[Any]:
    return (raw[start : start + CHUNK] for start in range(0, len(raw), CHUNK))


def tensor_in(raw: Any, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=raw.device).set_(raw.untyped_storage(), offset, shape, strides)
