"""What is known about a cell while it runs. `Watch` and its parts all work on one of these."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .._collectives.check import CallChecker, DueVerdict
from .._collectives.groups import Groups
from .._pool.pool import Pending, Pool
from .._protocol import messages as m
from .._protocol.traffic import Activity
from . import stalls
from .cell_record import CellRecord
from .deadlocks import Position

NOTICE_AFTER = 1.0  # seconds for which an odd wait may last before anything is said or done about it
_FIRST_PROBE_AFTER = 0.1
_PROBE_AFTER_TROUBLE = 0.002
SentRuns = Mapping[int, Pending[m.Finished | m.Broken]]


class ProbeAnswers(NamedTuple):
    """A rank's last two answers to a probe. What it is doing shows only in the difference between them."""

    before: Activity | None
    latest: Activity

    @property
    def load(self) -> float:
        return stalls.load(self.before, self.latest)

    @property
    def has_issued_more(self) -> bool:
        return self.before is not None and self.before.traffic.issued != self.latest.traffic.issued

    @property
    def has_same_pending(self) -> bool:
        return self.before is not None and self.before.pending == self.latest.pending

    @property
    def is_receiving(self) -> bool:
        return self.before is None or self.before.received != self.latest.received


class RunningCell:
    def __init__(
        self, pool: Pool, groups: Groups, runs: Mapping[int, m.Run], collective_timeout: float, sent: SentRuns
    ) -> None:
        """Send each rank its Run, which starts the cell. Those in `sent` have it from another process."""
        self.pool = pool
        self.groups = groups
        self.serial = next(iter(runs.values())).serial
        self.is_in_pause = next(iter(runs.values())).is_in_pause
        self.record = CellRecord(tuple(runs))
        self.checker = CallChecker()
        self.gpu_waits = stalls.GpuWaits(collective_timeout)
        self.answers: dict[int, ProbeAnswers] = {}
        self.seen_dead: set[int] = set()
        if not sent:
            pool.forget_last_output()
        self.runs = {rank: sent.get(rank) or pool.send(rank, run) for rank, run in runs.items()}
        # Both of these are on the monotonic clock.
        self.last_trouble: float | None = None
        self.next_probe = time.monotonic() + _FIRST_PROBE_AFTER

    def running(self) -> list[int]:
        """Return the ranks that have neither finished the cell nor died."""
        dead = self.pool.dead(self.runs)
        ended = self.record.finished.keys() | dead
        return [rank for rank in self.runs if rank not in ended]

    @property
    def in_trouble(self) -> bool:
        """Whether the cell is sure to fail. From then on, stuck ranks are cut without the usual patience."""
        return self.last_trouble is not None

    def note_trouble(self) -> None:
        """Note that a rank has failed, died, or been cut or interrupted. Probes then come faster for a while."""
        if self.last_trouble is None:
            self.next_probe = time.monotonic() + _PROBE_AFTER_TROUBLE
        self.last_trouble = time.monotonic()

    def note_answer(self, rank: int, activity: Activity, now: float) -> None:
        earlier = self.answers.get(rank)
        self.answers[rank] = ProbeAnswers(before=earlier.latest if earlier else None, latest=activity)
        self.groups.note_traffic(rank, activity.traffic)
        self.gpu_waits.note(rank, activity.pending, now)
        self.record.last_seen[rank] = activity.stack

    def deliver(self, verdicts: list[DueVerdict]) -> None:
        """Answer the ranks that wait for `--check` to allow or refuse their collective."""
        for verdict in verdicts:
            self.pool.reply(verdict.rank, verdict.number, m.Verdict(verdict.go))

    def position(self, rank: int, *, running: bool, answered: bool) -> Position:
        """Sum a rank up for `deadlocks`. `answered` says that it has replied to the latest probe."""
        position = self._position_of_main_thread(rank, running, answered)
        # Nobody should wait on for a thread of a rank that has failed, or of a cell that was stopped.
        if rank in self.record.failures or self.record.stopped is not None:
            return position.without_free_threads()
        return position

    def _position_of_main_thread(self, rank: int, running: bool, answered: bool) -> Position:
        traffic = self.groups.traffic[rank]
        if rank in self.checker.issued:
            traffic = replace(traffic, issued={**traffic.issued, **self.checker.issued[rank]})
        if self._is_out_of_its_groups(rank):
            return Position("broken", replace(traffic, threads=()))
        if not running:
            return Position("over", traffic)
        held_by_check = self.checker.waiting(rank)
        if held_by_check is not None:
            return Position("waiting", traffic, (held_by_check,))
        if not answered:  # Without news, a rank gets the benefit of the doubt.
            return Position("running", traffic)

        answers = self.answers[rank]
        activity = answers.latest
        if stalls.is_waiting(answers.before, activity):
            return Position("waiting", traffic, activity.pending)
        all_threads_wait = bool(traffic.threads) and None not in traffic.threads
        if activity.parked and all_threads_wait:  # The main thread waits for those, and so for what they wait for.
            return Position("waiting", traffic, tuple(filter(None, traffic.threads)), needs_threads=self.in_trouble)
        is_idle = answers.load < stalls.IDLE
        return Position("running", traffic, activity.pending, needs_threads=is_idle and self.in_trouble)

    def _is_out_of_its_groups(self, rank: int) -> bool:
        if self.pool.dead([rank]) or rank in self.record.cut:
            return True
        failure = self.record.failures.get(rank)
        return failure is not None and failure.from_group
