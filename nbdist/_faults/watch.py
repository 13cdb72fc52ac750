"""Follows one cell until every rank has finished it or died, freeing those that get stuck on the way."""

import time
from collections.abc import Mapping
from dataclasses import replace

from .._base import text
from .._collectives.check import CallChecker
from .._collectives.groups import Groups
from .._environment import gpu_isolation
from .._environment.options import Options
from .._pool.pool import Pending, Pool
from .._protocol import messages as m
from .._protocol import progress
from .._protocol.traffic import Activity, Lane, Mismatch
from . import crashes, deadlocks, error_messages, stalls
from .cell_record import CellRecord
from .deadlocks import Need, Position
from .stalls import IDLE

PROBE_PERIOD, HURRIED_PERIOD = 0.25, 0.02  # the former is doubled while every rank gets through collectives
DEADLOCK_AFTER = 0.5  # the same ranks must be stuck in the same places for this long
SILENCE_AFTER = 2.0  # or, with no cause to be seen, all must be waiting and using no CPU for this long
REMOTE_SILENCE_AFTER = 8.0  # a network may stall, and recover
SHOW_AFTER, NOTICE_AFTER = 0.3, 1.0
STEP_PATIENCE = 0.7  # at least, for the step after which a training loop stops
TIMEOUT_GRACE = CUT_GRACE = 10.0
ISOLATION_PERIOD = 1.0


class Watch:
    def __init__(self, pool: Pool, groups: Groups, runs: Mapping[int, m.Run], timeout: float | None, options: Options):
        self._pool, self._groups, self._serial = pool, groups, next(iter(runs.values())).serial
        self.record = CellRecord(tuple(runs))
        self._checker = CallChecker()
        self._isolating, self._gpu = options.isolation, stalls.GpuWaits(options.collective_timeout)
        self._next_isolation_check = float("inf") if options.isolation == "off" else 0.0
        self._probes: dict[int, Pending[Activity]] = {}
        self._seen: dict[int, tuple[Activity | None, Activity]] = {}  # the last two answers
        self._suspects: dict[int, tuple[object, float]] = {}  # what a stuck rank looked like, and since when
        self._unmoved: dict[int, float] = {}  # since when a rank that was cut has waited all the same
        self._orphaned: dict[int, float] = {}  # since when a rank has idled after its thread failed
        self._excused: float | None = None  # since when only threads have stood between the ranks and a deadlock
        self._shown: set[int] = set()
        self._seen_dead: set[int] = set()
        self._interrupts, self._noticed, self._urged = 0, False, False
        self._interrupted_at = 0.0
        self._step_ends: float | None = None  # by when the ranks should have stopped by themselves
        self._trouble: float | None = None
        pool.listen(m.Intent, self._check_call)
        pool.forget_last_output()
        self._runs = {rank: pool.send(rank, run) for rank, run in runs.items()}
        self._next_probe = time.monotonic() + 0.1
        self._deadline = float("inf") if timeout is None else time.monotonic() + timeout

    def run(self) -> CellRecord:
        while self._collect():
            now = time.monotonic()
            if now >= self._next_isolation_check:
                self._check_isolation(now)
            self._enforce(now)
            if now >= self._next_probe:
                self._probe(now)
            limit = self._next_probe if self.record.stopped else min(self._next_probe, self._deadline)
            self._pool.poll(limit - now)
        self._pool.listen(m.Intent, lambda *_: None)
        self.record.mismatch = self.record.mismatch or self._checker.mismatch
        return self.record

    def _running(self) -> list[int]:
        return [rank for rank in self._runs if rank not in self.record.finished and not self._pool.dead([rank])]

    def _collect(self) -> bool:
        """Take in the ranks that have finished. Return whether any is left."""
        pool = self._pool
        for rank in self._running():
            process, reply = pool.processes[rank], self._runs[rank].reply
            if isinstance(reply, m.Failure):  # our own code failed, so the rank's state is unknown
                pool.job.note(f"nbdist failed on rank {rank}:\n{reply.traceback}")
                pool.kill(rank, "after an internal error")
            elif isinstance(reply, m.Broken):
                if rank not in self.record.failures and process.has_shown_all(self._serial):
                    self.record.failures[rank] = pool.failure(rank, reply.failure)
                    pool.kill(rank, crashes.BROKEN_DEVICE)
            elif reply is not None and process.has_shown_all(self._serial):
                self.record.finished[rank] = reply
                self._groups.note_traffic(rank, reply.traffic)
                self._probes.pop(rank, None)
                self._checker.refuse([rank])
                if reply.failure is not None:
                    self.record.failures[rank] = pool.failure(rank, reply.failure)
                    self._hurry()
                pool.job.set_state(rank, self._final_phase(rank), memory=reply.memory)
        for rank in set(pool.dead()) - self._seen_dead:
            self._seen_dead.add(rank)
            self._hurry()
            pool.job.set_state(rank, "failed", "crashed")
        return bool(self._running())

    def _final_phase(self, rank: int) -> progress.Phase:
        if rank not in self.record.failures:
            return "done"
        return "failed" if self.record.is_cause(rank) else "stopped"

    def _hurry(self) -> None:
        if self._trouble is None:
            self._next_probe = time.monotonic() + 0.002
        self._trouble = time.monotonic()

    def _check_call(self, rank: int, number: int, intent: m.Intent) -> None:
        self._deliver(self._checker.hear(rank, number, intent))
        if self._checker.mismatch is not None:
            self._hurry()

    def _deliver(self, verdicts: list[tuple[int, int, bool]]) -> None:
        for rank, number, go in verdicts:
            self._pool.reply(rank, number, m.Verdict(go))

    def _check_isolation(self, now: float) -> None:
        self._next_isolation_check = now + ISOLATION_PERIOD
        try:
            intrusion, hidden = gpu_isolation.inspect(process.gpu for process in self._pool.processes.values())
        except Exception as error:  # the driver's trouble must not abandon a running cell
            self._pool.job.note(f"The GPUs' processes cannot be listed: {text.summary(error)}")
            return
        if hidden:
            self._pool.job.note(gpu_isolation.HIDDEN_NOTE)
        if intrusion and self._isolating == "warn":
            self._pool.job.note(f"{intrusion}.")
        elif intrusion and self.record.stopped is None:
            self.record.intrusion, self.record.stopped = intrusion, time.time()
            for rank in self._pool.alive() if self._isolating == "kill" else ():
                self._pool.kill(rank, "for isolation")
            self._stop()

    def _enforce(self, now: float) -> None:
        """Pass on interrupts and the timeout, and deal with ranks that ignore them."""
        pool, record = self._pool, self.record
        fresh, self._interrupts = pool.job.interrupts > self._interrupts, pool.job.interrupts
        if record.stopped is None:
            if fresh or now >= self._deadline:
                record.stopped, record.timed_out = time.time(), not fresh
                self._stop()
            return
        waited = time.time() - self._interrupted_at
        if self._step_ends is not None:
            if fresh or now > self._step_ends:
                self._interrupt()
            elif waited > NOTICE_AFTER:
                pool.job.note("The ranks stop after this optimizer step. To stop them now, interrupt again.")
        elif self._noticed and (fresh or (record.timed_out and waited > TIMEOUT_GRACE)):
            spared = [rank for rank, one in self._interrupt(urgent=True).items() if one.deferring]
            spared += self._gpu.waits(self._running()).keys() - record.cut.keys()
            self._urged = True
            for rank in () if spared else self._running():
                pool.kill(rank, "on a second interrupt" if fresh else "because it ran on after the timeout")
        elif not self._noticed and waited > NOTICE_AFTER:
            self._noticed = True
            left = TIMEOUT_GRACE - NOTICE_AFTER
            then = f"It is killed in {left:.0f} s" if record.timed_out else "Interrupt again to kill it"
            pool.job.note(
                f"Waiting for {text.who(self._running())} to stop: the code there is native, or caught the interrupt. "
                f"{then}, which loses what it has done in this cell."
            )
        elif fresh:  # an impatient double tap should not cost anybody's variables
            self._interrupt()

    def _stop(self) -> None:
        """Ranks that are all in a training loop first finish a step that none has got past."""
        running = self._running()
        paces = self._pool.consult(dict.fromkeys(running, m.Hold()), 0.2).values()
        training = running and self._trouble is None and sum(bool(pace.steps) for pace in paces) == len(running)
        self._interrupt(max(pace.steps for pace in paces) + 1 if training else 0)
        if training:
            self._step_ends = time.monotonic() + max(STEP_PATIENCE, 3 * max(pace.seconds for pace in paces))

    def _interrupt(self, after_step: int = 0, urgent: bool = False) -> dict[int, Activity]:
        pool, running = self._pool, self._running()
        if self._step_ends is not None or urgent or not self._interrupted_at:
            self._interrupted_at, self._step_ends = time.time(), None
        requests = {rank: m.Interrupt(self._runs[rank].number, after_step, urgent) for rank in running}
        activities = pool.consult(requests, 0.5)
        answers = {rank: activity.stack for rank, activity in activities.items()}
        silent = [rank for rank in running if rank not in answers]
        self.record.stacks = crashes.dumped_stacks(pool, silent) | answers | self.record.stacks
        self._hurry()
        return activities

    def _probe(self, now: float) -> None:
        pool, running = self._pool, self._running()
        answered = set()
        for rank, probe in list(self._probes.items()):
            if (activity := probe.reply) is not None:
                del self._probes[rank]
                if not isinstance(activity, Activity):
                    continue
                if rank not in running:
                    self._groups.note_traffic(rank, activity.traffic)
                elif activity.request == self._runs[rank].number:
                    answered.add(rank)
                    self._seen[rank] = (self._seen.get(rank, (None, None))[1], activity)
                    self._groups.note_traffic(rank, activity.traffic)
                    self._gpu.note(rank, activity.pending, now)
                    self.record.last_seen[rank] = activity.stack
        positions = {rank: self._position(rank, rank in running, rank in answered) for rank in pool.processes}
        self._show(positions, [rank for rank in running if rank in answered])
        self._show_errors()
        self._free_gpus(positions, running, now)
        self._free(positions, running, now)
        self._free_orphans(answered.intersection(running), now)
        for rank in {*running, *self._groups.with_threads()}.intersection(pool.alive()) - self._probes.keys():
            self._probes[rank] = pool.send(rank, m.Probe(brief=self._trouble is None and rank in running))
        hurried = self._trouble is not None and now - self._trouble < 1
        moving = all(rank in answered and self._has_moved(rank) for rank in running)
        period = HURRIED_PERIOD if hurried else PROBE_PERIOD * (2 if moving else 1)
        self._next_probe = now + period * max(1, len(running) / 32)

    def _has_moved(self, rank: int) -> bool:
        before, now = self._seen[rank]
        return before is not None and before.traffic.issued != now.traffic.issued

    def _position(self, rank: int, running: bool, answered: bool) -> Position:
        position = self._main_position(rank, running, answered)
        # Nobody should wait on for a thread of a rank that has failed, or of a cell that was stopped.
        given_up = rank in self.record.failures or self.record.stopped is not None
        return position.without_free_threads() if given_up else position

    def _main_position(self, rank: int, running: bool, answered: bool) -> Position:
        traffic = self._groups.traffic[rank]
        if rank in self._checker.issued:
            traffic = replace(traffic, issued={**traffic.issued, **self._checker.issued[rank]})
        failure = self.record.failures.get(rank)
        if self._pool.dead([rank]) or rank in self.record.cut or (failure and failure.from_group):
            return Position("broken", replace(traffic, threads=()))
        if not running:
            return Position("over", traffic)
        if (held := self._checker.waiting(rank)) is not None:
            return Position("waiting", traffic, (held,))
        if not answered:
            return Position("running", traffic)
        activity, idle = self._seen[rank][1], self._load(rank) < IDLE
        if stalls.is_waiting(*self._seen[rank]):
            return Position("waiting", traffic, activity.pending)
        if activity.parked and traffic.threads and None not in traffic.threads:
            return Position("waiting", traffic, tuple(filter(None, traffic.threads)), self._trouble is not None)
        return Position("running", traffic, activity.pending, idle and self._trouble is not None)

    def _load(self, rank: int) -> float:
        return stalls.load(*self._seen[rank])

    def _is_receiving(self, rank: int) -> bool:
        before, now = self._seen[rank]
        return before is None or before.received != now.received

    def _show(self, positions: Mapping[int, Position], answered: list[int]) -> None:
        for rank in answered:
            position, detail = positions[rank], ""
            before, now = self._seen[rank]
            lasting = (before is not None and before.pending == now.pending) or self._trouble
            waits = position.state == "waiting" and lasting
            if waits and (need := deadlocks.need(rank, position.pending[0], positions)).ranks:
                detail = f"in {need.wait.name} for {text.who(need.ranks)}"
            self._pool.job.set_state(rank, "waiting" if detail else "running", detail, now.memory)

    def _show_errors(self) -> None:
        """Of ranks that have failed while others work on. A cell that ends at once just raises."""
        due = time.time() - SHOW_AFTER
        for rank in (self._seen_dead | self.record.failures.keys()) - self._shown:
            process, failure = self._pool.processes[rank], self.record.failures.get(rank)
            if failure is not None and self.record.is_cause(rank) and failure.time < due:
                report = error_messages.traceback(failure)
            elif process.died is not None and process.died < due:
                report = "\n".join(
                    [crashes.headline(rank, process), *crashes.details(process, self.record.last_seen.get(rank))]
                )
            else:
                continue
            self._shown.add(rank)
            self._pool.job.sink(rank, progress.Raised(report))

    def _free(self, positions: Mapping[int, Position], running: list[int], now: float) -> None:
        suspects, patience = deadlocks.stuck(positions), 0.0 if self._trouble else DEADLOCK_AFTER
        if not suspects and self._all_silent(positions, running):
            suspects = {rank: deadlocks.need(rank, positions[rank].pending[0], positions) for rank in running}
            patience = REMOTE_SILENCE_AFTER if self._pool.launcher.remote else SILENCE_AFTER
        self._say_who_waits({} if suspects else positions, now)
        previous, self._suspects, stuck = self._suspects, {}, {}
        for rank, need in suspects.items():
            look = (need.wait, positions[rank].traffic.issued, self.record.last_seen.get(rank))
            self._suspects[rank] = previous[rank] if rank in previous and previous[rank][0] == look else (look, now)
            if now - self._suspects[rank][1] > patience:
                stuck[rank] = need
        if stuck and (
            self._trouble or len(stuck) == len(suspects) or now - min(t for _, t in self._suspects.values()) > 1
        ):
            self._cut(stuck, positions, running)
        for rank in self.record.cut.keys() & set(running):  # it caught the error, and may have made a new group
            self._pool.tell(rank, self._groups.cut())
            before, latest = self._seen.get(rank, (None, None))
            if not (before and latest and latest.blocked and before.pending == latest.pending):
                self._unmoved[rank] = now
            elif now - self._unmoved.setdefault(rank, now) > CUT_GRACE:
                self._pool.kill(rank, "because nothing else would free it")

    def _free_gpus(self, positions: Mapping[int, Position], running: list[int], now: float) -> None:
        stopped_for = time.time() - self._interrupted_at if self.record.stopped and self._step_ends is None else 0
        stuck = {}
        for rank, wait in self._gpu.waits(set(running) - self.record.cut.keys()).items():
            need, overdue = deadlocks.need(rank, wait, positions), self._gpu.is_overdue(rank, now)
            if overdue or self._urged or self._gpu.outlasts_stop(rank, now, stopped_for, not need.ranks):
                stuck[rank], self.record.overdue = need, self.record.overdue or overdue
        if stuck:
            self._cut(stuck, positions, running)

    def _say_who_waits(self, positions: Mapping[int, Position], now: float) -> None:
        free = [rank for rank, one in positions.items() if None in one.traffic.threads]
        stuck = deadlocks.stuck({rank: one.without_free_threads() for rank, one in positions.items()}) if free else {}
        self._excused = (self._excused or now) if stuck else None
        if self._excused is not None and now - self._excused > NOTICE_AFTER:
            self._pool.job.note(error_messages.waiting_for_threads(stuck, free))

    def _free_orphans(self, ranks: set[int], now: float) -> None:
        """Interrupt a rank that idles for what a thread of its own, which the fault has ended, will never give."""
        for rank in ranks:
            latest = self._seen[rank][1]
            orphaned = latest.thread_failed or (latest.parked and rank in self.record.cut)
            if self._trouble is None or not orphaned or latest.blocked or self._load(rank) >= IDLE:
                self._orphaned.pop(rank, None)
            elif now - self._orphaned.setdefault(rank, now) > NOTICE_AFTER:
                self._orphaned[rank], self.record.severed = float("inf"), True
                self.record.cut.setdefault(rank, time.time())
                self._pool.tell(rank, m.Interrupt(self._runs[rank].number))

    def _all_silent(self, positions: Mapping[int, Position], running: list[int]) -> bool:
        if any(position.traffic.threads for position in positions.values()):
            return False
        return all(
            positions[rank].state == "waiting"
            and rank in self._seen
            and self._load(rank) < 0.05
            and not self._is_receiving(rank)
            and not stalls.on_gpu(positions[rank].pending)
            for rank in running
        )

    def _cut(self, stuck: dict[int, Need], positions: Mapping[int, Position], running: list[int]) -> None:
        pool, record = self._pool, self.record
        if not record.stuck:
            record.stuck, record.stuck_over = stuck, frozenset(pool.processes.keys() - running)
            record.stacks = {rank: record.last_seen.get(rank, ()) for rank in stuck} | record.stacks
            for rank, need in stuck.items():
                if need.mismatch and isinstance(lane := need.wait.on, Lane) and record.mismatch is None:
                    calls = {who: positions[who].traffic.recent[lane][need.wait.ordinal] for who in (rank, *need.ranks)}
                    record.mismatch = Mismatch(calls)
        for rank in stuck:
            if self._checker.waiting(rank) is not None:
                self._deliver(self._checker.refuse([rank]))
                continue
            record.cut[rank], record.severed = time.time(), True
        if stalls.on_gpu(need.wait for need in stuck.values()):
            for rank in self._gpu.waits(running).keys() | stuck.keys():  # an abort gives garbage, and no error
                record.cut.setdefault(rank, time.time())
                pool.tell(rank, m.Interrupt(self._runs[rank].number))
            for rank in pool.alive():  # one rank's abort may wait for the others'
                pool.tell(rank, self._groups.cut())
        self._hurry()
