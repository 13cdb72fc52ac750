"""Each rank's whole text output, on disk."""

import os
from contextlib import suppress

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

    def _path(self, rank: int) -> str:
        return os.path.join(self._folder, f"log-{rank}")

    def add(self, rank: int, text: str) -> None:
        path = self._path(rank)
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
        for path in (f"{self._path(rank)}.old", self._path(rank)):
            with suppress(FileNotFoundError), open(path, encoding="utf-8", errors="replace", newline="") as file:
                parts.append(file.read())
        return "".join(parts) + self._gaps.get(rank, "")
