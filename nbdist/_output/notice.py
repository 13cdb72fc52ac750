"""Says what a cell is waiting for, while it does."""

import sys
import time

from . import tables, views
from .cell_outputs import CellOutputs

_AFTER = 0.3  # seconds


class Notice:
    def __init__(self) -> None:
        self._due = time.monotonic() + _AFTER
        self._said = ""
        self._outputs: CellOutputs | None = None

    def say(self, awaited: str | None, advice: str = "") -> None:
        """Show what is awaited, or take the notice back if that is None."""
        words = f"Waiting for {awaited}. An interrupt ends only this wait. {advice}".strip() if awaited else ""
        if words == self._said or (words and time.monotonic() < self._due):
            return
        self._said = words
        if views.in_notebook():
            self._outputs = self._outputs or CellOutputs()
            self._outputs.put("notice", tables.bundle([words]) if words else {})
        elif words:
            print(words, file=sys.stderr)
