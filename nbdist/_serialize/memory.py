"""Tensors and NumPy arrays seen alike, as strided views of memory."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import xxhash

from .._compat import torch_values

# From this many bytes an array is mapped instead of copied, and hashed only when it must be.
LARGE = 1 << 20


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), getattr(torch, "Tensor", ()))


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor or an ndarray that is nothing more than its memory."""
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return not value.dtype.hasobject
    return is_tensor(value) and torch_values.is_plain_tensor(value)


class Layout(NamedTuple):
    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int

    @classmethod
    def of(cls, array: Any) -> Layout:
        if is_tensor(array):
            width = array.element_size()
            strides = tuple(step * width for step in array.stride())
            return cls(str(array.device), array.data_ptr(), tuple(array.shape), strides, width)
        return cls("cpu", array.__array_interface__["data"][0], array.shape, array.strides, array.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The first address in use and the one after the last."""
        start, end = self.address, self.address + self.itemsize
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
        import numpy as np

        try:
            return bool(np.shares_memory(self._phantom(), other._phantom(), max_work=10_000))  # type: ignore[arg-type]
        except RuntimeError:  # NumPy gave up
            return True

    def _phantom(self) -> Any:
        return _view(self.address, self.shape, self.strides, f"|V{self.itemsize}")


def _view(address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: str) -> Any:
    import numpy as np

    interface = {"version": 3, "data": (address, True), "shape": shape, "strides": strides, "typestr": dtype}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def clusters(layouts: Sequence[Layout]) -> list[list[int]]:
    """Group the indices of `layouts` whose extents overlap, directly or through others."""
    groups: list[list[int]] = []
    reach = ("", 0)
    for device, (start, end), index in sorted((one.device, one.extent, i) for i, one in enumerate(layouts)):
        if start == end:
            groups.insert(0, [index])
            continue
        if (device, start) < reach:
            groups[-1].append(index)
        else:
            groups.append([index])
        reach = max(reach, (device, end))
    return groups


def read(array: Any, device: str, start: int, end: int) -> memoryview:
    """The bytes between two addresses of the allocation behind `array`, valid while it lives."""
    if start == end:
        return memoryview(b"")
    if device == "cpu":
        return memoryview(_view(start, (end - start,), None, "|u1"))
    storage = array.untyped_storage()
    return memoryview(bytes_of(storage)[start - storage.data_ptr() : end - storage.data_ptr()].cpu().numpy())


def bytes_of(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def compact(array: Any) -> Any:
    """A copy that holds the elements and nothing between them."""
    return array.detach().clone() if is_tensor(array) else array.copy(order="K")


def digest(array: Any) -> int:
    layout = Layout.of(array)
    start, end = layout.extent
    if end - start > layout.nbytes:
        return digest(compact(array))
    return xxhash.xxh3_128_intdigest(read(array, layout.device, start, end))


def sample(array: Any) -> int:
    """A cheap stand-in for `digest`: a few hundred elements, and a tensor's count of in-place operations."""
    per_dimension = max(2, round(256 ** (1 / max(1, sum(length > 1 for length in array.shape)))))
    picked = array[tuple(slice(None, None, max(1, length // per_dimension)) for length in array.shape)]
    return digest(compact(picked)) + (torch_values.version(array) if is_tensor(array) else 0)


def is_backed(array: Any, layout: Layout) -> bool:
    """False for a tensor whose storage was freed under it, as FSDP does."""
    if not is_tensor(array) or not layout.nbytes:
        return True
    storage = array.untyped_storage()
    return bool(layout.extent[1] <= storage.data_ptr() + storage.nbytes())
