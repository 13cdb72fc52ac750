"""A transcript as HTML and as text.

Layout is inline, since an untrusted notebook loses `<style>`. It then shows all rows, and no tabs.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from html import escape
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple

import xxhash

from .._base import text
from . import ansi, chart, html_displays, html_log, merge, palette, screen
from .screen import ALL_SECTIONS, Entry, Line, Shown
from .transcript import Pane, Transcript
from .widget_mirror import WIDGET

_MARKS = {
    "running": ("●", "var(--jp-brand-color1,#3b82f6)"),
    "waiting": ("◐", "var(--jp-warn-color1,#e09112)"),
    "done": ("✓", "var(--jp-success-color1,#2ea35a)"),
    "failed": ("✕", "var(--bad)"),
    "stopped": ("■", "var(--quiet)"),
}
_SHORT_CELL = 30  # A table's cell of up to this many characters is never wrapped.
AS_TEXT = "tex2jax_ignore mathjax_ignore"


class PageBlock(NamedTuple):
    """Part of the view's body."""

    html: str
    ranks: tuple[int, ...] = ()
    foreign: Shown | None = None  # a display that only the front end can draw
    light: str = ""  # an empty placeholder, if it is too heavy to be sent again with each new line
    lines: int = 0  # how many lines it adds to the log, if it is part of that
    needs_script: bool = False


@cache
def stylesheet() -> str:
    css = re.sub(r"/\*.*?\*/", "", files(__package__).joinpath("style.css").read_text())
    return " ".join(css.split()) + ansi.stylesheet()


def gutter(ranks: Sequence[int], width: int, named: bool = True) -> str:
    colour = palette.colour(ranks[0]) if len(ranks) == 1 else palette.SHARED
    label = text.who(ranks) if named else ""
    return f'<div class="nbd-who" style="width:{width}px;margin-right:10px;color:{colour}">{label}</div>'


def row_classes(ranks: Iterable[int]) -> list[str]:
    return ["nbd-row", *(f"nbd-r{rank}" for rank in ranks)]


def row(ranks: Sequence[int], body: str, width: int, named: bool = True) -> str:
    classes = " ".join(row_classes(ranks))
    label = gutter(ranks, width, named)
    key = "-".join(map(str, ranks[:9]))
    return (
        f'<div class="{classes}" data-key="{key}" style="display:flex">{label}<div class="nbd-body">{body}</div></div>'
    )


def note(message: str) -> str:
    html = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(message))
    return f'<div class="nbd-note {AS_TEXT}">{html}</div>'


def bar(width: float, colour: str) -> str:
    return f'<div style="width:{width:.1%};height:10px;background-color:{colour}"></div>'


def progress_bar(done: int, total: int, words: str) -> str:
    filled = f'<div class="nbd-bar" style="width:300px">{bar(done / max(1, total), palette.colour(0))}</div>'
    return f'<div style="display:flex;align-items:center">{filled}{note(words)}</div>'


def standalone(html: str) -> str:
    return f'<div class="nbd"><style>{stylesheet()}</style>{text.encodable(html)}</div>'


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{escape(title)}</th>" for title in header)
    body = "".join(f"<tr>{''.join(map(_table_cell, cells))}</tr>" for cells in rows)
    html = f'<table class="nbd-table {AS_TEXT}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div style="overflow-x:auto">{html}</div>'


def _table_cell(value: object) -> str:
    """A browser would break a number such as 1e-05 after its hyphen."""
    content = str(value)
    if len(content) <= _SHORT_CELL:
        return f'<td style="white-space:nowrap">{escape(content)}</td>'
    return f"<td>{escape(content)}</td>"


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *(list(map(str, values)) for values in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def labelled(ranks: Iterable[int], lines: Iterable[str]) -> list[str]:
    label = f"[{text.who(ranks)}]"
    return [f"{label} {line}" for line in lines]


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f} s"
    if seconds < 60:
        return f"{seconds:.1f} s"
    if seconds < 3600:
        return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
    return f"{seconds / 3600:.1f} h"


class Page:
    """Draws a transcript. Call its methods under the transcript's lock."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript

    def tabs(self, states: bool = True) -> str:
        """Return the stylesheet and a tab for each rank, which shows the rank's phase if `states` is set.

        The tabs are radio buttons, and CSS hides the other ranks' rows. Their form keeps them apart from the buttons of
        a pasted copy of the output.
        """
        panes = self._transcript.panes
        compact = len(panes) > 8
        labels = ['<label class="nbd-all"><input type="radio" name="tab" checked><b>All</b></label>']
        rules = []
        for rank, pane in panes.items():
            name = str(rank) if compact else f"rank {rank}"
            state = _phase_mark(pane.state.phase, compact) if states else ""
            labels.append(
                f'<label class="nbd-tab nbd-t{rank}" style="--own:{palette.colour(rank)}" title="rank {rank}">'
                f'<input type="radio" name="tab" value="{rank}"><b>{name}</b>{state}</label>'
            )
            chosen = f".nbd:has(.nbd-t{rank} :checked)"
            rules.append(f"{chosen} :is(.nbd-row,.nbd-of):not(.nbd-r{rank}){{display:none!important}}")
            rules.append(f"{chosen} .nbd-s{rank}{{display:block!important}}")
        style = f"<style>{stylesheet()}{''.join(rules)}</style>"
        if not panes:
            return style
        classes = "nbd-tabs nbd-many" if compact else "nbd-tabs"
        return f'{style}<form class="{classes}" style="display:none">{"".join(labels)}</form>'

    def status(self) -> str:
        """Return the status line for all ranks, and one for each rank that shows when its tab is chosen."""
        transcript = self._transcript
        panes = transcript.panes
        if not panes:
            return ""
        states = text.alike({rank: _state(pane) for rank, pane in panes.items()})
        devices = sorted({pane.device.partition(":")[0] for pane in panes.values()})
        summary = [f"{text.who(ranks)} {state}" for state, ranks in states.items()]
        summary += [_duration(transcript.seconds), *devices]
        lines = [f'<div class="nbd-status nbd-summary">{" · ".join(summary)}</div>']
        for rank, pane in panes.items():
            parts = [f"rank {rank} {_state(pane)}", _duration(pane.seconds or transcript.seconds)]
            if pane.state.memory:
                parts.append(text.size(pane.state.memory))
            parts.append(pane.device)
            if rank not in transcript.shown():
                parts.append("output not shown")
            lines.append(f'<div class="nbd-status nbd-own nbd-s{rank}" style="display:none">{" · ".join(parts)}</div>')
        if not transcript.ended:
            lines.append('<div class="nbd-status nbd-last">This is the last that was heard of the cell.</div>')
        return f'<div class="nbd-states">{"".join(lines)}</div>'

    def notes(self) -> list[str]:
        cut = {rank: pane.left_out for rank, pane in self._transcript.shown().items() if pane.left_out}
        more = [f"{count:,} more displays of {text.who(ranks)} were cut." for count, ranks in text.alike(cut).items()]
        uncharted = len(self._transcript.metrics.of(self._transcript.shown())) - chart.MOST_PANELS
        if uncharted > 0:
            more.append(f"{uncharted} more metrics are not charted; `results.metrics` has them.")
        return self._transcript.notes + more

    def _rows(self, sections: range) -> list[merge.Row]:
        return merge.rows({rank: pane.screen.entries(sections) for rank, pane in self._transcript.shown().items()})

    def body(self, sections: range = ALL_SECTIONS) -> list[PageBlock]:
        transcript = self._transcript
        rows = self._rows(sections)
        errors = {}
        if not transcript.ended:
            errors = text.alike({rank: pane.raised for rank, pane in transcript.panes.items() if pane.raised})
        width = _gutter_width([*(shown.ranks for shown in rows), *errors.values()])

        blocks = [PageBlock(row(ranks, _error(report), width)) for report, ranks in errors.items()]
        if transcript.progress:
            blocks.append(PageBlock(progress_bar(*transcript.progress, str(transcript.progress))))
        if metrics := transcript.metrics.of(transcript.shown()):
            blocks.append(PageBlock(chart.to_html(metrics), needs_script=True))
        blocks += self._blocks(rows, width)
        if transcript.error:
            blocks.append(PageBlock(_error(transcript.error)))
        return blocks

    def rows_alone(self, sections: range) -> list[PageBlock]:
        rows = self._rows(sections)
        return self._blocks(rows, _gutter_width(shown.ranks for shown in rows))

    def _blocks(self, rows: list[merge.Row], width: int) -> list[PageBlock]:
        rows, bars = html_log.split_off_latest_bars(rows, self._is_bar)
        blocks: list[PageBlock] = []
        for shown in rows:
            continues_last = bool(blocks) and blocks[-1].ranks == shown.ranks and blocks[-1].foreign is None
            block = self._block(shown, width, named=not continues_last)
            if block.html or block.foreign is not None:
                blocks.append(block)
        # The latest bars count as no lines of the log, so they are drawn outside its box.
        return blocks + [self._block(shown, width, named=True)._replace(lines=0) for shown in bars]

    def _block(self, shown: merge.Row, width: int, named: bool) -> PageBlock:
        ranks, entries = shown
        display = entries[0]
        if not isinstance(display, Shown):
            return PageBlock(row(ranks, html_log.lines(entries), width, named), ranks, lines=len(entries))
        html = html_displays.to_html(display, self._transcript.widgets)
        if html is None:
            return PageBlock("", ranks, display, needs_script=True)
        if not html:
            return PageBlock("", ranks)
        if WIDGET in display.data or set(display.data) == {"text/plain"}:
            line_count = 0 if display.result else max(1, html.count("\n") - 1)
            return PageBlock(row(ranks, html, width, named), ranks, lines=line_count)

        opening = f'<div class="nbd-rich" data-key="{xxhash.xxh3_64_hexdigest(text.encodable(html).encode())}">'
        light = ""
        if len(html) > 5000 or "$" in html:
            light = row(ranks, f"{opening}</div>", width, named)
        return PageBlock(row(ranks, f"{opening}{html}</div>", width, named), ranks, light=light)

    def _is_bar(self, entry: Entry) -> bool:
        if isinstance(entry, Shown):
            return WIDGET in entry.data and self._transcript.widgets.is_bar(entry.data[WIDGET]["model_id"])
        return isinstance(entry, Line) and entry.rewritten

    def html(self, body: list[PageBlock], light: bool = False) -> str:
        if not body and self._transcript.ended:
            return standalone("".join(map(note, self.notes())))
        return f'<div class="nbd">{self.tabs()}{self.below_tabs(body, light)}</div>'

    def below_tabs(self, body: list[PageBlock], light: bool = False) -> str:
        return "".join([self.status(), *map(note, self.notes()), joined(body, light)])

    def text(self, sections: range = ALL_SECTIONS) -> str:
        transcript = self._transcript
        lines = self.notes()
        if metrics := transcript.metrics.of(transcript.shown()):
            lines.append(chart.to_text(metrics))
        if transcript.progress:
            lines.append(str(transcript.progress))
        lines += self.rows_as_text(sections)
        if transcript.error:
            lines.append(transcript.error)
        return "\n".join(lines)

    def rows_as_text(self, sections: range) -> list[str]:
        lines = []
        for ranks, entries in self._rows(sections):
            for entry in entries:
                lines += labelled(ranks, as_text(entry, self._transcript).split("\n"))
        return lines


def joined(body: list[PageBlock], light: bool = False) -> str:
    """Join the blocks, with each run of log lines in a box. With `light`, heavy displays leave only placeholders."""
    parts = []
    drawn = [block for block in body if block.foreign is None]
    for is_log, run in groupby(drawn, lambda block: bool(block.lines)):
        blocks = list(run)
        if light:
            html = "".join(block.light or block.html for block in blocks)
        else:
            html = "".join(block.html for block in blocks)
        if is_log:
            html = html_log.box(html, sum(block.lines for block in blocks))
        parts.append(html)
    return "".join(parts)


def _gutter_width(groups: Iterable[Sequence[int]]) -> int:
    longest = max((len(text.who(ranks)) for ranks in groups), default=0)
    return min(130, max(62, 20 + 6 * longest))


def as_text(entry: Entry, transcript: Transcript) -> str:
    if not isinstance(entry, Shown):
        return str(entry)
    if WIDGET in entry.data:
        return transcript.widgets.to_text(entry.data[WIDGET]["model_id"])
    return screen.plain(entry)


def _phase_mark(phase: str, compact: bool) -> str:
    mark, colour = _MARKS[phase]
    words = mark if compact else f"{mark} {phase}"
    return f'<i class="nbd-{phase}" style="color:{colour}">{words}</i>'


def _state(pane: Pane) -> str:
    phase = pane.state.phase
    detail = escape(pane.state.detail)
    if phase == "waiting":
        return f"{phase} {detail}"
    return detail or phase


def _error(report: str) -> str:
    return f'<div class="nbd-body">{html_log.pre(report, "error")}</div>'
