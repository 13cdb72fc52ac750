"""Has the ranks of a running cell pause at the same step or report, so that a visitor can look at them."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol import visits

_FIRST_PATIENCE, _LAST_PATIENCE = 0.1, 5.0  # seconds for which a rank waits for the others, who may be waiting for it
_TRIES = 4  # to line the ranks up. Those that no collective ties together never are


class Visit(NamedTuple):
    look: Callable[[str], Any]  # is told where the ranks are
    future: Future[Any]


class Meeting:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.running: tuple[int, ...] = ()  # the ranks of the cell, while one runs
        self._paused: dict[int, tuple[int, visits.Paused, float]] = {}
        self._expected = self._serving = False
        self._patience, self._tries = _FIRST_PATIENCE, 0
        pool.listen(visits.Paused, lambda rank, number, at: self._paused.update({rank: (number, at, time.monotonic())}))

    def advance(self, waiting: deque[Visit]) -> None:
        """After any news from the ranks."""
        if self._serving:
            return
        while waiting and waiting[0].future.cancelled():
            waiting.popleft()
        pool, busy = self._pool, set(self.running) - self._pool.job.over
        self._expect(bool(waiting and busy and not pool.job.interrupts and not pool.dead()))
        if not self._expected:
            self._release(list(self._paused))
        elif busy <= self._paused.keys():
            places = {rank: (at.kind == visits.STEP, at.count) for rank, (_, at, _) in self._paused.items()}
            behind = [rank for rank, place in places.items() if place < max(places.values())]
            self._tries += 1
            self._release(behind) if behind and self._tries <= _TRIES else self._serve(waiting.popleft(), bool(behind))
        elif any(time.monotonic() - since > self._patience for _, _, since in self._paused.values()):
            self._patience = min(_LAST_PATIENCE, 2 * self._patience)
            self._release(list(self._paused))

    def _expect(self, visitor: bool) -> None:
        if visitor != self._expected:
            self._expected, self._patience, self._tries = visitor, _FIRST_PATIENCE, 0
            for rank in self._pool.alive():
                self._pool.tell(rank, visits.Expect(visitor))

    def _serve(self, visit: Visit, apart: bool) -> None:
        _, at, _ = next(iter(self._paused.values()))
        self._serving = True
        try:
            if visit.future.set_running_or_notify_cancel():
                visit.future.set_result(
                    visit.look("with the ranks at different steps" if apart else f"at {at.kind} {at.count:,}")
                )
        except (Exception, KeyboardInterrupt) as error:
            visit.future.set_exception(error)
        finally:
            self._serving = False
            self._expect(False)
            self._release(list(self._paused))

    def _release(self, ranks: list[int]) -> None:
        for rank in ranks:
            self._pool.reply(rank, self._paused.pop(rank)[0], m.Verdict(go=True))
