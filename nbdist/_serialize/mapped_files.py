"""Arrays whose memory is a file's. The receiver maps the same file, and nothing is copied."""

import bisect
import mmap
import os
import socket
import sys
from functools import cache
from typing import Any, NamedTuple

from .._compat.recipes import Recipe


class Backing(NamedTuple):
    path: str
    mode: str  # as NumPy's
    offset: int  # in the file, of the array's first element


def of_ndarray(array: Any) -> Backing | None:
    """Return the file behind an `np.memmap` or a view of one."""
    root = array
    while hasattr(getattr(root, "base", None), "base"):
        root = root.base
    if type(root.base) is not mmap.mmap or not getattr(root, "filename", None) or not os.path.exists(root.filename):
        return None
    start = array.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    mode = root.mode.replace("w+", "r+")  # Opening it with "w+" again would empty the file.
    return Backing(os.fspath(root.filename), mode, root.offset + start)


def of_tensor(tensor: Any) -> Backing | None:
    """Return the file behind a tensor from `torch.from_numpy` or `torch.from_file`. Only Linux can tell it."""
    if not tensor.is_cpu or tensor.untyped_storage().resizable() or not tensor.numel():
        return None
    starts, mappings = _shared_mappings()
    address = tensor.data_ptr()
    index = bisect.bisect(starts, address) - 1
    if index < 0:
        return None
    end, backing = mappings[index]
    if address >= end:
        return None
    return backing._replace(offset=backing.offset + address - starts[index])


@cache
def _shared_mappings() -> tuple[list[int], list[tuple[int, Backing]]]:
    """Return the first address of each file that is mapped as shared, in order, and for each its end and its file."""
    starts = []
    mappings = []
    if sys.platform == "linux":
        with open("/proc/self/maps", errors="surrogateescape") as listing:
            shared = [line.rstrip("\n").split(None, 5) for line in listing if line.split(None, 2)[1].endswith("s")]
        for fields in shared:
            if len(fields) < 6 or not _is_lasting(fields[5]):
                continue
            span, rights, offset, _, _, path = fields
            start, end = (int(edge, 16) for edge in span.split("-"))
            starts.append(start)
            mappings.append((end, Backing(path, "r+" if "w" in rights else "r", int(offset, 16))))
    return starts, mappings


def _is_lasting(path: str) -> bool:
    """Whether the file will still be there for the receiver. Those that torch shares tensors through may not."""
    return os.path.isfile(path) and not path.startswith("/dev/shm/torch_")


def refresh() -> None:
    """Call this before looking at values, whenever the user's code may have run."""
    _shared_mappings.cache_clear()


def reduce(array: Any, backing: Backing, strides: tuple[int, ...]) -> Recipe:
    if type(array).__module__.partition(".")[0] == "numpy":
        return _map, (*backing, array.shape, strides, array.dtype, type(array).__name__ == "memmap")
    return _map_tensor, (*backing, tuple(array.shape), array.stride(), array.dtype)


def _open(path: str, mode: str, offset: int, size: int) -> Any:
    import numpy as np

    if not os.path.isfile(path) or os.path.getsize(path) < offset + size:
        raise FileNotFoundError(
            f"{socket.gethostname()} lacks the file {path} that this array maps, or has a shorter one. "
            "Put it on a shared folder, or send a copy of the array, made with np.array"
        )
    return np.memmap(path, np.uint8, mode, offset, (size,))  # type: ignore[call-overload]


def _map(path: str, mode: str, offset: int, shape: Any, strides: Any, dtype: Any, is_memmap: bool) -> Any:
    import numpy as np

    # With a negative stride, part of the array lies before its first element.
    reaches = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    whole = _open(path, mode, offset - before, sum(map(abs, reaches)) + dtype.itemsize)
    array = np.ndarray.__new__(np.memmap if is_memmap else np.ndarray, shape, dtype, whole, before, strides)
    array.__array_finalize__(whole)  # a memmap takes its file from this
    return array


def _map_tensor(path: str, mode: str, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
    import torch

    count = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    # torch would warn about a read-only buffer, and crash at a write to it.
    raw = torch.from_numpy(_open(path, "c" if mode == "r" else mode, offset, count * dtype.itemsize))
    return raw.view(dtype).as_strided(shape, strides)
