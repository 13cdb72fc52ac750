"""One thing for a world to do, shared between the thread that asked for it and the one that does it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from .._base.errors import interruption
from .._protocol import progress
from .._protocol.messages import Prompt


@dataclass
class Job:
    sink: progress.Sink = lambda rank, event: None
    label: str = "other work"
    backlog: Callable[[], bytes] = bytes  # It gives all that the job's view has shown so far.
    started: bool = False  # Its turn has come.
    interrupts: int = 0
    begun: threading.Event = field(default_factory=threading.Event)  # set once the ranks have all that they need
    prompts: list[tuple[int, int, Prompt]] = field(default_factory=list)  # rank, number and prompt
    over: set[int] = field(default_factory=set)  # the ranks that have finished or died

    def note(self, *texts: str) -> None:
        for text in texts:
            self.sink(None, progress.Note(text))

    def set_state(self, rank: int, phase: progress.Phase, detail: str = "", memory: int | None = None) -> None:
        if phase in ("running", "waiting"):
            self.over.discard(rank)
        else:
            self.over.add(rank)
        self.sink(rank, progress.State(phase, detail, memory))

    def interrupt(self) -> None:
        self.interrupts += 1

    def forget_interrupts(self) -> None:
        self.interrupts = 0

    def check(self) -> None:
        """Raise KeyboardInterrupt if the user has interrupted. Call it only where stopping costs nothing."""
        if self.interrupts:
            raise interruption("stopped between cells. All variables are intact.")
