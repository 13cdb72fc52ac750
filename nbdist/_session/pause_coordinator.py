"""Has the ranks of a running cell pause after the same optimizer step or report, so that other work can be done."""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .._collectives.groups import Groups
from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol import pauses
from .._resuming import lining_up

# The seconds for which a paused rank waits for the others. They may be waiting for it, in a collective.
_FIRST_PATIENCE = 0.1
_LAST_PATIENCE = 5.0
_PLANNED_PATIENCE = 60.0
_TRIES = 6  # to get the ranks to the same step. Ranks that step at different rates may never be.


class PausedRanks(NamedTuple):
    """All ranks that still run the cell have paused."""

    moments: Mapping[int, m.Moment]
    is_planned: bool
    is_lined_up: bool  # None of the cell's collectives or messages is on its way.

    @property
    def where(self) -> str:
        first, *others = set(self.moments.values())
        return "with the ranks at different steps" if others else f"at {first}"


class _PausedRank(NamedTuple):
    question: int  # the rank goes on when this is answered
    at: pauses.Paused
    since: float

    @property
    def progress(self) -> tuple[bool, int]:
        """Any optimizer step counts as later than any report."""
        return self.at.moment.kind == pauses.STEP, self.at.moment.number


class PauseCoordinator:
    def __init__(self, pool: Pool, groups: Groups) -> None:
        self._pool = pool
        self._groups = groups
        self._paused: dict[int, _PausedRank] = {}
        self._is_wanted = False  # what the ranks were last told
        self._patience = _FIRST_PATIENCE
        self._tries = 0
        pool.listen(pauses.Paused, self._note_paused)

    def _note_paused(self, rank: int, question: int, at: pauses.Paused) -> None:
        self._paused[rank] = _PausedRank(question, at, time.monotonic())

    def advance(self, running: Collection[int], *, is_wanted: bool) -> PausedRanks | None:
        """Work towards a pause of these ranks. Once they are in one, return it. They then wait for `go_on`."""
        planned = [rank for rank, paused in self._paused.items() if paused.at.is_planned]
        self._want(is_wanted and not planned)
        if planned:
            return self._gather_as_planned(running, planned)
        if not is_wanted:
            self.go_on()
        elif self._paused.keys() >= set(running):
            return self._line_up()
        elif self._have_waited(self._patience):
            self._patience = min(_LAST_PATIENCE, 2 * self._patience)
            self._release(list(self._paused))
            self._note_vain_wait()
        return None

    def go_on(self) -> None:
        self._want(False)
        self._release(list(self._paused))

    def _gather_as_planned(self, running: Collection[int], planned: list[int]) -> PausedRanks | None:
        self._release(self._paused.keys() - planned)
        if self._paused.keys() >= set(running):
            return self._describe(is_planned=True)
        if self._have_waited(_PLANNED_PATIENCE):
            moment = self._paused[planned[0]].at.moment
            self._pool.job.note(f"Not all ranks came to {moment} again, so what `--now` had changed there is missing.")
            self.go_on()
        return None

    def _line_up(self) -> PausedRanks | None:
        """Let the ranks that are behind run on, unless that has not helped."""
        furthest = max(paused.progress for paused in self._paused.values())
        behind = {rank for rank, paused in self._paused.items() if paused.progress < furthest}
        behind = behind or self._behind_in_traffic() & self._paused.keys()
        if not behind or self._tries >= _TRIES:
            return self._describe(is_planned=False)
        is_at_step, number = furthest
        self._tries += 1
        self._tell(pauses.Expect(True, from_step=number if is_at_step else 0))
        self._release(behind)
        return None

    def _note_vain_wait(self) -> None:
        """If the ranks that were behind keep failing to catch up, they may pause where they are."""
        if self._tries:
            self._tries += 1
        if self._tries >= _TRIES:
            self._tell(pauses.Expect(True))

    def _behind_in_traffic(self) -> set[int]:
        of_paused = {rank: paused.at.traffic for rank, paused in self._paused.items()}
        return lining_up.behind(dict(self._groups.traffic) | of_paused)

    def _describe(self, *, is_planned: bool) -> PausedRanks:
        for rank, paused in self._paused.items():
            self._groups.note_traffic(rank, paused.at.traffic)
        moments = {rank: paused.at.moment for rank, paused in self._paused.items()}
        return PausedRanks(moments, is_planned, is_lined_up=not self._behind_in_traffic())

    def _have_waited(self, seconds: float) -> bool:
        return any(time.monotonic() - paused.since > seconds for paused in self._paused.values())

    def _want(self, is_wanted: bool) -> None:
        if is_wanted != self._is_wanted:
            self._is_wanted = is_wanted
            self._patience = _FIRST_PATIENCE
            self._tries = 0
            self._tell(pauses.Expect(is_wanted))

    def _tell(self, expected: pauses.Expect) -> None:
        for rank in self._pool.alive():
            self._pool.tell(rank, expected)

    def _release(self, ranks: Collection[int]) -> None:
        for rank in ranks:
            self._pool.reply(rank, self._paused.pop(rank).question, m.Verdict(go=True))
