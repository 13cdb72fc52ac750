"""Tells from a rank's last two answers to a probe whether it waits or works."""

from collections.abc import Iterable
from typing import NamedTuple

from .._protocol.traffic import Activity, Wait

IDLE = 0.2  # A rank that uses less than this share of a core is taken to do nothing.
_LEAST_SPIN = 0.02  # On a crowded machine, a rank that spins may get no more than this.
# The seconds for which a GPU's operation may go on after an interrupt.
_STOP_AFTER = 0.5
_STOP_MATCHED_AFTER = 5.0  # What all ranks have issued is likely to be only slow.


def load(before: Activity | None, now: Activity) -> float:
    """Return the share of a core that the rank has used between two answers. After only one, it counts as busy."""
    if before is None:
        return 1.0
    return (now.cpu - before.cpu) / (now.clock - before.clock)


def on_gpu(pending: Iterable[Wait]) -> bool:
    return any(wait.on_gpu for wait in pending)


def is_waiting(before: Activity | None, now: Activity) -> bool:
    """Whether the rank waits for one of its unfinished operations.

    To have such an operation is not enough, since it may be asynchronous. And most waits are in native code, where
    they cannot be seen. So there are two more signs: a rank that waits for gloo sits in torch and uses no CPU, and a
    rank that waits for its GPU spins without getting anywhere.
    """
    if not now.pending:
        return False
    if now.blocked:
        return True
    share = load(before, now)
    if share < IDLE and now.in_torch:
        return True
    if share < _LEAST_SPIN:
        return False
    return before is not None and on_gpu(now.pending) and _signs_of_progress(before) == _signs_of_progress(now)


def _signs_of_progress(activity: Activity) -> object:
    return activity.stack, activity.pending, activity.traffic.issued, activity.traffic.sent, activity.traffic.received


class _TimedWait(NamedTuple):
    wait: Wait
    since: float


class GpuWaits:
    """Times each rank's oldest unfinished NCCL operation.

    NCCL heeds neither an interrupt nor, as we must set it up, its timeout. So the notebook keeps the time for it.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._oldest: dict[int, _TimedWait] = {}

    def note(self, rank: int, pending: Iterable[Wait], now: float) -> None:
        oldest = next((wait for wait in pending if wait.on_gpu), None)
        if oldest is None:
            self._oldest.pop(rank, None)
        elif rank not in self._oldest or self._oldest[rank].wait != oldest:
            self._oldest[rank] = _TimedWait(oldest, since=now)

    def waits(self, ranks: Iterable[int]) -> dict[int, Wait]:
        return {rank: self._oldest[rank].wait for rank in ranks if rank in self._oldest}

    def is_overdue(self, rank: int, now: float) -> bool:
        return now - self._oldest[rank].since > self._timeout

    def outlasts_stop(self, rank: int, now: float, stopped_for: float, matched: bool) -> bool:
        """Whether the operation has gone on for too long after an interrupt. It is `matched` if all have issued it."""
        patience = _STOP_MATCHED_AFTER if matched else _STOP_AFTER
        return min(stopped_for, now - self._oldest[rank].since) > patience
