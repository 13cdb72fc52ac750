"""All that happened in one cell."""

from dataclasses import dataclass, field

from .._base.stacks import Stack
from .._protocol import messages as m
from .._protocol.traffic import Mismatch
from .deadlocks import Need


@dataclass
class CellRecord:
    """`Watch` fills it in, and the repair and the error are worked out from it. Its times are from `time.time`."""

    ranks: tuple[int, ...]  # those that ran the cell
    finished: dict[int, m.Finished] = field(default_factory=dict)
    failures: dict[int, m.Failure] = field(default_factory=dict)
    cut: dict[int, float] = field(default_factory=dict)  # when each rank was cut off
    stuck: dict[int, Need] = field(default_factory=dict)  # the ranks of the first deadlock, and whom they waited for
    stuck_over: frozenset[int] = frozenset()  # the ranks that were not running at that time
    stacks: dict[int, Stack] = field(default_factory=dict)  # where ranks were when stuck, interrupted or out of time
    last_seen: dict[int, Stack] = field(default_factory=dict)  # where ranks were at their last probe
    mismatch: Mismatch | None = None
    stopped: float | None = None  # when an interrupt, the timeout or an intrusion began to stop the cell
    timed_out: bool = False
    overdue: bool = False  # An operation on the GPU outlasted the collective timeout.
    intrusion: str | None = None  # another's process on our GPUs, if that is why the cell was stopped
    severed: bool = False  # Some group is of no use any more, so all must be made again.

    def discard(self) -> None:
        """Remove the files of the results and profiles that nobody took."""
        for finished in self.finished.values():
            if finished.value is not None:
                finished.value.discard()
            if finished.profile is not None:
                finished.profile.discard()

    def is_cause(self, rank: int) -> bool:
        """Whether a rank's error is its own, and not the echo of another's, of a cut or of an interrupt."""
        failure = self.failures[rank]
        if failure.from_group or failure.time >= self.cut.get(rank, float("inf")):
            return False
        if self.stopped is None:
            return True
        return not failure.interrupted and failure.time < self.stopped
