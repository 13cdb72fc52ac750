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
from .html_page import Page, PageBlock
from .screen import ALL_SECTIONS
from .transcript import Transcript
from .widget_mirror import WIDGET

_QUICK = 0.4  # the seconds before a cell with output is shown
_QUIET = 1.0  # the seconds before a silent cell is shown
# Repainting is paced by the page's size. These are characters a second, for new output and for the clock alone.
_BUSY_RATE = 2e6
_IDLE_RATE = 3e4
_FEED_PERIOD = 2.0
_UNFINISHED = "Running in the background, and not finished yet."
_SYNC = "<script>window.nbdistView2?.()</script>"
_feeds: deque["_Feed"] = deque()


@cache
def _script() -> str:
    lines = files(__package__).joinpath("view.js").read_text().splitlines()
    filled = filter(None, map(str.strip, lines))
    return "\n".join(line for line in filled if not line.startswith("//"))


class _Feed:
    """A hidden widget that repeats the page. After a reload, a browser gets updates of widgets, but not of displays."""

    def __init__(self) -> None:
        import ipywidgets

        self.parts = {name: ipywidgets.HTMLMath() for name in ("pictures", "page")}
        self.box = ipywidgets.VBox(list(self.parts.values()), layout={"display": "none"})
        self.due = 0.0
        _feeds.append(self)
        if len(_feeds) > 20:
            oldest = _feeds.popleft()
            for widget in (oldest.box, *oldest.parts.values()):
                widget.close()


class NotebookView:
    is_live = True

    def __init__(self, transcript: Transcript, plain: bool, at_once: bool) -> None:
        self._transcript = transcript
        self._plain = plain
        self._is_background = at_once
        self._page = Page(transcript)
        self._outputs = CellOutputs()  # These are the stage and its page.
        self._others = CellOutputs()  # These are the displays that only the front end can draw.
        self._name = uuid.uuid4().hex[:8]
        self._sections = ALL_SECTIONS  # The page shows these.
        self._staged_in = 0  # This section was the latest when the stage was made.
        self._earlier: list[tuple[CellOutputs, range]] = []  # the stages above prompts, with their sections
        self._feed: _Feed | None = None
        self._painted: object = None  # what the last painting was made from, to tell whether anything has changed
        self._began = time.monotonic()
        self._news_due = self._began
        self._clock_due = self._began
        self._pictures = ""  # as they were last sent
        self._number = 0  # of the last update
        self._foreign = 0  # how many of `_others` are in use
        if at_once:
            self._make_stage()
            self._outputs.put("page", {"text/plain": _UNFINISHED})
        if at_once and not plain and not self._outputs.are_captured:
            self._feed = _Feed()
            self._outputs.put("feed", html_displays.widget_bundle(self._feed.box.model_id))

    def paint(self, urgent: bool = False) -> None:
        transcript = self._transcript
        now = time.monotonic()
        if self._outputs.are_captured or (now - self._began < _QUICK and not urgent):
            return
        with transcript.lock:
            states = [(pane.state.phase, pane.state.detail) for pane in transcript.panes.values()]
            revision = (transcript.revision, transcript.widgets.revision, states)
            if revision == self._painted:
                is_due = now >= self._clock_due
            else:
                is_due = urgent or now >= self._news_due
            if not is_due:
                return
            body = self._body()
            has_run_for_long = transcript.panes and transcript.seconds > _QUIET
            is_worth_showing = body or transcript.notes or has_run_for_long
        if is_worth_showing:
            self._painted = revision
            self._show(body, ended=False)

    def finish(self) -> None:
        with self._transcript.lock:
            body = self._body()
        self._show(body, ended=True)
        if not self._outputs.are_captured and any(pane.has_widgets() for pane in self._transcript.panes.values()):
            self._transcript.widgets.follow(self._refresh)

    def _refresh(self) -> None:
        """Paint again, since a widget may change, and its callback may print, long after its cell has ended."""
        with self._transcript.lock:
            body = self._body()
            blocks = [block for _, sections in self._earlier for block in self._page.rows_alone(sections)] + body
            notes = self._page.notes()
        look = (blocks, notes, [self._label(block) for block in blocks if block.foreign])
        if look != self._painted:
            self._painted = look
            self._show(body, ended=True)

    def _body(self) -> list[PageBlock]:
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

    def _show_earlier(self) -> list[PageBlock]:
        """Redraw the stages above prompts, where a bar or a display may still change. Return their blocks."""
        shown = []
        for outputs, sections in self._earlier:
            with self._transcript.lock:
                blocks = self._page.rows_alone(sections)
                plain = "\n".join(self._page.rows_as_text(sections))
            outputs.put("stage", {"text/plain": plain, "text/html": html_page.standalone(html_page.joined(blocks))})
            shown += blocks
        return shown

    def _show(self, body: list[PageBlock], ended: bool) -> None:
        """Update the outputs. A cell that ends before it was ever shown gets a page alone, unless it needs a script."""
        earlier = self._show_earlier()
        with self._transcript.lock:
            plain = self._page.text(self._sections)
            html = "" if self._plain else self._page.html(body, light=not ended)
        size = len(plain) + len(html)
        beat = min(10.0, max(0.5, size / _IDLE_RATE))
        if not ended or any(block.needs_script for block in body):
            self._make_stage()
        bundle = {}
        if body or plain or not ended:
            bundle["text/plain"] = plain or "The ranks are running."
        if plain and self._is_background and not ended:  # The notebook may be saved for good before the cell ends.
            bundle["text/plain"] += f"\n{_UNFINISHED}"
        if "stage" in self._outputs:
            size += self._carry(bundle, html, body, 0 if ended else beat)
        else:
            if bundle and html:
                bundle["text/html"] = html
            self._outputs.put("page", bundle)
        self._show_foreign([block for block in earlier + body if block.foreign])
        now = time.monotonic()
        self._news_due = now + size / _BUSY_RATE
        self._clock_due = now + beat

    def _make_stage(self) -> None:
        if not self._plain and "stage" not in self._outputs:
            self._staged_in = self._transcript.section
            html = f"{self._part('stage', '')}<script>{_script()}</script>"
            self._outputs.put("stage", {"text/plain": "", "text/html": html})

    def _part(self, part: str, html: str, **more: object) -> str:
        facts = "".join(f' data-{name}="{value}"' for name, value in more.items())
        return f'<div class="nbd-piece" data-view="{self._name}" data-part="{part}"{facts}>{html}</div>'

    def _carry(self, bundle: dict[str, str], html: str, body: list[PageBlock], beat: float) -> int:
        """Send an update for `view.js` to carry into the stage. Return how many characters of pictures were sent.

        `beat` is the seconds until the next update, or 0 if the cell has ended. Until then, pictures are kept out of
        the page and have an output of their own, which is sent only when they change.
        """
        self._number += 1
        is_running = beat > 0
        pictures = self._pictures_part(body) if is_running else ""
        page = self._part("page", html if bundle else "", number=self._number, beat=beat, fed=int(bool(self._feed)))
        if bundle or self._feed:
            self._outputs.put("page", {"text/plain": "", **bundle, "text/html": page + _SYNC})
        else:
            self._outputs.put("stage", {})
            self._outputs.put("page", {})
        self._outputs.put("pictures", {"text/plain": "", "text/html": pictures + _SYNC} if pictures else {})
        if not is_running:
            self._outputs.put("feed", {})
        if self._feed and (not is_running or time.monotonic() >= self._feed.due):
            self._feed.due = time.monotonic() + _FEED_PERIOD
            self._feed.parts["pictures"].value = text.encodable(pictures)
            self._feed.parts["page"].value = text.encodable(page)
        if pictures == self._pictures:
            return 0
        self._pictures = pictures
        return len(pictures)

    def _pictures_part(self, body: list[PageBlock]) -> str:
        heavy = "".join(block.html for block in body if block.light)
        return self._part("pictures", html_page.standalone(heavy)) if heavy else ""

    def _label(self, block: PageBlock) -> str:
        """Return the output that goes above a foreign display, and names its ranks."""
        assert block.foreign is not None
        still = html_displays.still(block.foreign, self._transcript.widgets)
        if still:
            still = f'<div class="nbd-still">{still}</div>'
        row = html_page.row(block.ranks, still, 62)
        return self._part("label", html_page.standalone(row)) + _SYNC

    def _show_foreign(self, blocks: list[PageBlock]) -> None:
        """Show the displays that only the front end can draw. Outputs cannot be removed, so spare ones are blanked."""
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
