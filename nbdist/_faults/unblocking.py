"""Frees the ranks that would otherwise wait for ever.

`deadlocks` says who is stuck according to one round of answers. But the ranks do not answer at the same instant, so
one round can show a deadlock that never was. This module therefore decides how long a suspect must stay as it is before
it is cut, and deals with the waits that `deadlocks` cannot judge or that a cut does not end.
"""

import logging
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from .._base.stacks import Stack
from .._protocol import messages as m
from .._protocol.traffic import Lane, Mismatch
from . import deadlocks, error_messages, stalls
from .deadlocks import Need, Position
from .running_cell import NOTICE_AFTER, RunningCell
from .stopping import Stopper, StopStage

_log = logging.getLogger(__name__)

# These are in seconds.
DEADLOCK_AFTER = 0.5  # The same ranks must be stuck in the same places for this long.
SILENCE_AFTER = 2.0  # Or, with no cause to be seen, all must be waiting and using no CPU for this long.
REMOTE_SILENCE_AFTER = 8.0  # A network may stall, and recover.
CUT_GRACE = 10.0  # A rank that is still blocked this long after a cut is killed.
_ALL_SUSPECTS_WITHIN = 1.0  # For this long the first suspects wait for the rest, so that one error can name them all.
_BRACE_WITHIN = 2.0  # A rank that holds the GIL cannot answer, but it cannot begin a step either.

_SILENT_LOAD = 0.05  # of a core


class _Suspicion(NamedTuple):
    appearance: object  # If this changes, the rank has moved, and the suspicion starts over.
    since: float


class Unblocker:
    def __init__(self, cell: RunningCell, stopper: Stopper) -> None:
        self._cell = cell
        self._stopper = stopper
        self._suspicions: dict[int, _Suspicion] = {}
        self._blocked_after_cut_since: dict[int, float] = {}
        self._orphaned_since: dict[int, float] = {}
        self._left_to_threads_since: float | None = None

    def free_stuck_ranks(
        self, positions: Mapping[int, Position], running: list[int], answered: set[int], now: float
    ) -> None:
        """Call this after each round of probes."""
        self._cut_gpu_waits(positions, running, now)
        self._cut_deadlocks(positions, running, now)
        self._keep_cutting(running, now)
        self._interrupt_orphans(answered, now)

    def _cut_gpu_waits(self, positions: Mapping[int, Position], running: list[int], now: float) -> None:
        """NCCL heeds neither its timeout nor an interrupt, so both are enforced from here."""
        record = self._cell.record
        gpu_waits = self._cell.gpu_waits
        stopped_for = self._stopper.seconds_since_interrupt()
        is_forced = self._stopper.stage is StopStage.FORCED
        stuck = {}
        for rank, wait in gpu_waits.waits(set(running) - record.cut.keys()).items():
            need = deadlocks.need(rank, wait, positions)
            if gpu_waits.is_overdue(rank, now):
                record.overdue = True
                stuck[rank] = need
            elif is_forced or gpu_waits.outlasts_stop(rank, now, stopped_for, matched=not need.ranks):
                stuck[rank] = need
        if stuck:
            self._cut(stuck, positions, running)

    def _cut_deadlocks(self, positions: Mapping[int, Position], running: list[int], now: float) -> None:
        cell = self._cell
        suspects = deadlocks.stuck(positions)
        patience = 0.0 if cell.in_trouble else DEADLOCK_AFTER
        if not suspects and self._are_all_silent(positions, running):
            suspects = {rank: deadlocks.need(rank, positions[rank].pending[0], positions) for rank in running}
            patience = REMOTE_SILENCE_AFTER if cell.pool.launcher.remote else SILENCE_AFTER
        if suspects:
            self._left_to_threads_since = None
        else:
            self._say_if_left_to_threads(positions, now)

        self._suspicions = {rank: self._suspect(rank, need, positions[rank], now) for rank, need in suspects.items()}
        stuck = {rank: need for rank, need in suspects.items() if now - self._suspicions[rank].since > patience}
        if not stuck:
            return
        first_suspected = min(suspicion.since for suspicion in self._suspicions.values())
        if cell.in_trouble or len(stuck) == len(suspects) or now - first_suspected > _ALL_SUSPECTS_WITHIN:
            self._cut(stuck, positions, running)

    def _suspect(self, rank: int, need: Need, position: Position, now: float) -> _Suspicion:
        """Return the last round's suspicion if the rank has not moved since, and otherwise a new one."""
        appearance = (need.wait, position.traffic.issued, self._cell.record.last_seen.get(rank))
        earlier = self._suspicions.get(rank)
        if earlier is not None and earlier.appearance == appearance:
            return earlier
        return _Suspicion(appearance, since=now)

    def _are_all_silent(self, positions: Mapping[int, Position], running: list[int]) -> bool:
        """Whether all ranks wait and nothing moves, as when calls differ in something that torch does not record."""
        if any(position.traffic.threads for position in positions.values()):
            return False
        return all(self._is_silent(rank, positions[rank]) for rank in running)

    def _is_silent(self, rank: int, position: Position) -> bool:
        answers = self._cell.answers.get(rank)
        if position.state != "waiting" or answers is None:
            return False
        return answers.load < _SILENT_LOAD and not answers.is_receiving and not stalls.on_gpu(position.pending)

    def _say_if_left_to_threads(self, positions: Mapping[int, Position], now: float) -> None:
        """Tell the user if only a background thread, which may never act, keeps this from being a deadlock."""
        with_free_threads = [rank for rank, position in positions.items() if position.has_free_thread]
        stuck = {}
        if with_free_threads:
            stuck = deadlocks.stuck({rank: position.without_free_threads() for rank, position in positions.items()})
        if not stuck:
            self._left_to_threads_since = None
        elif self._left_to_threads_since is None:
            self._left_to_threads_since = now
        elif now - self._left_to_threads_since > NOTICE_AFTER:
            self._cell.pool.job.note(error_messages.waiting_for_threads(stuck, with_free_threads))

    def _keep_cutting(self, running: list[int], now: float) -> None:
        """Send Cut to each rank that is marked as cut, in every round until its cell ends.

        Once is not enough, since the user's code may catch the error and make a new group.
        """
        cell = self._cell
        for rank in cell.record.cut.keys() & set(running):
            cell.pool.tell(rank, cell.groups.cut())
            answers = cell.answers.get(rank)
            is_still_blocked = answers is not None and answers.latest.blocked and answers.has_same_pending
            if not is_still_blocked:
                self._blocked_after_cut_since[rank] = now
            elif now - self._blocked_after_cut_since.setdefault(rank, now) > CUT_GRACE:
                cell.pool.kill(rank, "because nothing else would free it")

    def _interrupt_orphans(self, answered: set[int], now: float) -> None:
        """Interrupt a rank whose main thread waits for a thread of its own that the fault has ended.

        It waits on a queue or a lock, and not on a socket, so a cut does not wake it.
        """
        cell = self._cell
        for rank in answered:
            if not self._is_orphaned(rank):
                self._orphaned_since.pop(rank, None)
            elif now - self._orphaned_since.setdefault(rank, now) > NOTICE_AFTER:
                self._orphaned_since[rank] = math.inf  # It is interrupted only once.
                cell.record.severed = True
                self._interrupt_as_cut(rank)

    def _is_orphaned(self, rank: int) -> bool:
        cell = self._cell
        answers = cell.answers[rank]
        latest = answers.latest
        if not cell.in_trouble or latest.blocked:
            return False
        has_lost_a_thread = latest.thread_failed or (latest.parked and rank in cell.record.cut)
        return has_lost_a_thread and answers.load < stalls.IDLE

    def _cut(self, stuck: dict[int, Need], positions: Mapping[int, Position], running: list[int]) -> None:
        """Mark these ranks as cut, after which `_keep_cutting` has them shut their sockets down."""
        cell = self._cell
        _log.debug("Ranks %s are stuck in cell %s, and are cut.", list(stuck), cell.serial)
        if not cell.record.stuck:
            self._record_first_deadlock(stuck, positions, running)
        for rank in stuck:
            if cell.checker.waiting(rank) is not None:  # It has not entered its collective, so a refusal frees it.
                cell.deliver(cell.checker.refuse([rank]))
            else:
                cell.record.cut[rank] = time.time()
                cell.record.severed = True
        if cell.record.severed and cell.groups.use_nccl():
            self._abort_nccl(running)
        cell.note_trouble()

    def _abort_nccl(self, running: list[int]) -> None:
        """Cut all ranks, since one rank's abort may wait for the others', and may send them garbage."""
        cell = self._cell
        cell.pool.consult_all(m.Brace(), _BRACE_WITHIN)
        # An aborted operation raises no error, so the code would go on if it were not interrupted.
        for rank in cell.gpu_waits.waits(running):
            self._interrupt_as_cut(rank)
        for rank in cell.pool.alive():
            cell.pool.tell(rank, cell.groups.cut())

    def _interrupt_as_cut(self, rank: int) -> None:
        """The mark keeps the KeyboardInterrupt from being taken for the rank's own error."""
        cell = self._cell
        cell.record.cut.setdefault(rank, time.time())
        cell.pool.tell(rank, m.Interrupt(cell.runs[rank].number))

    def _record_first_deadlock(
        self, stuck: dict[int, Need], positions: Mapping[int, Position], running: list[int]
    ) -> None:
        """The error tells only of the first, since later ones follow from its cut."""
        record = self._cell.record
        record.stuck = stuck
        record.stuck_over = frozenset(self._cell.pool.processes.keys() - running)
        places = {rank: record.last_seen.get(rank, ()) for rank in stuck}
        if not self._cell.in_trouble:  # The deadlock will be the error, so its lines are worth a question.
            places |= self._where_issued([rank for rank, need in stuck.items() if need.wait.on_gpu])
        record.stacks = places | record.stacks
        for rank, need in stuck.items():
            lane = need.wait.on
            if need.mismatch and isinstance(lane, Lane) and record.mismatch is None:
                callers = (rank, *need.ranks)
                calls = {caller: positions[caller].traffic.recent[lane][need.wait.ordinal] for caller in callers}
                record.mismatch = Mismatch(calls)

    def _where_issued(self, ranks: list[int]) -> dict[int, Stack]:
        """Find the lines that issued these ranks' GPU operations. The ranks have run on, perhaps to the cell's end."""
        places = {}
        for rank, activity in self._cell.pool.consult(dict.fromkeys(ranks, m.Probe(traces=True)), 1).items():
            issued_at = [wait.stack for wait in activity.pending if wait.stack]
            if issued_at:
                places[rank] = issued_at[0]
        return places
