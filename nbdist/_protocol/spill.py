"""Bytes on their way to another process: in the message if small, else in a temp file mapped copy-on-write."""

import ctypes
import glob
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from .._base import text
from .._base.errors import TransferError

ALIGNMENT = 64

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@dataclass(frozen=True)
class Parcel:
    """Some buffers. Whoever asked for a parcel discards it once every reader has opened it."""

    sizes: tuple[int, ...]
    inline: tuple[bytes, ...] = ()
    path: str | None = None

    def open(self) -> list[memoryview]:
        """Return writable buffers that belong to the caller alone, and outlive the file."""
        if self.path is None:
            return [memoryview(bytearray(part)) for part in self.inline]
        return _split(_map(self.path), self.sizes)

    def discard(self) -> None:
        if self.path is not None:
            with suppress(FileNotFoundError):
                os.unlink(self.path)


@dataclass(frozen=True)
class Spill:
    """Where a world's large values go, and from what size."""

    folder: str
    shared_memory: str | None
    threshold: int

    def pack(self, buffers: Sequence[memoryview]) -> Parcel:
        sizes = tuple(buffer.nbytes for buffer in buffers)
        total = sum(sizes)
        if total <= self.threshold:
            return Parcel(sizes, inline=tuple(map(bytes, buffers)))
        with suppress(OSError):
            folder = self.place(total)
            if folder != self.folder:  # Should shared memory fail, the disk is tried next.
                return Parcel(sizes, path=_write(folder, buffers))
        try:
            return Parcel(sizes, path=_write(self.folder, buffers))
        except OSError as error:
            raise TransferError(no_room(text.size(total), self.folder, error)) from None

    def place(self, total: int) -> str:
        """Choose the folder for a file of this many bytes."""
        if self.shared_memory is None:
            return self.folder
        # DataLoader workers die of a bus error when shared memory fills up, so half is left to them.
        usage = shutil.disk_usage(self.shared_memory)
        return self.shared_memory if usage.free - total > usage.total // 2 else self.folder


IN_MEMORY = Spill("", None, sys.maxsize)


class Intake:
    """Another machine's spill file as it comes in. What the disk cannot take stays in memory."""

    def __init__(self, spill: Spill, total: int) -> None:
        self._path: str | None = None
        self._written = 0
        self._rest = bytearray()  # all that came after the first write that failed
        with suppress(OSError):
            descriptor, self._path = tempfile.mkstemp(dir=spill.place(total), prefix="copy-")
            os.close(descriptor)

    def add(self, data: bytes) -> None:
        taken = 0
        if self._path is not None and not self._rest:
            with suppress(OSError), open(self._path, "r+b", buffering=0) as file:
                file.seek(self._written)
                taken = file.write(data)
        self._written += taken
        self._rest += data[taken:]

    def parcel(self, sizes: tuple[int, ...]) -> Parcel:
        if not self._rest:
            return Parcel(sizes, path=self._path)
        if self._path is not None:
            if self._written:
                with suppress(OSError):  # The file is gone only if its ranks are, so nobody will open the parcel.
                    self._rest[:0] = _map(self._path)
            self.discard()
        return Parcel(sizes, inline=tuple(map(bytes, _split(memoryview(self._rest), sizes))))

    def discard(self) -> None:
        Parcel((), path=self._path).discard()
        self._path = None


def no_room(what: str, folder: str, error: OSError) -> str:
    """Explain a failed write to `folder`, which is a world's own folder inside the temp folder."""
    return (
        f"cannot write {what} to the temp folder {os.path.dirname(folder)}: "
        f"{error.strerror}. Free some space there, or set TMPDIR before Python starts."
    )


def lack_of_room(what: str, folder: str) -> str | None:
    """Try a write, and explain it if it fails. When torch's own write fails, it tells neither cause nor folder."""
    try:
        os.unlink(_write(folder, [memoryview(bytes(1 << 16))]))
    except OSError as error:
        return no_room(what, folder, error)
    return None


def remove_all(folders: Iterable[str], pattern: str = "spill-*") -> None:
    for folder in folders:
        for path in glob.glob(os.path.join(glob.escape(folder), pattern)):
            with suppress(FileNotFoundError):
                os.unlink(path)


def _split(whole: memoryview, sizes: tuple[int, ...]) -> list[memoryview]:
    parts = []
    offset = 0
    for size in sizes:
        parts.append(whole[offset : offset + size])
        offset += size + -size % ALIGNMENT
    return parts


def _write(folder: str, buffers: Sequence[memoryview]) -> str:
    # write() reports a full disk; storing through a mapping would end in a bus error.
    descriptor, path = tempfile.mkstemp(dir=folder, prefix="spill-")
    try:
        with open(descriptor, "wb", buffering=1 << 18) as file:
            for buffer in buffers:
                file.write(buffer)
                file.write(bytes(-buffer.nbytes % ALIGNMENT))
    except BaseException:
        os.unlink(path)
        raise
    return path


def _map(path: str) -> memoryview:
    # The mmap module would keep a descriptor open for as long as any tensor from this file lives.
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    region = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(region, _libc.munmap, address, size).atexit = False
    return memoryview(region).cast("B")
