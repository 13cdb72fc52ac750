"""Shows a transcript as labelled lines, which are printed as they end."""

import sys
import time
from collections import deque

from .._base import text
from . import chart, html_page
from .screen import Gap, Shown
from .transcript import LINES, Transcript
from .widget_mirror import WIDGET

_PROGRESS_PERIOD = 5.0
_BACKLOG = 1_000_000  # lines that may wait for a slow terminal


class TextView:
    is_live = False

    def __init__(self, transcript: Transcript, in_notebook: bool) -> None:
        self._in_notebook = in_notebook
        self._transcript, transcript.listener = transcript, self
        self._queue: deque[tuple[int, list[str], str]] = deque()
        self._waiting = self._notes = self._printed = 0
        self._progress_due = time.monotonic() + _PROGRESS_PERIOD
        self._raised: set[int] = set()
        self._idle: dict[tuple[int, str], tuple[str, float]] = {}
        self._later: list[tuple[int, Shown, int]] = []

    def add(self, rank: int, lines: list[str], stream: str) -> None:
        if not lines:
            return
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
        if transcript.progress and (transcript.ended or time.monotonic() > self._progress_due):
            self._progress_due = time.monotonic() + _PROGRESS_PERIOD
            notes.append(str(transcript.progress))
        sys.stderr.writelines(f"{one}\n" for one in notes)
        for rank, lines, stream in self._thinned(batches) if self._in_notebook else batches:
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
                may_change = line.rewritten or line.redrawn
                if self._transcript.ended or (not may_change and now - seen[1] > 1):
                    pane.screen.write(line.stream, "\n")
            if self._transcript.ended:
                pane.screen.tell_last_frames()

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
                if own := transcript.metrics.of([rank]):
                    self.add(rank, [chart.to_text(own)], "stdout")
        self.paint()
        transcript.listener = None
