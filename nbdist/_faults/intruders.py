"""Looks out for other people's processes on the ranks' GPUs while a cell runs, as the `isolation` option asks."""

import logging
import math

from .._base import text
from .._environment import gpu_isolation
from .running_cell import RunningCell
from .stopping import Stopper, StopStage

_log = logging.getLogger(__name__)

ISOLATION_PERIOD = 1.0  # seconds


class IntruderCheck:
    def __init__(self, cell: RunningCell, stopper: Stopper, isolation: str) -> None:
        self._cell = cell
        self._stopper = stopper
        self._isolation = isolation
        self._due = math.inf if isolation == "off" else 0.0

    def check_if_due(self, now: float) -> None:
        if now < self._due:
            return
        self._due = now + ISOLATION_PERIOD
        pool = self._cell.pool
        try:
            intrusion, hidden = gpu_isolation.inspect(process.gpu for process in pool.processes.values())
        except Exception as error:  # The driver's trouble must not abandon a running cell.
            _log.debug("The GPUs' processes could not be listed.", exc_info=True)
            pool.job.note(f"The GPUs' processes cannot be listed: {text.summary(error)}")
            return
        if hidden:
            pool.job.note(gpu_isolation.HIDDEN_NOTE)
        if not intrusion:
            return
        if self._isolation == "warn":
            pool.job.note(f"{intrusion}.")
        elif self._stopper.stage is StopStage.RUNNING:
            self._cell.record.intrusion = intrusion
            if self._isolation == "kill":
                for rank in pool.alive():
                    pool.kill(rank, "for isolation")
            self._stopper.begin()
