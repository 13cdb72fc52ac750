"""Has the ranks of a running cell pause at the same step or report, so that an inspection can look at them."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._pool.pool import Pool
from .._protocol import inspections
from .._protocol import messages as m

_FIRST_PATIENCE, _LAST_PATIENCE = 0.1, 5.0  # seconds for which a rank waits for the others, who may be waiting for it
_TRIES = 4  # to line the ranks up. Those that no collective ties together never are


class Inspection(NamedTuple):
    look: Callable[[str], Any]  # is told where the ranks are
    future: Future[Any]


class PauseCoordinator:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.running: tuple[int, ...] = ()  # the ranks of the cell, while one runs
        self._paused: dict[int, tuple[int, inspections.Paused, float]] = {}
        self._expected = self._serving = False
        self._patience, self._tries = _FIRST_PATIENCE, 0
        pool.listen(
            inspections.Paused, lambda rank, number, at: self._paused.update({rank: (number, at, time.monotonic())})
        )

    def advance(self, waiting: deque[Inspection]) -> None:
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
            places = {rank: (at.kind == inspections.STEP, at.count) for rank, (_, at, _) in self._paused.items()}
            behind = [rank for rank, place in places.items() if place < max(places.values())]
            self._tries += 1
            self._release(behind) if behind and self._tries <= _TRIES else self._serve(waiting.popleft(), bool(behind))
        elif any(time.monotonic() - since > self._patience for _, _, since in self._paused.values()):
            self._patience = min(_LAST_PATIENCE, 2 * self._patience)
            self._release(list(self._paused))

    def _expect(self, inspector: bool) -> None:
        if inspector != self._expected:
            self._expected, self._patience, self._tries = inspector, _FIRST_PATIENCE, 0
            for rank in self._pool.alive():
                self._pool.tell(rank, inspections.Expect(inspector))

    def _serve(self, inspection: Inspection, apart: bool) -> None:
        _, at, _ = next(iter(self._paused.values()))
        self._serving = True
        try:
            if inspection.future.set_running_or_notify_cancel():
                inspection.future.set_result(
                    inspection.look("with the ranks at different steps" if apart else f"at {at.kind} {at.count:,}")
                )
        except (Exception, KeyboardInterrupt) as error:
            inspection.future.set_exception(error)
        finally:
            self._serving = False
            self._expect(False)
            self._release(list(self._paused))

    def _release(self, ranks: list[int]) -> None:
        for rank in ranks:
            self._pool.reply(rank, self._paused.pop(rank)[0], m.Verdict(go=True))
