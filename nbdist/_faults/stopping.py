"""Stops a cell after an interrupt, a timeout or an intrusion, as gently as the ranks allow.

Interrupting every rank at once would leave a training loop's replicas at different steps, and killing a rank loses
what it has done in the cell. So stopping goes through stages, each harsher than the one before.

| Stage          | Event                                     | Action                | Next stage                    |
| -------------- | ----------------------------------------- | --------------------- | ----------------------------- |
| RUNNING        | an interrupt, or the timeout              | BEGIN                 | FINISHING_STEP if all ranks   |
|                |                                           |                       | are training and none has     |
|                |                                           |                       | failed, else INTERRUPTED      |
| FINISHING_STEP | an interrupt, or the step is overdue      | INTERRUPT             | INTERRUPTED                   |
| FINISHING_STEP | NOTICE_AFTER has passed                   | EXPLAIN_STEP          | the same                      |
| INTERRUPTED    | NOTICE_AFTER has passed                   | WARN                  | WARNED                        |
| INTERRUPTED    | an interrupt before that                  | INTERRUPT_AGAIN       | the same                      |
| WARNED, FORCED | an interrupt, or TIMEOUT_GRACE has passed | FORCE                 | FORCED                        |
|                | in a cell that timed out                  |                       |                               |

`decide` is that table, and `Stopper` carries its actions out. An intrusion calls `Stopper.begin` directly.
"""

import logging
import math
import time
from enum import Enum, auto

from .._base import text
from .._protocol import messages as m
from .._protocol.traffic import Activity
from . import crashes
from .running_cell import NOTICE_AFTER, RunningCell

_log = logging.getLogger(__name__)

STEP_PATIENCE = 0.7  # the least number of seconds that the last step of a training loop is given
TIMEOUT_GRACE = 10.0  # seconds for which a rank may run on after the timeout


class StopStage(Enum):
    RUNNING = auto()  # Nobody has asked the cell to stop.
    FINISHING_STEP = auto()  # The ranks have been told after which optimizer step to stop by themselves.
    INTERRUPTED = auto()  # The ranks have been sent a KeyboardInterrupt.
    WARNED = auto()  # Some have ignored it, and the user has been told that they will be killed.
    FORCED = auto()  # They were killed, unless there was still a way to end their cell.


class StopAction(Enum):
    BEGIN = auto()
    EXPLAIN_STEP = auto()
    INTERRUPT = auto()
    INTERRUPT_AGAIN = auto()
    WARN = auto()
    FORCE = auto()


def decide(stage: StopStage, *, interrupted: bool, overdue: bool, waited: float, timed_out: bool) -> StopAction | None:
    """Return what is to be done now, if anything.

    `interrupted` says that the user has interrupted since the last call. `overdue` says that the time for the cell, or
    for its last step, has run out. `waited` counts the seconds since the ranks were told to stop, and `timed_out` says
    that the timeout was the reason.
    """
    if stage is StopStage.RUNNING:
        if interrupted or overdue:
            return StopAction.BEGIN
    elif stage is StopStage.FINISHING_STEP:
        if interrupted or overdue:
            return StopAction.INTERRUPT
        if waited > NOTICE_AFTER:
            return StopAction.EXPLAIN_STEP
    elif stage is StopStage.INTERRUPTED:
        if waited > NOTICE_AFTER:
            return StopAction.WARN
        if interrupted:  # An impatient double tap should not cost anybody's variables.
            return StopAction.INTERRUPT_AGAIN
    elif interrupted or (timed_out and waited > TIMEOUT_GRACE):
        return StopAction.FORCE
    return None


class Stopper:
    """The only owner of a cell's `StopStage`."""

    def __init__(self, cell: RunningCell, timeout: float | None) -> None:
        self._cell = cell
        self._stage = StopStage.RUNNING
        self._interrupts_seen = 0
        # When the time for RUNNING or for FINISHING_STEP runs out, on the monotonic clock.
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._told_at = 0.0  # when the ranks were told to stop, or last told so more harshly

    @property
    def stage(self) -> StopStage:
        return self._stage

    @property
    def times_out_at(self) -> float:
        return self._deadline if self._stage is StopStage.RUNNING else math.inf

    def seconds_since_interrupt(self) -> float:
        """It is 0 for as long as the ranks are meant to go on."""
        if self._stage in (StopStage.RUNNING, StopStage.FINISHING_STEP):
            return 0.0
        return time.time() - self._told_at

    def advance(self, now: float) -> None:
        """Pass on interrupts and the timeout, and deal with ranks that ignore them."""
        job = self._cell.pool.job
        record = self._cell.record
        interrupts = job.interrupts  # Another thread counts these, so they are read once.
        interrupted = interrupts > self._interrupts_seen
        self._interrupts_seen = interrupts
        action = decide(
            self._stage,
            interrupted=interrupted,
            overdue=now >= self._deadline,
            waited=time.time() - self._told_at,
            timed_out=record.timed_out,
        )
        if action is StopAction.BEGIN:
            record.timed_out = not interrupted
            self.begin()
        elif action is StopAction.EXPLAIN_STEP:
            job.note("The ranks stop after this optimizer step. To stop them now, interrupt again.")
        elif action is StopAction.INTERRUPT:
            self._enter_and_restart_clock(StopStage.INTERRUPTED)
            self._send_interrupts()
        elif action is StopAction.INTERRUPT_AGAIN:
            self._send_interrupts()
        elif action is StopAction.WARN:
            self._warn()
        elif action is StopAction.FORCE:
            self._force("on a second interrupt" if interrupted else "because it ran on after the timeout")

    def begin(self) -> None:
        """Leave RUNNING. Ranks that are all in a training loop first finish a step that none has got past."""
        cell = self._cell
        cell.record.stopped = time.time()
        running = cell.running()
        paces = cell.pool.consult(dict.fromkeys(running, m.Hold()), 0.2).values()
        training = [pace for pace in paces if pace.steps]
        all_are_training = 0 < len(running) == len(training)
        if cell.in_trouble or not all_are_training:
            self._enter_and_restart_clock(StopStage.INTERRUPTED)
            self._send_interrupts()
            return
        self._enter_and_restart_clock(StopStage.FINISHING_STEP)
        self._send_interrupts(after_step=max(pace.steps for pace in training) + 1)
        slowest_step = max(pace.seconds for pace in training)
        self._deadline = time.monotonic() + max(STEP_PATIENCE, 3 * slowest_step)

    def _warn(self) -> None:
        cell = self._cell
        self._enter(StopStage.WARNED)
        if cell.record.timed_out:
            then = f"It is killed in {TIMEOUT_GRACE - NOTICE_AFTER:.0f} s"
        else:
            then = "Interrupt again to kill it"
        cost = "is a crash of the paused cell too" if cell.is_in_pause else "loses what it has done in this cell"
        cell.pool.job.note(
            f"Waiting for {text.who(cell.running())} to stop: the code there is native, or caught the interrupt. "
            f"{then}, which {cost}."
        )

    def _force(self, why: str) -> None:
        """Kill the running ranks, unless one of them can still be stopped alive.

        A rank that had put the interrupt off until the end of an optimizer's step takes the urgent one. A rank that
        waits for its GPU is cut by the `Unblocker`, now that the stage is FORCED. The others may be waiting for those.
        """
        cell = self._cell
        self._enter_and_restart_clock(StopStage.FORCED)
        activities = self._send_interrupts(urgent=True)
        if any(activity.deferring for activity in activities.values()):
            return
        if cell.gpu_waits.waits(cell.running()).keys() - cell.record.cut.keys():
            return
        for rank in cell.running():
            cell.pool.kill(rank, why)

    def _send_interrupts(self, after_step: int = 0, urgent: bool = False) -> dict[int, Activity]:
        """Interrupt the running ranks, and record where each one was when it was first interrupted."""
        cell = self._cell
        running = cell.running()
        requests = {rank: m.Interrupt(cell.runs[rank].number, after_step=after_step, urgent=urgent) for rank in running}
        activities = cell.pool.consult(requests, 0.5)
        reported = {rank: activity.stack for rank, activity in activities.items()}
        silent = [rank for rank in running if rank not in reported]
        cell.record.stacks = crashes.dumped_stacks(cell.pool, silent) | reported | cell.record.stacks
        cell.note_trouble()
        return activities

    def _enter_and_restart_clock(self, stage: StopStage) -> None:
        self._enter(stage)
        self._told_at = time.time()

    def _enter(self, stage: StopStage) -> None:
        _log.debug("Cell %s goes from %s to %s.", self._cell.serial, self._stage.name, stage.name)
        self._stage = stage
