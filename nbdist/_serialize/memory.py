"""Tensors and NumPy arrays seen alike, as strided views of memory."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import xxhash

from .._compat import torch_values
from . import device_sums, mapped_files

# From this many bytes an array is mapped instead of copied, and hashed only when it must be.
LARGE = 1 << 20
_memory_at: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), getattr(torch, "Tensor", ()))


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor or an ndarray that is nothing more than its own memory."""
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return not value.dtype.hasobject and backing(value) is None
    return is_tensor(value) and torch_values.is_plain_tensor(value) and backing(value) is None


def backing(value: Any) -> mapped_files.Backing | None:
    """Return the file that a plain array maps, if that holds just what the array does."""
    if is_tensor(value):
        plain = type(value).__name__ == "Tensor" and not value.requires_grad and torch_values.is_plain_tensor(value)
        return mapped_files.of_tensor(value) if plain else None
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap):
        return None
    if value.base is None or not value.size:
        return None
    found = mapped_files.of_ndarray(value)
    if found is not None and found.mode == "c" and not is_unwritten(Layout.of(value)):
        return None  # It is mapped copy-on-write, and has changes that the file lacks.
    return found


class Layout(NamedTuple):
    """Where an array's elements lie in memory."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    storage: int = 0  # off the CPU, where an address may be a mere handle, only one storage's can be compared

    @classmethod
    def of(cls, array: Any) -> Layout:
        if is_tensor(array):
            width = array.element_size()
            strides = tuple([step * width for step in array.stride()])
            if array.is_cpu:
                return cls("cpu", array.data_ptr(), tuple(array.shape), strides, width)
            storage = array.untyped_storage().data_ptr()
            return cls(str(array.device), array.data_ptr(), tuple(array.shape), strides, width, storage)
        return cls("cpu", array.__array_interface__["data"][0], array.shape, array.strides, array.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The first address in use and the one after the last."""
        start = self.address
        end = self.address + self.itemsize
        for length, step in zip(self.shape, self.strides, strict=True):
            if length == 0:
                return self.address, self.address
            if step < 0:
                start += (length - 1) * step
            else:
                end += (length - 1) * step
        return start, end

    @property
    def dense(self) -> bool:
        """Whether the elements fill their extent exactly, in any order of dimensions."""
        expected = self.itemsize
        for step, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and step != expected:
                return False
            expected *= length
        return True

    def overlaps(self, other: Layout) -> bool:
        """Whether the two share an element. Columns of one matrix do not, although their extents overlap."""
        import numpy as np

        if (self.device, self.storage) != (other.device, other.storage):
            return False
        try:
            return bool(np.shares_memory(self._phantom(), other._phantom(), max_work=10_000))  # type: ignore[arg-type]
        except RuntimeError:  # NumPy gave up
            return True

    def _phantom(self) -> Any:
        """Return an ndarray with this layout, for NumPy to reason about. Its memory must never be read."""
        import numpy as np

        interface = {"data": (self.address, True), "shape": self.shape, "strides": self.strides}
        return np.asarray(
            SimpleNamespace(__array_interface__=interface | {"version": 3, "typestr": f"|V{self.itemsize}"})
        )


def extent(array: Any) -> tuple[int, int]:
    if is_tensor(array) and array.is_contiguous():
        return array.data_ptr(), array.data_ptr() + array.nbytes
    return Layout.of(array).extent


def strides(array: Any) -> tuple[int, ...]:
    """Return the strides that decide which element lies where. That of a dimension of length 1 does not."""
    steps = array.stride() if is_tensor(array) else array.strides
    return tuple([step for step, length in zip(steps, array.shape, strict=True) if length > 1])


def clusters(layouts: Sequence[Layout]) -> list[list[int]]:
    """Group the indices of `layouts` whose extents overlap, directly or through others."""
    groups: list[list[int]] = []
    spaces = [(layout.device, layout.storage) for layout in layouts]
    extents = [layout.extent for layout in layouts]
    reach = (("", 0), 0)  # the address space of the last group, and the address at which that group ends
    for space, (start, end), index in sorted(zip(spaces, extents, count())):
        if start == end:  # An empty array overlaps nothing, and must not become the last group.
            groups.insert(0, [index])
            continue
        if (space, start) < reach:
            groups[-1].append(index)
        else:
            groups.append([index])
        reach = max(reach, (space, end))
    return groups


def clustered_with(candidates: Sequence[Layout], others: Sequence[Layout]) -> list[int]:
    """Return the indices of the `candidates` that fall into one of the `clusters` with any of the `others`."""
    found = []
    for cluster in clusters([*candidates, *others]):
        if max(cluster) >= len(candidates):
            found += [index for index in cluster if index < len(candidates)]
    return found


def read(array: Any, device: str, start: int, end: int) -> memoryview:
    """The bytes between two addresses of the allocation behind `array`, valid while it lives."""
    if start == end:
        return memoryview(b"")
    if device == "cpu":
        return _memory_at(start, end - start, 0x100)  # PyBUF_READ
    storage = array.untyped_storage()
    return memoryview(bytes_of(storage)[start - storage.data_ptr() : end - storage.data_ptr()].cpu().numpy())


def writable(tensor: Any) -> memoryview:
    """A dense CPU tensor's bytes, valid while it lives. After `numpy()` its storage could never be resized."""
    return writable_at(tensor.data_ptr(), tensor.nbytes)


def writable_at(address: int, size: int) -> memoryview:
    if not size:
        return memoryview(bytearray())
    return _memory_at(address, size, 0x200)  # PyBUF_WRITE


def bytes_of(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def compact(array: Any) -> Any:
    """A copy that holds the elements and nothing between them."""
    return array.detach().clone() if is_tensor(array) else array.copy(order="K")


def digest(array: Any) -> int:
    """Hash an array's elements in the order in which they lie in memory."""
    start, end = extent(array)
    if end - start > array.nbytes:
        return digest(compact(array))
    device = str(array.device) if is_on_device(array) else "cpu"
    return xxhash.xxh3_128_intdigest(read(array, device, start, end))


def is_on_device(array: Any) -> bool:
    return is_tensor(array) and not array.is_cpu


def checksum(array: Any) -> int:
    """A `digest` that leaves a device's tensor on it, since copying a large model to the CPU would take seconds."""
    return sums_of(array) if is_on_device(array) else digest(array)


def sums_of(tensor: Any) -> int:
    """Hash a tensor's elements on its own device, in the order in which they lie in memory."""
    if not is_backed(tensor):
        raise ValueError("this tensor's storage has been freed")
    if not Layout.of(tensor).dense:
        tensor = compact(tensor)
    start = tensor.storage_offset() * tensor.element_size()
    return device_sums.of([bytes_of(tensor.untyped_storage())[start : start + tensor.nbytes]])[0]


def is_unwritten(layout: Layout) -> bool:
    """Whether these are still the pages of a file that was mapped copy-on-write. Only Linux tells."""
    import numpy as np

    start, end = layout.extent
    first = start // mmap.PAGESIZE
    last = (end - 1) // mmap.PAGESIZE
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = np.empty(last + 1 - first, np.uint64)
        if layout.device == "cpu" and os.preadv(pagemap.fileno(), [entries.data], 8 * first) == entries.nbytes:
            kinds = entries >> np.uint64(61)  # the bits are: present, swapped, a file's
            return bool(((kinds == 0) | (kinds == 0b101)).all())
    return False


def is_backed(tensor: Any) -> bool:
    """False for a tensor whose storage was freed under it, as FSDP does."""
    length = tensor.numel()
    if not length:
        return True
    if not tensor.is_contiguous():
        length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool((tensor.storage_offset() + length) * tensor.element_size() <= tensor.untyped_storage().nbytes())
