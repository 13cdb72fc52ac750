"""The source of each cell, and what tracebacks call it."""

import linecache
import os

from .._compat import ipython

_labels: dict[str, str] = {}


def cell_filename(serial: int) -> str:
    return f"<nbdist-cell-{serial}>"


def first_serial() -> int:
    """Saved state names cells and their classes by serial, so another kernel must not use the same ones."""
    return int.from_bytes(os.urandom(5), "big")


def label(filename: str) -> str | None:
    """None for a file that is no cell."""
    return _labels.get(filename) or ipython.cell_name(filename)


def remember(filename: str, name: str, source: str) -> None:
    _labels[filename] = name
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
