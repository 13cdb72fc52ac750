"""All that happened in one cell."""

from dataclasses import dataclass, field

from .._base.stacks import Stack
from .._protocol import messages as m
from .._protocol.traffic import Mismatch
from .deadlocks import Need


@dataclass
class CellRecord:
    ranks: tuple[int, ...]
    finished: dict[int, m.Finished] = field(default_factory=dict)
    failures: dict[int, m.Failure] = field(default_factory=dict)
    cut: dict[int, float] = field(default_factory=dict)  # when each rank was cut off or refused
    stuck: dict[int, Need] = field(default_factory=dict)
    stuck_over: frozenset[int] = frozenset()  # the ranks that were not running by then
    stacks: dict[int, Stack] = field(default_factory=dict)  # when stuck, interrupted or out of time
    last_seen: dict[int, Stack] = field(default_factory=dict)
    mismatch: Mismatch | None = None
    stopped: float | None = None
    timed_out: bool = False
    overdue: bool = False  # an operation on the GPU outlasted the collective timeout
    intrusion: str | None = None  # another's process on our GPUs, if that is why the cell was stopped
    severed: bool = False  # some group's connections are gone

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
        return self.stopped is None or not (failure.interrupted or failure.time >= self.stopped)
