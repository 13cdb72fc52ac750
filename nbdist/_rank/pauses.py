"""The places in a cell at which a rank lets the notebook look at its variables."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from .._protocol import inspections
from .._protocol import messages as m
from .._protocol.channel import Caller


class Pauses:
    def __init__(self, caller: Caller) -> None:
        self.serve: Callable[[m.Request[Any]], object] | None = None  # answers the requests that come in a pause
        self._caller = caller
        self._pid = os.getpid()
        self._expected = False  # The notebook wants a pause.
        self._counts: Counter[str] | None = None  # None between cells

    def expect(self, request: inspections.Expect) -> m.Done:
        self._expected = request.inspector
        return m.Done()

    def begin_cell(self) -> None:
        self._counts = Counter()

    def end_cell(self) -> None:
        self._counts = None

    def reach(self, kind: str) -> None:
        """Count a step or a report, and pause at it if the notebook wants that. By the count, all pause at the same."""
        counts = self._counts
        if counts is None or threading.current_thread() is not threading.main_thread():
            return
        counts[kind] += 1
        if self._expected and os.getpid() == self._pid:
            self._counts = None  # What the inspector evaluates may report too, which must not count.
            try:
                self._caller.ask(inspections.Paused(kind, counts[kind]), self.serve)
            finally:
                self._counts = counts
