"""Tells from a rank's last two answers whether it waits. A rank that waits for its GPU spins, under its own frame."""

from collections.abc import Iterable

from .._protocol.traffic import Activity, Wait

IDLE = 0.2  # of a core
_STOP_AFTER, _STOP_MATCHED_AFTER = 0.5, 5.0  # seconds; what all ranks have issued is likely to be only slow


def load(before: Activity | None, now: Activity) -> float:
    return 1.0 if before is None else (now.cpu - before.cpu) / (now.clock - before.clock)


def on_gpu(pending: Iterable[Wait]) -> bool:
    return any(wait.on_gpu for wait in pending)


def is_waiting(before: Activity | None, now: Activity) -> bool:
    if not now.pending or now.blocked:
        return bool(now.pending)
    if load(before, now) < IDLE:
        return now.in_torch
    return before is not None and on_gpu(now.pending) and _look(before) == _look(now)


def _look(activity: Activity) -> object:
    return activity.stack, activity.pending, activity.traffic.issued, activity.traffic.sent, activity.traffic.received


class GpuWaits:
    """NCCL heeds neither an interrupt nor, as we must set it up, its timeout."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._since: dict[int, tuple[Wait, float]] = {}

    def note(self, rank: int, pending: Iterable[Wait], now: float) -> None:
        if (oldest := next((wait for wait in pending if wait.on_gpu), None)) is None:
            self._since.pop(rank, None)
        elif rank not in self._since or self._since[rank][0] != oldest:
            self._since[rank] = oldest, now

    def waits(self, ranks: Iterable[int]) -> dict[int, Wait]:
        return {rank: self._since[rank][0] for rank in ranks if rank in self._since}

    def is_overdue(self, rank: int, now: float) -> bool:
        return now - self._since[rank][1] > self._timeout

    def outlasts_stop(self, rank: int, now: float, stopped_for: float, matched: bool) -> bool:
        return min(stopped_for, now - self._since[rank][1]) > (_STOP_MATCHED_AFTER if matched else _STOP_AFTER)
