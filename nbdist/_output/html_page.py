"""A transcript as HTML and as text. The live view and the saved one are made of the same pieces.

Layout is inline, since an untrusted notebook loses `<style>`. It then shows all rows, and no tabs.
"""

import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from html import escape
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple

from .._base import text
from . import ansi, chart, html_displays, merge, palette, screen
from .screen import Entry, Gap, Line, Shown
from .transcript import Pane, Transcript
from .widget_mirror import WIDGET

_MARKS = {
    "running": ("●", "var(--jp-brand-color1,#3b82f6)"),
    "waiting": ("◐", "var(--jp-warn-color1,#e09112)"),
    "done": ("✓", "var(--jp-success-color1,#2ea35a)"),
    "failed": ("✕", "var(--bad)"),
    "stopped": ("■", "var(--quiet)"),
}
_LONG = 25  # lines, from which a block scrolls


class Block(NamedTuple):
    """Part of the view's body. `foreign` is a display that only the front end can draw; `html` is then its label."""

    html: str
    ranks: tuple[int, ...] = ()
    foreign: Shown | None = None
    heavy: bool = False


@cache
def stylesheet() -> str:
    css = re.sub(r"/\*.*?\*/", "", files(__package__).joinpath("style.css").read_text())
    return " ".join(css.split())


def gutter(ranks: Sequence[int], width: int, named: bool = True) -> str:
    colour = palette.colour(ranks[0]) if len(ranks) == 1 else palette.SHARED
    label = text.who(ranks) if named else ""
    return f'<div class="nbd-who" style="width:{width}px;margin-right:10px;color:{colour}">{label}</div>'


def row_classes(ranks: Iterable[int]) -> list[str]:
    return ["nbd-row", *(f"nbd-r{rank}" for rank in ranks)]


def row(ranks: Sequence[int], body: str, width: int, named: bool = True) -> str:
    classes, label = " ".join(row_classes(ranks)), gutter(ranks, width, named)
    return f'<div class="{classes}" style="display:flex">{label}<div class="nbd-body">{body}</div></div>'


def note(message: str) -> str:
    return '<div class="nbd-note">{}</div>'.format(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(message)))


def standalone(html: str) -> str:
    return f'<div class="nbd"><style>{stylesheet()}</style>{text.encodable(html)}</div>'


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{escape(str(cell))}</td>" for cell in cells) for cells in rows]
    head, *body = (f"<tr>{line}</tr>" for line in lines)
    return f'<table class="nbd-table"><thead>{head}</thead><tbody>{"".join(body)}</tbody></table>'


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in one] for one in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def labelled(ranks: Iterable[int], lines: Iterable[str]) -> list[str]:
    label = f"[{text.who(ranks)}]"
    return [f"{label} {line}" for line in lines]


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s" if seconds < 3600 else f"{seconds / 3600:.1f} h"


class Page:
    """Call its methods under the transcript's lock."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self.name = f"nbd-{uuid.uuid4().hex[:8]}"

    def tabs(self) -> str:
        """Never redrawn, so the chosen tab stays chosen. `status` colours it."""
        ranks, me = list(self._transcript.panes), f".{self.name}"
        many = len(ranks) > 8
        labels = [f'<label class="nbd-all"><input type="radio" name="{self.name}" checked><b>All</b></label>']
        rules = [f"{me}:has(.nbd-tab :checked) .nbd-summary{{display:none}}"]
        for rank in ranks:
            labels.append(
                f'<label class="nbd-tab nbd-t{rank}" style="--own:{palette.colour(rank)}" title="rank {rank}">'
                f'<input type="radio" name="{self.name}"><b>{"" if many else "rank "}{rank}</b><i></i></label>'
            )
            chosen = f"{me}:has(.nbd-t{rank} :checked)"
            rules.append(f"{chosen} .nbd-row:not(.nbd-r{rank}){{display:none!important}}")
            rules.append(f"{chosen} .nbd-s{rank}{{display:block!important}}")
        strip = f'<div class="nbd-tabs{" nbd-many" * many}" style="display:none">{"".join(labels)}</div>'
        return f"<style>{stylesheet()}{''.join(rules)}</style>{strip}"

    def status(self) -> str:
        transcript, panes = self._transcript, self._transcript.panes
        rules = []
        for phase, ranks in text.alike({rank: pane.state.phase for rank, pane in panes.items()}).items():
            mark, tone = _MARKS[phase]
            tabs = ",".join(f".nbd-t{rank}" for rank in ranks)
            rules.append(f'.{self.name} :is({tabs}){{--mark:"{mark}";--word:" {phase}";--tone:{tone}}}')
        states = text.alike({rank: _state(pane) for rank, pane in panes.items()})
        devices = sorted({pane.device.partition(":")[0] for pane in panes.values()})
        summary = [f"{text.who(ranks)} {state}" for state, ranks in states.items()]
        summary += [_duration(transcript.seconds), *devices]
        lines = [f'<div class="nbd-status nbd-summary">{" · ".join(summary)}</div>']
        for rank, pane in panes.items():
            memory = [text.size(pane.state.memory)] if pane.state.memory else []
            hidden = ["output not shown"] * (rank not in transcript.shown())
            took = _duration(pane.seconds or transcript.seconds)
            parts = [f"rank {rank} {_state(pane)}", took, *memory, pane.device, *hidden]
            lines.append(f'<div class="nbd-status nbd-own nbd-s{rank}" style="display:none">{" · ".join(parts)}</div>')
        return f"<style>{''.join(rules)}</style>{''.join(lines)}"

    def notes(self) -> list[str]:
        cut = {rank: pane.left_out for rank, pane in self._transcript.shown().items() if pane.left_out}
        more = [f"{count:,} more displays of {text.who(ranks)} were cut." for count, ranks in text.alike(cut).items()]
        if (extra := len(self._series()) - chart.MOST_PANELS) > 0:
            more.append(f"{extra} more metrics are not charted; `results.metrics` has them.")
        return self._transcript.notes + more

    def _series(self) -> Mapping[str, Mapping[int, chart.Points]]:
        shown = self._transcript.shown()
        series = {
            name: {r: p for r, p in lines.items() if r in shown} for name, lines in self._transcript.series.items()
        }
        return {name: lines for name, lines in series.items() if lines}

    def _rows(self) -> list[merge.Row]:
        return merge.rows({rank: pane.screen.entries() for rank, pane in self._transcript.shown().items()})

    def body(self) -> list[Block]:
        transcript, rows = self._transcript, self._rows()
        raised = {} if transcript.ended else {r: pane.raised for r, pane in transcript.panes.items() if pane.raised}
        errors = text.alike(raised)
        longest = max((len(text.who(ranks)) for ranks in (*(one.ranks for one in rows), *errors.values())), default=0)
        width = min(130, max(62, 20 + 6 * longest))
        blocks = [Block(row(ranks, _error(report), width)) for report, ranks in errors.items()]
        if series := self._series():
            blocks.append(Block(chart.to_html(series, "step" if transcript.stepped else "report"), heavy=True))
        for ranks, entries in rows:
            named = not blocks or blocks[-1].ranks != ranks or blocks[-1].foreign is not None
            if not isinstance(shown := entries[0], Shown):
                blocks.append(Block(row(ranks, _lines(entries), width, named), ranks))
            elif (html := html_displays.to_html(shown, transcript.widgets)) is None:
                blocks.append(Block(gutter(ranks, width), ranks, shown))
            elif html:
                blocks.append(Block(row(ranks, html, width, named), ranks, heavy=len(html) > 5000 or "$" in html))
        return blocks + ([Block(_error(transcript.error))] if transcript.error else [])

    def html(self, body: list[Block]) -> str:
        notes = "".join(map(note, self.notes()))
        if not body:
            return standalone(notes)
        rows = "".join(block.html for block in body if block.foreign is None)
        return f'<div class="nbd {self.name}">{self.tabs()}{self.status()}{notes}{rows}</div>'

    def text(self) -> str:
        lines = self.notes() + ([chart.to_text(series)] if (series := self._series()) else [])
        for ranks, entries in self._rows():
            lines += labelled(
                ranks, (line for entry in entries for line in as_text(entry, self._transcript).split("\n"))
            )
        return "\n".join(lines + ([self._transcript.error] if self._transcript.error else []))


def as_text(entry: Entry, transcript: Transcript) -> str:
    if not isinstance(entry, Shown):
        return str(entry)
    return transcript.widgets.to_text(entry.data[WIDGET]["model_id"]) if WIDGET in entry.data else screen.plain(entry)


def _state(pane: Pane) -> str:
    phase, detail = pane.state.phase, escape(pane.state.detail)
    return f"{phase} {detail}" if phase == "waiting" else detail or phase


def _error(report: str) -> str:
    return f'<div class="nbd-body"><pre class="nbd-error">{ansi.to_html(report)}</pre></div>'


def _kind(entry: Entry) -> str:
    if isinstance(entry, Line):  # tqdm writes to stderr, but a bar is no warning
        return "stdout" if entry.rewritten else entry.stream
    return "gap" if isinstance(entry, Gap) else "stdout"


def _lines(entries: list[Entry]) -> str:
    """A long block scrolls. It starts at its end, unless it is the head above a gap."""
    parts = []
    is_head = any(isinstance(entry, Gap) for entry in entries)
    for is_gap, stretch in groupby(entries, lambda entry: isinstance(entry, Gap)):
        lines = list(stretch)
        runs = [(kind, "\n".join(map(str, run))) for kind, run in groupby(lines, _kind)]
        html = "".join(f'<pre class="nbd-{kind}">\n{ansi.to_html(content)}\n</pre>' for kind, content in runs)
        scroller = "nbd-long nbd-head" if is_head else "nbd-long"
        parts.append(f'<div class="{scroller}"><div>{html}</div></div>' if len(lines) > _LONG else html)
        is_head &= not is_gap
    return "".join(parts)
