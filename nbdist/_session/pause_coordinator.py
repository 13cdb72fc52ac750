"""Has the ranks of a running cell pause at the same step or report, so that an inspection can look at them."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._pool.pool import Pool
from .._protocol import inspections
from .._protocol import messages as m

_log = logging.getLogger(__name__)

# The seconds for which a paused rank waits for the others. They may be waiting for it, in a collective.
_FIRST_PATIENCE = 0.1
_LAST_PATIENCE = 5.0
_TRIES = 4  # to get the ranks to the same step. Ranks that no collective ties together may never be


class Inspection(NamedTuple):
    look: Callable[[str], Any]  # it gets words that say where the ranks have paused
    future: Future[Any]


class _PausedRank(NamedTuple):
    question: int  # the rank goes on when this is answered
    at: inspections.Paused
    since: float

    @property
    def position(self) -> tuple[bool, int]:
        """How far the rank has come. Any optimizer step counts as later than any report."""
        return self.at.kind == inspections.STEP, self.at.count


class PauseCoordinator:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.running: tuple[int, ...] = ()  # the ranks of the cell, while one runs
        self._paused: dict[int, _PausedRank] = {}
        self._is_pause_wanted = False  # what the ranks were last told
        self._is_serving = False  # an inspection polls the ranks too, which calls `advance` again
        self._patience = _FIRST_PATIENCE
        self._tries = 0
        pool.listen(inspections.Paused, self._note_paused)

    def _note_paused(self, rank: int, question: int, at: inspections.Paused) -> None:
        self._paused[rank] = _PausedRank(question, at, time.monotonic())

    def advance(self, waiting: deque[Inspection]) -> None:
        """Work towards a pause of all ranks for the first waiting inspection. Call this after any news from them."""
        if self._is_serving:
            return
        while waiting and waiting[0].future.cancelled():
            waiting.popleft()
        busy = set(self.running) - self._pool.job.over
        self._want_pause(bool(waiting and busy) and self._is_cell_healthy())
        if not self._is_pause_wanted:
            self._release(list(self._paused))
        elif busy <= self._paused.keys():
            self._line_up_or_serve(waiting)
        elif any(time.monotonic() - paused.since > self._patience for paused in self._paused.values()):
            self._patience = min(_LAST_PATIENCE, 2 * self._patience)
            self._release(list(self._paused))

    def _is_cell_healthy(self) -> bool:
        return not self._pool.job.interrupts and not self._pool.dead()

    def _want_pause(self, is_wanted: bool) -> None:
        if is_wanted == self._is_pause_wanted:
            return
        self._is_pause_wanted = is_wanted
        self._patience = _FIRST_PATIENCE
        self._tries = 0
        for rank in self._pool.alive():
            self._pool.tell(rank, inspections.Expect(is_wanted))

    def _line_up_or_serve(self, waiting: deque[Inspection]) -> None:
        """All ranks have paused. Let those that are behind run on to their next pause, unless that has not helped."""
        furthest = max(paused.position for paused in self._paused.values())
        behind = [rank for rank, paused in self._paused.items() if paused.position < furthest]
        self._tries += 1
        if behind and self._tries <= _TRIES:
            self._release(behind)
        else:
            self._serve(waiting.popleft(), are_apart=bool(behind))

    def _serve(self, inspection: Inspection, *, are_apart: bool) -> None:
        if are_apart:
            where = "with the ranks at different steps"
        else:
            at = next(iter(self._paused.values())).at
            where = f"at {at.kind} {at.count:,}"
        self._is_serving = True
        try:
            if inspection.future.set_running_or_notify_cancel():
                inspection.future.set_result(inspection.look(where))
        except (Exception, KeyboardInterrupt) as error:
            _log.debug("An inspection of the paused ranks ended with %s.", type(error).__name__)
            inspection.future.set_exception(error)
        finally:
            self._is_serving = False
            self._want_pause(False)
            self._release(list(self._paused))

    def _release(self, ranks: list[int]) -> None:
        for rank in ranks:
            self._pool.reply(rank, self._paused.pop(rank).question, m.Verdict(go=True))
