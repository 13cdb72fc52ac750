"""One thing for a world to do, shared between the thread that asked for it and the one that does it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from .._base.errors import interruption
from .._protocol import progress
from .._protocol.messages import Prompt
from .._serialize import global_names
from .._tools.profiles import Profile
from .._variables.notebook_objects import Namespace


@dataclass(frozen=True)
class Code:
    python: str
    label: str
    cell: global_names.Cell
    display: bool


@dataclass(frozen=True)
class Function:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Values:
    by_rank: Mapping[int, Mapping[str, Any]]


@dataclass(frozen=True)
class Request:
    task: Code | Function | Values
    ranks: tuple[int, ...]
    namespace: Namespace
    keep: bool = False
    push: tuple[str, ...] = ()
    pull: tuple[str, ...] = ()
    pull_from: tuple[int, ...] = ()
    timeout: float | None = None
    check: bool = False
    profile: bool = False
    packed: Any = None  # the task, where it had to be pickled before its turn
    gives: tuple[str, ...] = ()  # the names that it assigns in the notebook
    time: float = field(default_factory=monotonic)


@dataclass
class Outcome:
    source: object  # marks the snapshots of these ranks
    values: dict[int, Any] = field(default_factory=dict)
    profiles: dict[int, Profile] = field(default_factory=dict)
    pulled: dict[int, dict[str, Any]] = field(default_factory=dict)


@dataclass
class Job:
    sink: progress.Sink = lambda rank, event: None
    interrupts: int = 0
    begun: threading.Event = field(default_factory=threading.Event)  # the ranks have all that they need
    prompts: list[tuple[int, int, Prompt]] = field(default_factory=list)  # rank, number and prompt
    over: set[int] = field(default_factory=set)  # the ranks that have finished or died

    def note(self, text: str) -> None:
        self.sink(None, progress.Note(text))

    def check(self) -> None:
        if self.interrupts:
            raise interruption("stopped between cells. All variables are intact.")
