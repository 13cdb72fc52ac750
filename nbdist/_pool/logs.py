"""Each rank's whole text output, on disk."""

import os
from contextlib import suppress
from typing import IO

from .._base.text import last_frame
from .._protocol import spill

TOTAL = 512 << 20  # bytes for one world
MOST = 64 << 20  # and for one rank


class Logs:
    """A log is two files. When the newer is full, it takes the older one's place."""

    def __init__(self, folder: str, size: int) -> None:
        self._folder = folder
        self._file_limit = min(MOST, TOTAL // size) // 2
        self._written: dict[int, int] = {}  # the bytes in each rank's newer file
        self._lost: set[int] = set()  # the ranks whose oldest output has been dropped
        self._gaps: dict[int, str] = {}  # notes about output that could not be written, until they can be themselves

    def add(self, rank: int, text: str) -> None:
        path = _path(self._folder, rank)
        try:
            if self._written.get(rank, 0) >= self._file_limit:
                if os.path.exists(f"{path}.old"):
                    self._lost.add(rank)
                os.replace(path, f"{path}.old")
                self._written[rank] = 0
            with open(path, "ab") as file:
                data = (self._gaps.pop(rank, "") + text).encode(errors="replace")
                self._written[rank] = self._written.get(rank, 0) + file.write(data)
        except OSError as error:  # A full disk must not fail the cell.
            self._gaps[rank] = f"\n[... nbdist {spill.no_room('some output', self._folder, error)} ...]\n"

    def read(self, rank: int) -> str:
        parts = []
        if rank in self._lost:
            parts.append("[... some earlier output is no longer kept ...]\n")
        newer = _path(self._folder, rank)
        for file in filter(None, map(_open, (f"{newer}.old", newer))):
            with file:
                parts.append(file.read())
        return "".join(parts) + self._gaps.get(rank, "")


class LogReader:
    """Follows one rank's log from another process."""

    def __init__(self, folder: str, rank: int) -> None:
        self._path = _path(folder, rank)
        self._file = _open(f"{self._path}.old")
        self._unfinished = ""

    def new_lines(self, *, is_last: bool) -> list[str]:
        """Return the lines that have ended since the last call. With `is_last`, an unfinished one counts too."""
        newest = _open(self._path)  # It is opened first, since the writer may move on while the older one is read.
        more = "" if self._file is None else self._file.read()
        if newest is not None and self._file is not None and os.path.sameopenfile(newest.fileno(), self._file.fileno()):
            newest.close()
        elif newest is not None:
            if self._file is not None:
                self._file.close()
            self._file = newest
            more += newest.read()
        *lines, self._unfinished = (self._unfinished + more).split("\n")
        if is_last and self._unfinished:
            lines.append(self._unfinished)
        return list(map(last_frame, lines))


def _path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"log-{rank}")


def _open(path: str) -> IO[str] | None:
    with suppress(FileNotFoundError):
        return open(path, encoding="utf-8", errors="replace", newline="")
    return None
