"""The view in a notebook: plain HTML outputs, which hold all that was shown whenever the notebook is saved.

A front end redraws an output that is updated, which would cost the reader's place. So the first output, the stage,
never changes, and `view.js` carries each update over into it. Where scripts do not run, the updates show as they are.
So does the page of a cell that had finished before it was opened.

    stage | page | feed (in the background) | pictures (while running) | label, display, label, display ...

Jupyter puts a prompt and its answer below all outputs. When the ranks show more after that, the stage keeps the rows so
far, and a new stage and page follow the answer.
"""

import time
import uuid
from collections import deque
from functools import cache
from importlib.resources import files
from typing import Any

from .._base import text
from . import html_displays, html_page
from .cell_outputs import CellOutputs
from .html_page import Block, Page
from .screen import ALL_SECTIONS
from .transcript import Transcript
from .widget_mirror import WIDGET

_QUICK, _QUIET = 0.4, 1.0  # seconds before a cell with output, and a silent one, is shown
_BUSY_RATE, _IDLE_RATE = 2e6, 3e4  # characters a second for news, and for the clock alone
_FEED_PERIOD = 2.0
_SYNC = "<script>window.nbdistView2?.()</script>"
_feeds: deque["_Feed"] = deque()


@cache
def _script() -> str:
    lines = files(__package__).joinpath("view.js").read_text().splitlines()
    return "\n".join(line for line in map(str.strip, lines) if line and not line.startswith("//"))


class _Feed:
    """A page that was reloaded gets no more updates of displays, but does get those of widgets."""

    def __init__(self) -> None:
        import ipywidgets

        self.parts = {name: ipywidgets.HTMLMath() for name in ("pictures", "page")}
        self.box = ipywidgets.VBox(list(self.parts.values()), layout={"display": "none"})
        self.due = 0.0
        _feeds.append(self)
        if len(_feeds) > 20:
            for widget in ((oldest := _feeds.popleft()).box, *oldest.parts.values()):
                widget.close()


class NotebookView:
    is_live = True

    def __init__(self, transcript: Transcript, plain: bool, at_once: bool) -> None:
        self._transcript, self._plain, self._page = transcript, plain, Page(transcript)
        self._outputs = CellOutputs()  # These are the stage and its page.
        self._others = CellOutputs()  # These are the displays that only the front end can draw.
        self._name = uuid.uuid4().hex[:8]
        self._sections = ALL_SECTIONS  # The page shows these.
        self._staged_in = 0  # This section was the latest when the stage was made.
        self._earlier: list[tuple[CellOutputs, range]] = []
        self._feed: _Feed | None = None
        self._painted: object = None
        self._began = self._news_due = self._clock_due = time.monotonic()
        self._pictures, self._number, self._foreign = "", 0, 0
        if at_once:
            self._make_stage()
            self._outputs.put("page", {"text/plain": "Running in the background."})
        if at_once and not plain and not self._outputs.are_captured:
            self._feed = _Feed()
            self._outputs.put("feed", html_displays.widget_bundle(self._feed.box.model_id))

    def paint(self, urgent: bool = False) -> None:
        transcript, now = self._transcript, time.monotonic()
        if self._outputs.are_captured or (now - self._began < _QUICK and not urgent):
            return
        with transcript.lock:
            states = [pane.state[:2] for pane in transcript.panes.values()]
            revision = (transcript.revision, transcript.widgets.revision, states)
            if now < (self._clock_due if revision == self._painted else 0 if urgent else self._news_due):
                return
            body = self._body()
            worth = body or transcript.notes or (transcript.panes and transcript.seconds > _QUIET)
        if worth:
            self._painted = revision
            self._show(body, ended=False)

    def finish(self) -> None:
        with self._transcript.lock:
            body = self._body()
        self._show(body, ended=True)
        if not self._outputs.are_captured and any(pane.has_widgets() for pane in self._transcript.panes.values()):
            self._transcript.widgets.follow(self._refresh)

    def _refresh(self) -> None:
        """A widget may change, and its callback may print, long after its cell has ended."""
        with self._transcript.lock:
            body = self._body()
            blocks = [block for _, sections in self._earlier for block in self._page.rows_alone(sections)] + body
            notes = self._page.notes()
        look = (blocks, notes, [self._label(block) for block in blocks if block.foreign])
        if look != self._painted:
            self._painted = look
            self._show(body, ended=True)

    def _body(self) -> list[Block]:
        after_answer = ALL_SECTIONS[self._staged_in + 1 :]
        was_answered = self._transcript.section in after_answer
        if was_answered and "stage" in self._outputs and self._transcript.has_output_in(after_answer):
            self._move_below_answer(after_answer)
        return self._page.body(self._sections)

    def _move_below_answer(self, after_answer: range) -> None:
        self._outputs.put("page", {})
        self._outputs.put("pictures", {})
        self._earlier.append((self._outputs, range(self._sections.start, after_answer.start)))
        self._outputs = self._outputs.sibling()
        self._name = uuid.uuid4().hex[:8]
        self._sections = after_answer

    def _show_earlier(self) -> list[Block]:
        """A bar or a display from before a prompt may still change. Return all that is shown above the stage."""
        shown = []
        for outputs, sections in self._earlier:
            with self._transcript.lock:
                blocks = self._page.rows_alone(sections)
                plain = "\n".join(self._page.rows_as_text(sections))
            outputs.put("stage", {"text/plain": plain, "text/html": html_page.standalone(html_page.joined(blocks))})
            shown += blocks
        return shown

    def _show(self, body: list[Block], ended: bool) -> None:
        earlier = self._show_earlier()
        with self._transcript.lock:
            plain = self._page.text(self._sections)
            html = "" if self._plain else self._page.html(body, light=not ended)
        size = len(plain) + len(html)
        beat = min(10.0, max(0.5, size / _IDLE_RATE))
        if not ended or any(block.needs_script for block in body):
            self._make_stage()
        bundle = {"text/plain": plain or "The ranks are running."} if body or plain or not ended else {}
        if "stage" in self._outputs:
            size += self._carry(bundle, html, body, 0 if ended else beat)
        else:
            self._outputs.put("page", bundle | ({"text/html": html} if bundle and html else {}))
        self._show_foreign([block for block in earlier + body if block.foreign])
        self._news_due, self._clock_due = time.monotonic() + size / _BUSY_RATE, time.monotonic() + beat

    def _make_stage(self) -> None:
        if not self._plain and "stage" not in self._outputs:
            self._staged_in = self._transcript.section
            html = f"{self._part('stage', '')}<script>{_script()}</script>"
            self._outputs.put("stage", {"text/plain": "", "text/html": html})

    def _part(self, part: str, html: str, **more: object) -> str:
        facts = "".join(f' data-{name}="{value}"' for name, value in more.items())
        return f'<div class="nbd-piece" data-view="{self._name}" data-part="{part}"{facts}>{html}</div>'

    def _carry(self, bundle: dict[str, str], html: str, body: list[Block], beat: float) -> int:
        """Pictures travel apart, and only when they change. Return how much of them was sent."""
        self._number += 1
        heavy = "".join(block.html for block in body if block.light and beat)
        pictures = heavy and self._part("pictures", html_page.standalone(heavy))
        page = self._part("page", html if bundle else "", number=self._number, beat=beat, fed=int(bool(self._feed)))
        if not bundle and not self._feed:
            self._outputs.put("stage", {})
        self._outputs.put(
            "page", {"text/plain": "", **bundle, "text/html": page + _SYNC} if bundle or self._feed else {}
        )
        self._outputs.put("pictures", {"text/plain": "", "text/html": pictures + _SYNC} if pictures else {})
        if not beat:
            self._outputs.put("feed", {})
        if self._feed and (not beat or time.monotonic() >= self._feed.due):
            self._feed.due = time.monotonic() + _FEED_PERIOD
            for name, value in (("pictures", pictures), ("page", page)):
                self._feed.parts[name].value = text.encodable(value)
        sent, self._pictures = len(pictures) * (pictures != self._pictures), pictures
        return sent

    def _label(self, block: Block) -> str:
        assert block.foreign is not None
        still = html_displays.still(block.foreign, self._transcript.widgets)
        row = html_page.row(block.ranks, f'<div class="nbd-still">{still}</div>' * bool(still), 62)
        return self._part("label", html_page.standalone(row)) + _SYNC

    def _show_foreign(self, blocks: list[Block]) -> None:
        """An output cannot be taken away, so one that was cleared is emptied, and used again."""
        for index, block in enumerate(blocks):
            shown = block.foreign
            assert shown is not None
            data: dict[str, Any] = shown.data
            if WIDGET in data:
                self._transcript.widgets.open(data[WIDGET]["model_id"], self._transcript)
                data = html_displays.widget_bundle(data[WIDGET]["model_id"])
            self._others.put(f"label{index}", {"text/plain": "", "text/html": self._label(block)})
            self._others.put(f"display{index}", data, shown.metadata)
        for index in range(len(blocks), self._foreign):
            self._others.put(f"label{index}", {})
            self._others.put(f"display{index}", {})
        self._foreign = len(blocks)
