"""Keeps the view of a running cell current: who waits for whom, and the errors of ranks that have failed so far."""

import time
from collections.abc import Mapping

from .._base import text
from .._protocol import progress
from . import crashes, deadlocks, error_messages
from .deadlocks import Position
from .running_cell import RunningCell

SHOW_AFTER = 0.3  # seconds; a cell that ends sooner after an error just raises it


class LiveStatus:
    def __init__(self, cell: RunningCell) -> None:
        self._cell = cell
        self._errors_shown: set[int] = set()

    def show_waits(self, positions: Mapping[int, Position], answered: list[int]) -> None:
        for rank in answered:
            detail = self._describe_wait(rank, positions)
            memory = self._cell.answers[rank].latest.memory
            self._cell.pool.job.set_state(rank, "waiting" if detail else "running", detail, memory)

    def _describe_wait(self, rank: int, positions: Mapping[int, Position]) -> str:
        """Return nothing for a passing wait, or a healthy training loop's status would flicker."""
        position = positions[rank]
        is_lasting = self._cell.answers[rank].has_same_pending or self._cell.in_trouble
        if position.state != "waiting" or not is_lasting:
            return ""
        need = deadlocks.need(rank, position.pending[0], positions)
        if not need.ranks:
            return ""
        return f"in {need.wait.name} for {text.who(need.ranks)}"

    def show_errors(self) -> None:
        """Show, once each, the errors and deaths of ranks that the others have outlasted."""
        cell = self._cell
        cutoff = time.time() - SHOW_AFTER
        for rank in (cell.seen_dead | cell.record.failures.keys()) - self._errors_shown:
            report = self._report(rank, cutoff)
            if report is not None:
                self._errors_shown.add(rank)
                cell.pool.job.sink(rank, progress.Raised(report))

    def _report(self, rank: int, cutoff: float) -> str | None:
        """Describe the rank's own error, or else its death, if that came before `cutoff`."""
        record = self._cell.record
        failure = record.failures.get(rank)
        if failure is not None and record.is_cause(rank) and failure.time < cutoff:
            return error_messages.traceback(failure)
        process = self._cell.pool.processes[rank]
        if process.died is not None and process.died < cutoff:
            details = crashes.details(process, record.last_seen.get(rank))
            return "\n".join([crashes.headline(rank, process), *details])
        return None
