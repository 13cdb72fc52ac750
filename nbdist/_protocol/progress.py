"""What the notebook learns about a run, as events for its view."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from . import output

Phase = Literal["running", "waiting", "done", "failed", "stopped"]


@dataclass(frozen=True)
class Began:
    devices: dict[int, str]  # of the ranks that run


@dataclass(frozen=True)
class State:
    phase: Phase
    detail: str = ""
    memory: int | None = None


@dataclass(frozen=True)
class Raised:
    """A rank's error, while the other ranks are still running."""

    report: str


@dataclass(frozen=True)
class Note:
    text: str


Event = output.Event | Began | State | Raised | Note
Sink = Callable[[int | None, Event], None]  # the rank, or None for the whole run
