"""The cells that made the ranks' present state, as `export`, `--replay` and a saved folder list them."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .._protocol.course import PositionSummary
from .._resuming import stopped_source
from .._snapshots.points import Step
from .._tools.export import LeftOut
from .requests import CellRequest, Code


class _Undone(NamedTuple):
    """What an undo took out of the history, and a redo puts back."""

    requests: list[CellRequest]
    left_out: list[LeftOut]


class CellHistory:
    def __init__(self) -> None:
        self.requests: list[CellRequest] = []  # the runs that succeeded, or were stopped at a safe point
        self.left_out: list[LeftOut] = []  # what else has changed the ranks, and cannot be run again
        self._undone: list[_Undone] = []
        self._loaded_lines: list[tuple[float, str, str]] = []  # the time of the load, a cell's label, and a line

    def note_success(self, request: CellRequest) -> None:
        if not isinstance(request.task, Code):
            self.left_out.append(LeftOut(request.label, request.time, "came through the Python API"))
        elif request.is_remainder:
            self.left_out.append(LeftOut(request.label, request.time, "was resumed from a state that other work made"))
        elif request.task.python.strip():
            self.requests.append(request.for_history())

    def note_stop(self, request: CellRequest, position: PositionSummary) -> None:
        """A cell that was stopped at a safe point counts as one whose loop ended there."""
        assert isinstance(request.task, Code)
        python = stopped_source.as_far_as(request.task.python, position.loop, position.iterations)
        self.note_success(replace(request, task=replace(request.task, python=python)))

    def cells(self) -> list[CellRequest]:
        """Return one request for each cell. One that was resumed stands where its first run did."""
        latest = {min([request.time, *request.earlier_runs]): request for request in self.requests}
        return [replace(latest[first], time=first) for first in sorted(latest)]

    def omissions(self) -> list[LeftOut]:
        """Return what is left out, except for the runs that a resume has made good."""
        completed = {began for request in self.requests for began in request.earlier_runs}
        return [entry for entry in self.left_out if entry.time not in completed]

    def note_partial_run(self, request: CellRequest, error: BaseException) -> None:
        how = "was interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        self.left_out.append(LeftOut(request.label, request.time, f"{how} after it had run in part"))

    def note_load(self, path: str, lines: Iterable[tuple[str, str]] | None) -> None:
        """`lines` are the label and source of each line that the folder recorded, or None if they do not apply."""
        if lines is not None:
            self._loaded_lines = [(time.monotonic(), *line) for line in lines]
        self.left_out.append(LeftOut(f"the load of {path}", time.monotonic(), "is no cell"))

    def note_attach(self, name: str) -> None:
        self.left_out.append(
            LeftOut(f"the work of {name} before it was attached", time.monotonic(), "is not known here")
        )

    def undo(self, steps: Iterable[Step]) -> None:
        """Remove the first of these steps, with all that came after it."""
        since = min(step.time for step in steps)
        later_requests = [request for request in self.requests if request.time >= since]
        later_left_out = [entry for entry in self.left_out if entry.time >= since]
        self.requests = [request for request in self.requests if request.time < since]
        self.left_out = [entry for entry in self.left_out if entry.time < since]
        self._undone.append(_Undone(later_requests, later_left_out))

    def redo(self) -> None:
        undone = self._undone.pop()
        self.requests = sorted([*self.requests, *undone.requests], key=lambda request: request.time)
        self.left_out += undone.left_out

    def forget_undone(self) -> None:
        self._undone = []

    def sources(self) -> list[tuple[str, str]]:
        """Return the label and source of each cell that succeeded, and of the lines that a loaded folder recorded."""
        timed = list(self._loaded_lines)
        for request in self.cells():
            if isinstance(request.task, Code):
                timed.append((request.time, request.label, request.task.python))
        timed.sort(key=lambda cell: cell[0])
        return [(label, python) for _, label, python in timed]
