"""What the notebook learns about a run, as events for its view."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from . import output

Phase = Literal["running", "waiting", "done", "failed", "stopped"]


class Began(NamedTuple):
    devices: dict[int, str]  # of the ranks that run


class State(NamedTuple):
    phase: Phase
    detail: str = ""
    memory: int | None = None


class Raised(NamedTuple):
    """A rank's error, while the other ranks are still running."""

    report: str


class Progress(NamedTuple):
    """Of a map, in items."""

    done: int
    total: int

    def __str__(self) -> str:
        return f"{self.done:,} of {self.total:,} items"


class ChartMark(NamedTuple):
    """Another cell has just changed this one's variables. The chart marks that."""

    label: str


class Note(NamedTuple):
    text: str


Event = output.Event | Began | State | Raised | Progress | ChartMark | Note
Sink = Callable[[int | None, Event], None]  # the rank, or None for the whole run
