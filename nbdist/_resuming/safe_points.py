"""Has a running cell pause now and then, so that a snapshot or a save can be made.

Each rank pauses at its next chance. One that another is already waiting for is sent on to the chance after that, and
all are sent on if they do not come together soon. So no rank is ever held for long, whatever the loops look like.

All the time for which any rank waits counts as the cost. The next pause comes when that is `SHARE` of the time since.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple, Protocol

from .._base import sources
from .._collectives.groups import Groups
from .._pool.pool import Pending, Pool
from .._protocol import messages as m
from .._protocol.course import PositionSummary
from .._protocol.safe_points import Offer, WantPause
from .._protocol.traffic import Traffic
from . import lining_up

_log = logging.getLogger(__name__)
SHARE = 0.01
SHORTEST_PERIOD = 3.0  # seconds
# The seconds for which a paused rank waits for the others. They double whenever that was not enough.
_FIRST_PATIENCE = 0.05
_URGENT_PATIENCE = 1.0
_LAST_PATIENCE = 60.0
_REMINDER = 1.0  # seconds; a rank forgets what it was told before its cell began
_numbers = count(sources.first_serial())


class Pause(NamedTuple):
    """All ranks of the cell wait at places that fit together."""

    where: str
    position: PositionSummary | None
    is_in_loop: bool
    allowance: float  # the seconds that a snapshot may take


class Client(Protocol):
    """Whoever has work for a pause."""

    def is_urgent(self) -> bool:
        """Whether a pause is wanted whatever it costs."""

    def wants_snapshots(self) -> bool: ...

    def use(self, pause: Pause) -> float:
        """Do the work. If that would exceed the allowance, leave it, and return the seconds that it would take."""


class _Waiting(NamedTuple):
    question: int
    offer: Offer


class SafePoints:
    def __init__(self, pool: Pool, groups: Groups, client: Client) -> None:
        self._pool = pool
        self._groups = groups
        self._client = client
        self._ranks: tuple[int, ...] = ()  # those of the cell, while one runs
        self._is_serving = False  # The work polls the ranks too, which calls `advance` again.
        self._waiting: dict[int, _Waiting] = {}
        self._looks: dict[int, Pending[Traffic]] = {}  # at the ranks that have not paused yet
        self._wanted = WantPause(0)  # what the ranks were last told
        self._is_owed = False  # The next safe point is used whatever it costs.
        self._patience = _FIRST_PATIENCE
        self._held_since: float | None = None
        self._saving_since = 0.0  # The time since then earns the allowance.
        self._due = math.inf
        self._urgent_due = 0.0  # Even urgent work leaves alone, for a while, ranks that did not come together.
        self._told_at = 0.0
        pool.listen(Offer, self._note_offer)

    def begin_cell(self, ranks: tuple[int, ...], *, at_once: bool) -> int:
        """With `at_once`, the cell pauses at its first safe point. Return the number of that pause, or else 0."""
        self._ranks = ranks
        self._is_owed = at_once
        self._wanted = WantPause(next(_numbers) if at_once else 0)
        self._patience = _FIRST_PATIENCE
        self._saving_since = time.monotonic()
        self._due = self._saving_since + SHORTEST_PERIOD
        self._urgent_due = 0.0
        return self._wanted.number

    def end_cell(self) -> None:
        self._ranks = ()
        self._waiting = {}
        self._held_since = None
        self._forget_looks()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The ranks do other work for a while, and forget what they were told."""
        self._call_off()
        self._is_serving = True
        try:
            yield
        finally:
            self._is_serving = False
        if self._is_owed:
            self._tell(WantPause(next(_numbers)))

    def insist(self) -> None:
        """Call this while `suspended`."""
        self._is_owed = True

    def _note_offer(self, rank: int, question: int, offer: Offer) -> None:
        if offer.number and offer.number == self._wanted.number:
            self._waiting[rank] = _Waiting(question, offer)
            self._held_since = self._held_since or time.monotonic()
        else:
            self._pool.reply(rank, question, m.Verdict(go=True))

    def advance(self) -> None:
        """Call this after any news from the ranks."""
        if self._is_serving or not self._ranks:
            return
        job = self._pool.job
        if job.interrupts or job.over or self._pool.dead():
            self._call_off()
            return
        now = time.monotonic()
        is_due = now >= self._due and self._client.wants_snapshots()
        is_urgent = now >= self._urgent_due and self._client.is_urgent()
        was_told_lately = self._wanted.between_steps and now - self._told_at < _REMINDER
        if (is_due or is_urgent) and not was_told_lately:
            self._tell(WantPause(self._wanted.number or next(_numbers), between_steps=True))
        if self._held_since is not None:
            self._line_up(self._held_since)

    def _line_up(self, held_since: float) -> None:
        behind = lining_up.behind(self._traffic())
        if len(self._waiting) == len(self._ranks) and not behind:
            self._serve(held_since)
            return
        is_urgent = self._is_owed or self._client.is_urgent()
        patience = max(self._patience, _URGENT_PATIENCE) if is_urgent else self._patience
        if time.monotonic() - held_since > patience:
            _log.debug("The ranks did not come together within %.2f s.", patience)
            self._patience = min(2 * patience, _LAST_PATIENCE)
            self._is_owed = False
            self._call_off()
            self._plan_next(time.monotonic() - held_since)
            self._urgent_due = time.monotonic() + 10 * patience
            return
        self._release(lambda rank: rank in behind)
        for rank in set(self._ranks) - self._waiting.keys() - self._looks.keys():
            self._looks[rank] = self._pool.send(rank, self._wanted)

    def _traffic(self) -> dict[int, Traffic]:
        """What each rank is known to have issued. A running one may be further by now."""
        traffic = dict(self._groups.traffic)
        for rank, look in list(self._looks.items()):
            if look.reply is not None:
                del self._looks[rank]
            if isinstance(look.reply, Traffic):
                traffic[rank] = look.reply
        return traffic | {rank: waiting.offer.traffic for rank, waiting in self._waiting.items()}

    def _serve(self, held_since: float) -> None:
        offers = [self._waiting[rank].offer for rank in self._ranks]
        position = _common_position(offers)
        allowance = math.inf if self._is_owed else SHARE * (time.monotonic() - self._saving_since)
        pause = Pause(offers[0].where, position, offers[0].is_in_loop, allowance)

        self._is_serving = True
        try:
            needed = self._client.use(pause)
        finally:
            self._is_serving = False
            self._is_owed = False
            self._call_off()
        self._plan_next(time.monotonic() - held_since)
        if needed:
            self._due = max(self._due, self._saving_since + needed / SHARE)
            return
        self._saving_since = time.monotonic()
        if position is None and pause.is_in_loop:  # Otherwise the rarer safe points would never get their turn.
            self._tell(WantPause(next(_numbers)))

    def _plan_next(self, cost: float) -> None:
        self._due = max(self._due, time.monotonic() + max(cost / SHARE, SHORTEST_PERIOD))

    def _call_off(self) -> None:
        if self._wanted.number:
            self._tell(WantPause(0))
        self._release(lambda rank: True)
        self._held_since = None
        self._forget_looks()

    def _tell(self, wanted: WantPause) -> None:
        self._wanted = wanted
        self._told_at = time.monotonic()
        for rank in set(self._ranks).intersection(self._pool.alive()):
            self._pool.tell(rank, wanted)

    def _release(self, is_chosen: Callable[[int], bool]) -> None:
        for rank in list(filter(is_chosen, self._waiting)):
            self._pool.reply(rank, self._waiting.pop(rank).question, m.Verdict(go=True))

    def _forget_looks(self) -> None:
        while self._looks:
            self._pool.forget(self._looks.popitem()[1])


def _common_position(offers: list[Offer]) -> PositionSummary | None:
    positions = [offer.position for offer in offers if offer.position is not None]
    if len(positions) < len(offers):
        return None
    doubts = dict.fromkeys(doubt for position in positions for doubt in position.doubts)
    return positions[0]._replace(doubts=tuple(doubts), is_exact=all(position.is_exact for position in positions))
