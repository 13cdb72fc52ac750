"""The source of each cell, and what tracebacks call it."""

import linecache
import os

from .._compat import ipython

_labels: dict[str, str] = {}


def cell_filename(serial: int) -> str:
    return f"<nbdist-cell-{serial}>"


def first_serial() -> int:
    """Start at random. Saved state names cells and their classes by serial, so no two kernels may share any."""
    return int.from_bytes(os.urandom(5), "big")


def label(filename: str) -> str | None:
    """Return what the notebook calls the cell with this file name, or None for a file that is no cell."""
    return _labels.get(filename) or ipython.cell_name(filename)


def is_cell(filename: str) -> bool:
    return filename in _labels


def with_labels(text: str) -> str:
    """Replace the cells' file names by what the notebook calls those cells."""
    for filename, name in _labels.items():
        if name:
            text = text.replace(filename, name)
    return text


def remember(filename: str, name: str, source: str) -> None:
    _labels[filename] = name
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
