"""All that a run has shown so far, by rank. The world's thread feeds it, and a view reads it under `lock`."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._base import text
from .._protocol import output, progress
from .metrics import Curve, Metrics
from .screen import Screen, Shown
from .widget_mirror import WIDGET, WidgetMirror

# These caps of one run are shared evenly between its ranks.
LINES = 4000
KEPT_CHARACTERS = 128 << 20
DISPLAY_BYTES = 32 << 20
REPORTS = 1_000_000
# This cap holds for each rank.
DISPLAYS = 200
_LINES_REPEATED = 1000  # of each stream, for a text view that begins late


class Kept:
    """A stream's text, with the middle dropped past a limit."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head: list[str] = []
        self._tail: deque[str] = deque()
        self._head_size = 0
        self._tail_size = 0
        self._dropped = 0

    def add(self, more: str) -> None:
        if self._head_size < self._half:
            self._head.append(more)
            self._head_size += len(more)
            return
        self._tail.append(more)
        self._tail_size += len(more)
        while self._tail_size > self._half and len(self._tail) > 1:
            size = len(self._tail.popleft())
            self._tail_size -= size
            self._dropped += size

    def __str__(self) -> str:
        gap = f"\n[... {self._dropped:,} characters cut ...]\n" if self._dropped else ""
        return "".join([*self._head, gap, *self._tail])


@dataclass
class Pane:
    """All that one rank has shown and reported."""

    device: str
    screen: Screen
    streams: dict[str, Kept]
    state: progress.State = field(default_factory=lambda: progress.State("running"))
    seconds: float | None = None  # once it has ended
    raised: str | None = None
    displays: list[Shown] = field(default_factory=list)
    by_id: dict[str, list[Shown]] = field(default_factory=dict)
    left_out: int = 0  # the displays beyond the cap
    clear_due: bool = False  # `clear_output(wait=True)` was called, and takes effect with the next output.
    reports: list[dict[str, Any]] = field(default_factory=list)
    missed_reports: int = 0  # those that the cell made before this transcript began

    def has_widgets(self) -> bool:
        return any(WIDGET in shown.data for shown in self.displays)


@dataclass
class _Backlog:
    panes: dict[int, Pane]
    notes: list[str]
    metrics: Metrics
    seconds: float
    section: int


class Transcript:
    def __init__(self, widgets: WidgetMirror, show: Collection[int] | None = None) -> None:
        self.lock = threading.RLock()
        self.widgets = widgets
        self._show = show
        self.panes: dict[int, Pane] = {}
        self.notes: list[str] = []
        self.metrics = Metrics()
        self.progress: progress.Progress | None = None
        self.error: str | None = None  # for a run whose caller is not there to get it
        self.revision = 0
        self.listener: Any = None  # a text view, which is told of each finished line and display
        self.section = 0  # Each answer to a prompt begins a new one.
        self._began = time.monotonic()
        self._seconds: float | None = None
        self._bad_and_hidden: set[str] = set()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began if self._seconds is None else self._seconds

    @property
    def ended(self) -> bool:
        return self._seconds is not None

    def shown(self) -> dict[int, Pane]:
        if self._show is None:
            return dict(self.panes)
        return {rank: pane for rank, pane in self.panes.items() if rank in self._show}

    def backlog(self) -> bytes:
        """Return all that has been shown so far, for `carry_on` in this process or another."""
        with self.lock:
            return pickle.dumps(_Backlog(self.panes, self.notes, self.metrics, self.seconds, self.section), 5)

    def carry_on(self, backlog: bytes, *, is_known: bool) -> None:
        """Begin with what another transcript had. If that `is_known` to the reader, its notes are not repeated."""
        earlier: _Backlog = pickle.loads(backlog)
        with self.lock:
            self.panes = earlier.panes
            self.metrics = earlier.metrics
            self.section = earlier.section
            self._began = time.monotonic() - earlier.seconds
            self.revision += 1
            self._connect_listener()
            if not is_known:
                self.notes = [*earlier.notes, *self.notes]
                self._repeat_for_listener()

    def _repeat_for_listener(self) -> None:
        if self.listener is None:
            return
        for rank, pane in self.shown().items():
            for name, stream in pane.streams.items():
                lines = str(stream).split("\n")[-_LINES_REPEATED - 1 : -1]
                self.listener.add(rank, list(map(text.last_frame, lines)), name)

    def begin_section(self) -> None:
        with self.lock:
            self.section += 1
            for pane in self.panes.values():
                pane.screen.begin_section()

    def has_output_in(self, sections: range) -> bool:
        return any(pane.screen.entries(sections) for pane in self.shown().values())

    def end(self, error: str | None = None) -> None:
        with self.lock:
            self._seconds = self.seconds
            self.error = error
            for pane in self.panes.values():
                if pane.seconds is None:
                    pane.state = progress.State("stopped")
            self.revision += 1

    def __call__(self, rank: int | None, event: progress.Event) -> None:
        with self.lock:
            if not isinstance(event, progress.State):
                self.revision += 1
            if isinstance(event, progress.Began):
                self._begin(event.devices)
            elif isinstance(event, progress.Progress):
                self.progress = event
            elif isinstance(event, progress.ChartMark):
                self.metrics.mark(event.label)
            elif isinstance(event, progress.Note):
                note = text.encodable(event.text)
                if note not in self.notes:
                    self.notes.append(note)
            elif rank in self.panes:
                self._apply(rank, self.panes[rank], event)

    def _begin(self, devices: dict[int, str]) -> None:
        if self.panes:  # A cell or a map that goes on after a crash begins a second time.
            return
        self._began = time.monotonic()
        for rank, device in devices.items():
            streams = {name: Kept(KEPT_CHARACTERS // len(devices) // 2) for name in ("stdout", "stderr")}
            line_limit = min(1000, max(60, LINES // len(devices)))
            self.panes[rank] = Pane(device, Screen(line_limit), streams)
        self._connect_listener()

    def _connect_listener(self) -> None:
        if self.listener:
            for rank, pane in self.shown().items():
                pane.screen.finished = partial(self.listener.add, rank)

    def _apply(self, rank: int, pane: Pane, event: progress.Event) -> None:
        if isinstance(event, progress.State):
            pane.state = event
            pane.seconds = None if event.phase in ("running", "waiting") else self.seconds
        elif isinstance(event, progress.Raised):
            pane.raised = text.encodable(event.report)
        elif isinstance(event, output.Report):
            self._report(rank, pane, event)
        elif isinstance(event, output.Rewind):
            self._rewind(rank, pane, event.reports)
        elif isinstance(event, output.Display) and event.update:
            for shown in pane.by_id.get(event.display_id or "", ()):
                fresh = self._fit(pane, event, shown.size)
                shown.data = fresh.data
                shown.metadata = fresh.metadata
                shown.size = fresh.size
                shown.revision += 1
        elif isinstance(event, output.Clear):
            pane.clear_due = True
            if not event.wait:
                self._clear_if_due(pane)
        elif isinstance(event, output.Text):
            self._clear_if_due(pane)
            pane.streams[event.stream].add(event.text)
            pane.screen.write(event.stream, event.text)
        elif isinstance(event, output.Display):
            self._clear_if_due(pane)
            self._display(rank, pane, event)

    def _clear_if_due(self, pane: Pane) -> None:
        if pane.clear_due:
            pane.screen.clear()
            pane.clear_due = False
            pane.displays = []
            pane.by_id = {}
            pane.left_out = 0

    def _display(self, rank: int, pane: Pane, event: output.Display) -> None:
        if len(pane.displays) >= DISPLAYS and not event.result:
            pane.left_out += 1
            return
        shown = self._fit(pane, event, 0)
        pane.displays.append(shown)
        if event.display_id is not None:
            pane.by_id.setdefault(event.display_id, []).append(shown)
        pane.screen.show(shown)
        if self.listener and rank in self.shown():
            self.listener.add_display(rank, shown)

    def _fit(self, pane: Pane, event: output.Display, freed: int) -> Shown:
        """Return the display, or a summary if it exceeds the rank's share. `freed` is the size of what it replaces."""
        size = sum(len(item) if isinstance(item, str) else len(repr(item)) for item in event.data.values())
        share = DISPLAY_BYTES // (len(self.panes) if self._show is None else max(1, len(self.shown())))
        if size <= share - sum(shown.size for shown in pane.displays) + freed:
            return Shown(event.data, event.metadata, event.result, size)
        summary = text.shorten(str(event.data.get("text/plain", "")), 2000)
        return Shown({"text/plain": f"{summary}\n[... a display of {text.size(size)} was cut ...]"}, {}, event.result)

    def _report(self, rank: int, pane: Pane, report: output.Report) -> None:
        for name, curve in self.metrics.add(rank, report.values, report.automatic):
            if rank not in self.shown():
                self._warn_of_hidden(rank, name, curve)
        if report.automatic:
            return
        if len(pane.reports) < REPORTS // len(self.panes):
            pane.reports.append(report.values)
        else:
            self(None, progress.Note(f"Only the first {len(pane.reports):,} reports of a rank are kept as metrics."))

    def _rewind(self, rank: int, pane: Pane, count: int) -> None:
        """Keep the first `count` reports of the cell, so that the chart and the metrics have each step once."""
        pane.raised = None
        if count >= pane.missed_reports + len(pane.reports) and count:
            pane.missed_reports = count - len(pane.reports)
            return
        pane.missed_reports = min(pane.missed_reports, count)
        pane.reports = pane.reports[: count - pane.missed_reports]
        self.metrics.forget(rank, automatic_too=not count)
        for values in pane.reports:
            self.metrics.add(rank, values, automatic=False)

    def _warn_of_hidden(self, rank: int, name: str, curve: Curve) -> None:
        if name in self._bad_and_hidden or curve.first_bad is None:
            return
        self._bad_and_hidden.add(name)
        x, value = curve.first_bad
        what = f"`{name}` is {value} on rank {rank}, first at {curve.x_name} {x:.10g}."
        self(None, progress.Note(f"{what} That rank is not shown. To chart it, use `--show all`."))
