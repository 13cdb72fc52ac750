"""Follows one cell until every rank has finished it or died.

`Watch` owns the loop and the probes. What it learns goes into a `RunningCell`, on which its parts then act.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from .._collectives.check import CallChecker
from .._collectives.groups import Groups
from .._environment.options import Options
from .._pool.pool import Pending, Pool
from .._protocol import messages as m
from .._protocol import progress
from .._protocol.traffic import Activity
from . import crashes
from .cell_record import CellRecord
from .intruders import IntruderCheck
from .live_status import LiveStatus
from .running_cell import RunningCell, SentRuns
from .stopping import Stopper, StopStage
from .unblocking import Unblocker

PROBE_PERIOD = 0.25  # seconds; it is doubled while every rank gets through collectives
HURRIED_PERIOD = 0.02
_HURRY_FOR = 1.0  # seconds after the last trouble
_RANKS_PER_PERIOD = 32  # A larger world is probed less often, in proportion.


class Watch:
    def __init__(
        self,
        pool: Pool,
        groups: Groups,
        runs: Mapping[int, m.Run],
        timeout: float | None,
        options: Options,
        sent: SentRuns,
    ) -> None:
        self._pool = pool
        self._groups = groups
        self._cell = RunningCell(pool, groups, runs, options.collective_timeout, sent)
        self.record = self._cell.record
        self._stopper = Stopper(self._cell, timeout)
        self._intruders = IntruderCheck(self._cell, self._stopper, options.isolation)
        self._unblocker = Unblocker(self._cell, self._stopper)
        self._status = LiveStatus(self._cell)
        self._probes: dict[int, Pending[Activity]] = {}  # A rank has at most one probe under way.

    def run(self, between_polls: Callable[["Watch"], None] = lambda _: None) -> CellRecord:
        cell = self._cell
        with self._pool.listening(m.Intent, self._check_call):
            while self._collect():
                self._intruders.check_if_due(time.monotonic())
                self._stopper.advance(time.monotonic())
                between_polls(self)
                now = time.monotonic()
                if now >= cell.next_probe:
                    self._probe(now)
                wake_at = min(cell.next_probe, self._stopper.times_out_at)
                self._pool.poll(wake_at - now)
        self.record.mismatch = self.record.mismatch or cell.checker.mismatch
        return self.record

    def running(self) -> list[int]:
        return self._cell.running()

    @property
    def is_calm(self) -> bool:
        """Whether the cell runs on, with nothing wrong and nobody stopping it."""
        return bool(self.running()) and not self._cell.in_trouble and self._stopper.stage is StopStage.RUNNING

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The ranks do other work for a while, so all that was seen of their waits becomes outdated."""
        cell = self._cell
        try:
            yield
        finally:
            while self._probes:
                self._pool.forget(self._probes.popitem()[1])
            cell.answers.clear()
            cell.checker = CallChecker()
            cell.next_probe = 0.0

    def _collect(self) -> bool:
        """Take in the ranks that have finished or died. Return whether any is still running."""
        cell = self._cell
        for rank in cell.running():
            reply = cell.runs[rank].reply
            if reply is not None:
                self._take_reply(rank, reply)
        for rank in set(self._pool.dead()) - cell.seen_dead:
            cell.seen_dead.add(rank)
            cell.note_trouble()
            self._pool.job.set_state(rank, "failed", "crashed")
        return bool(cell.running())

    def _take_reply(self, rank: int, reply: m.Finished | m.Broken | m.Failure) -> None:
        pool = self._pool
        if isinstance(reply, m.Failure):  # Our own code failed, so the rank's state is unknown.
            pool.job.note(f"nbdist failed on rank {rank}:\n{reply.traceback}")
            pool.kill(rank, "after an internal error")
            return
        # Output travels apart from the reply, and may be behind it. This is called again once more has come.
        if not pool.processes[rank].has_shown_all(self._cell.serial):
            return
        if isinstance(reply, m.Finished):
            self._note_finished(rank, reply)
        elif rank not in self.record.failures:
            self.record.failures[rank] = pool.failure(rank, reply.failure)
            pool.kill(rank, crashes.BROKEN_DEVICE)

    def _note_finished(self, rank: int, finished: m.Finished) -> None:
        self.record.finished[rank] = finished
        self._groups.note_traffic(rank, finished.traffic)
        self._probes.pop(rank, None)
        self._cell.checker.refuse([rank])
        if finished.failure is not None:
            self.record.failures[rank] = self._pool.failure(rank, finished.failure)
            self._cell.note_trouble()
        self._pool.job.set_state(rank, self._final_phase(rank), memory=finished.memory)

    def _final_phase(self, rank: int) -> progress.Phase:
        if rank not in self.record.failures:
            return "done"
        return "failed" if self.record.is_cause(rank) else "stopped"

    def _check_call(self, rank: int, number: int, intent: m.Intent) -> None:
        """Under `--check`, a rank announces each collective, and waits for a verdict."""
        cell = self._cell
        cell.deliver(cell.checker.hear(rank, number, intent))
        if cell.checker.mismatch is not None:
            cell.note_trouble()

    def _probe(self, now: float) -> None:
        """Act on the answers to the last round of probes, and send the next round.

        Nothing here waits for an answer, since a rank whose native code holds the GIL may never give one.
        """
        cell = self._cell
        running = cell.running()
        answered = self._take_answers(running, now)
        positions = {
            rank: cell.position(rank, running=rank in running, answered=rank in answered)
            for rank in self._pool.processes
        }
        self._status.show_waits(positions, [rank for rank in running if rank in answered])
        self._status.show_errors()
        self._unblocker.free_stuck_ranks(positions, running, answered, now)
        self._send_probes(running)
        cell.next_probe = now + self._probe_period(running, answered, now)

    def _take_answers(self, running: list[int], now: float) -> set[int]:
        """Return the running ranks that have answered from inside this cell."""
        answered = set()
        for rank, probe in list(self._probes.items()):
            activity = probe.reply
            if activity is None:
                continue
            del self._probes[rank]
            if not isinstance(activity, Activity):
                continue
            if rank not in running:
                self._groups.note_traffic(rank, activity.traffic)
            elif activity.request == self._cell.runs[rank].number:  # Otherwise it has not begun the cell yet.
                answered.add(rank)
                self._cell.note_answer(rank, activity, now)
        return answered

    def _send_probes(self, running: list[int]) -> None:
        """A rank that has finished is probed too if it has threads, since those may still issue collectives."""
        of_interest = {*running, *self._groups.with_threads()}.intersection(self._pool.alive())
        for rank in of_interest - self._probes.keys():
            brief = rank in running and not self._cell.in_trouble
            self._probes[rank] = self._pool.send(rank, m.Probe(brief=brief))

    def _probe_period(self, running: list[int], answered: set[int], now: float) -> float:
        cell = self._cell
        if cell.last_trouble is not None and now - cell.last_trouble < _HURRY_FOR:
            period = HURRIED_PERIOD
        elif all(rank in answered and cell.answers[rank].has_issued_more for rank in running):
            period = 2 * PROBE_PERIOD
        else:
            period = PROBE_PERIOD
        return period * max(1, len(running) / _RANKS_PER_PERIOD)
