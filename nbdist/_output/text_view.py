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
        self._transcript = transcript
        self._queue: deque[tuple[int, list[str], str]] = deque()  # batches of a rank, its lines and their stream
        self._waiting = 0  # the lines in the queue
        self._notes = 0  # how many of the transcript's notes were printed
        self._printed = 0  # the lines that were printed in a notebook
        self._progress_due = time.monotonic() + _PROGRESS_PERIOD
        self._raised: set[int] = set()  # the ranks whose errors were printed
        # For each rank and stream, the text of its unfinished line, and since when that has been the same.
        self._idle: dict[tuple[int, str], tuple[str, float]] = {}
        # Each display with its rank and the revision that was printed, or -1 for a widget, which is printed at the end.
        self._later: list[tuple[int, Shown, int]] = []
        transcript.listener = self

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
            batches = list(self._queue)
            self._queue = deque()
            self._waiting = 0
            notes = transcript.notes[self._notes :]
            self._notes = len(transcript.notes)
            for rank, pane in transcript.panes.items():
                if pane.raised and rank not in self._raised and not transcript.ended:
                    self._raised.add(rank)
                    batches.append((rank, pane.raised.split("\n"), "stderr"))
        if transcript.ended and transcript.error:
            notes.append(transcript.error)
        if transcript.progress and (transcript.ended or time.monotonic() > self._progress_due):
            self._progress_due = time.monotonic() + _PROGRESS_PERIOD
            notes.append(str(transcript.progress))
        sys.stderr.writelines(f"{note}\n" for note in notes)
        if self._in_notebook:
            batches = self._thinned(batches)
        for rank, lines, stream in batches:
            target = getattr(sys, stream)
            encoding = getattr(target, "encoding", None) or "utf-8"
            labelled = "\n".join(html_page.labelled([rank], lines)) + "\n"
            target.write(labelled.encode(encoding, "replace").decode(encoding))
        if notes or batches:
            sys.stderr.flush()
            sys.stdout.flush()

    def _end_idle_lines(self) -> None:
        """End each line that has stood unfinished for a second, so that it is printed. A bar waits until it is done."""
        now = time.monotonic()
        for rank, pane in self._transcript.shown().items():
            for line in pane.screen.unfinished():
                key = (rank, line.stream)
                if key not in self._idle or self._idle[key][0] != line.text:
                    self._idle[key] = (line.text, now)
                _, idle_since = self._idle[key]
                may_change = line.rewritten or line.redrawn
                if self._transcript.ended or (not may_change and now - idle_since > 1):
                    pane.screen.write(line.stream, "\n")
            if self._transcript.ended:
                pane.screen.tell_last_frames()

    def _thinned(self, batches: list[tuple[int, list[str], str]]) -> list[tuple[int, list[str], str]]:
        """Cut the middle out of a flood. A notebook server would drop it, or else the notebook would keep it all."""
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
            for rank, shown, revision in self._later:  # Print widgets and updated displays in their last state.
                if shown.revision == revision:
                    continue
                if last := html_page.as_text(shown, transcript):
                    self.add(rank, last.split("\n"), "stdout")
            for rank in transcript.shown():
                if own := transcript.metrics.of([rank]):
                    self.add(rank, [chart.to_text(own)], "stdout")
        self.paint()
        transcript.listener = None
