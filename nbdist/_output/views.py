"""Shows a transcript while it grows: as a widget that turns into HTML, or as labelled lines."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

from .._base import text
from .._protocol import output, progress
from . import chart, html_page
from .html_page import Block, Page
from .screen import Gap, Shown
from .transcript import LINES, Transcript
from .widget_mirror import WIDGET, WidgetMirror

if TYPE_CHECKING:
    from .live_widget import Live

MODES = ("auto", "widget", "text")
HIDDEN = "hidden"  # a mode for nbdist's own cells
_QUICK, _QUIET = 0.4, 1.0  # seconds before a cell with output, and a silent one, gets a live view
_BACKLOG = 1_000_000  # lines that may wait for a slow terminal


@dataclass
class Settings:
    view: str = "auto"
    show: tuple[int, ...] | None = None


defaults = Settings()  # `%config Distributed` sets these


class View(Protocol):
    def paint(self, urgent: bool = False) -> None:
        """`urgent` shows what there is, however young the cell."""

    def finish(self) -> None: ...


def in_notebook() -> bool:
    return getattr(get_ipython(), "kernel", None) is not None


def create(transcript: Transcript, mode: str, *, at_once: bool = False) -> View:
    """`at_once` claims a place in the cell now, for a view that is painted after the cell has ended."""
    if mode == HIDDEN:
        return NoView()
    if not in_notebook() or (mode == "text" and not at_once):
        return TextView(transcript)
    return NotebookView(transcript, mode, at_once)


class NoView:
    def paint(self, urgent: bool = False) -> None: ...

    def finish(self) -> None: ...


class NotebookView:
    def __init__(self, transcript: Transcript, mode: str, at_once: bool) -> None:
        self._transcript, self._mode, self._page = transcript, mode, Page(transcript)
        self._live: Live | None = None
        self._handle: Any = DisplayHandle()
        self._displayed = False
        self._painted: object = None
        self._began = self._status_due = time.monotonic()
        self._foreign: dict[Shown, tuple[Any, int]] = {}
        if at_once:
            self._publish({"text/plain": "Running in the background."})

    def _publish(self, bundle: dict[str, Any]) -> None:
        bundle = {kind: text.encodable(one) if isinstance(one, str) else one for kind, one in bundle.items()}
        (self._handle.update if self._displayed else self._handle.display)(bundle, raw=True)
        self._displayed = True

    def paint(self, urgent: bool = False) -> None:
        transcript, now, body = self._transcript, time.monotonic(), None
        with transcript.lock:
            changed = self._painted != (revision := (transcript.revision, transcript.widgets.revision))
            if self._mode == "text":
                self._painted, plain = revision, self._page.text() if changed else ""
            elif self._live is None and now - self._began < _QUICK and not urgent:
                return
            elif changed or self._live is None:
                self._painted, body = revision, self._page.body()
            worth = body or transcript.notes or (transcript.panes and transcript.seconds > _QUIET)
        if self._mode == "text":
            return self._publish({"text/plain": plain}) if plain else None
        if self._live is None and worth:
            self._go_live(body)
        elif self._live is not None and (changed or now >= self._status_due):
            self._status_due = now + 0.5
            self._live.paint(body)
        self._show_foreign(body or ())

    def _go_live(self, body: list[Block] | None) -> None:
        from .live_widget import Live  # ipywidgets is slow to import, and a quick cell never needs it

        self._live = Live(self._transcript, self._page)
        self._live.paint(body)
        self._publish({"text/plain": "The ranks are running.", **self._reference()})

    def _reference(self) -> dict[str, Any]:
        assert self._live is not None
        return {WIDGET: {"version_major": 2, "version_minor": 0, "model_id": self._live.widget.model_id}}

    def finish(self) -> None:
        with self._transcript.lock:
            body, plain = self._page.body(), self._page.text()
            bundle = {"text/plain": plain} if body or plain else {}
            if bundle and self._mode != "text":
                bundle["text/html"] = self._page.html(body)
        interactive = any(block.foreign and WIDGET in block.foreign.data for block in body)
        if (interactive and self._mode != "text") or (self._mode == "widget" and self._transcript.panes):
            self._go_live(body) if self._live is None else self._live.paint(body)
            self._publish(bundle | self._reference())
        else:
            if bundle or self._displayed:
                self._publish(bundle)
            if self._live is not None:
                self._live.close()
        self._show_foreign(body)

    def _show_foreign(self, body: Iterable[Block]) -> None:
        for block in body:
            if (shown := block.foreign) is None or WIDGET in shown.data:
                continue
            if shown not in self._foreign:
                label = text.who(block.ranks)
                display(
                    {"text/plain": f"[{label}]", "text/html": html_page.standalone(html_page.note(label))}, raw=True
                )
                handle = display(shown.data, metadata=shown.metadata, raw=True, display_id=True)
                self._foreign[shown] = (handle, shown.revision)
            elif (known := self._foreign[shown])[1] != shown.revision:
                known[0].update(shown.data, metadata=shown.metadata, raw=True)
                self._foreign[shown] = (known[0], shown.revision)


def widget(transcript: Transcript) -> Any:
    from .live_widget import Live

    live = Live(transcript, sheet := Page(transcript))
    with transcript.lock:
        body = sheet.body()
    live.paint(body)
    return live.widget


class TextView:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript, transcript.listener = transcript, self
        self._queue: deque[tuple[int, list[str], str]] = deque()
        self._waiting = self._notes = self._printed = 0
        self._raised: set[int] = set()
        self._idle: dict[tuple[int, str], tuple[str, float]] = {}
        self._later: list[tuple[int, Shown, int]] = []

    def add(self, rank: int, lines: list[str], stream: str) -> None:
        lines = list(lines) if self._waiting < _BACKLOG else [str(Gap(len(lines)))]
        self._waiting += len(lines)
        self._queue.append((rank, lines, stream))

    def add_display(self, rank: int, shown: Shown) -> None:
        self._later.append((rank, shown, -1 if WIDGET in shown.data else shown.revision))
        if WIDGET not in shown.data:
            self.add(rank, html_page.as_text(shown, self._transcript).split("\n"), "stdout")

    def paint(self, urgent: bool = False) -> None:
        transcript = self._transcript
        with transcript.lock:
            self._end_idle_lines()
            batches, self._queue, self._waiting = list(self._queue), deque(), 0
            notes, self._notes = transcript.notes[self._notes :], len(transcript.notes)
            for rank, pane in transcript.panes.items():
                if pane.raised and rank not in self._raised and not transcript.ended:
                    self._raised.add(rank)
                    batches.append((rank, pane.raised.split("\n"), "stderr"))
        notes += [transcript.error] if transcript.ended and transcript.error else []
        sys.stderr.writelines(f"{one}\n" for one in notes)
        for rank, lines, stream in self._thinned(batches) if in_notebook() else batches:
            target = getattr(sys, stream)
            encoding = getattr(target, "encoding", None) or "utf-8"
            target.write(
                ("\n".join(html_page.labelled([rank], lines)) + "\n").encode(encoding, "replace").decode(encoding)
            )
        if notes or batches:
            sys.stderr.flush()
            sys.stdout.flush()

    def _end_idle_lines(self) -> None:
        """A prompt with no line feed must still appear. A bar appears when it is done."""
        now = time.monotonic()
        for rank, pane in self._transcript.shown().items():
            for line in pane.screen.unfinished():
                seen = self._idle.get(key := (rank, line.stream))
                if seen is None or seen[0] != line.text:
                    self._idle[key] = seen = (line.text, now)
                if self._transcript.ended or (not line.rewritten and now - seen[1] > 1):
                    pane.screen.write(line.stream, "\n")

    def _thinned(self, batches: list[tuple[int, list[str], str]]) -> list[tuple[int, list[str], str]]:
        """A notebook server drops a flood, and a notebook keeps all that it is sent."""
        by_rank: dict[int, list[tuple[str, str]]] = {}
        for rank, lines, stream in batches:
            by_rank.setdefault(rank, []).extend((line, stream) for line in lines)
        half = max(5, (LINES - self._printed) // (4 * max(1, len(by_rank))))
        if all(len(lines) <= 2 * half for lines in by_rank.values()):
            kept = batches
        else:
            kept = []
            for rank, own in by_rank.items():
                if len(own) > 2 * half:
                    own = [*own[:half], (str(Gap(len(own) - 2 * half)), "stdout"), *own[-half:]]
                kept += [(rank, [line], stream) for line, stream in own]
        self._printed += sum(len(lines) for _, lines, _ in kept)
        return [(rank, [text.shorten(line, 2100) for line in lines], stream) for rank, lines, stream in kept]

    def finish(self) -> None:
        transcript = self._transcript
        with transcript.lock:
            for rank, shown, revision in self._later:  # widgets and updated displays, in their last state
                if shown.revision != revision and (last := html_page.as_text(shown, transcript)):
                    self.add(rank, last.split("\n"), "stdout")
            for rank in transcript.shown():
                if own := {name: {rank: lines[rank]} for name, lines in transcript.series.items() if rank in lines}:
                    self.add(rank, [chart.to_text(own)], "stdout")
        self.paint()
        transcript.listener = None


def has_output(transcript: Transcript) -> bool:
    with transcript.lock:
        return bool(Page(transcript).body())


def widget_of(values: Mapping[int, str], run: Transcript | None) -> Any:
    """A view of one text for each rank."""
    transcript = Transcript(WidgetMirror(lambda rank, message: None))
    transcript(
        None, progress.Began({rank: run.panes[rank].device if run and rank in run.panes else "cpu" for rank in values})
    )
    for rank, value in values.items():
        transcript(rank, output.Display({"text/plain": value}, {}))
        transcript(rank, progress.State("done"))
    transcript.end()
    return widget(transcript)
