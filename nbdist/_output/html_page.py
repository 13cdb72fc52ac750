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


class Block(NamedTuple):
    """Part of the view's body."""

    html: str
    ranks: tuple[int, ...] = ()
    foreign: Shown | None = None  # a display that only the front end can draw
    light: str = ""  # its place alone, if it is too heavy to be sent with each new line
    lines: int = 0  # if it is part of the log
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
    classes, label = " ".join(row_classes(ranks)), gutter(ranks, width, named)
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

    def tabs(self, states: bool = True) -> str:
        """The form keeps them apart from those of a pasted copy."""
        panes, rules = self._transcript.panes, []
        many = len(panes) > 8
        labels = ['<label class="nbd-all"><input type="radio" name="tab" checked><b>All</b></label>']
        for rank, pane in panes.items():
            mark, tone = _MARKS[phase := pane.state.phase]
            state = f'<i class="nbd-{phase}" style="color:{tone}">{mark}{"" if many else " " + phase}</i>' * states
            labels.append(
                f'<label class="nbd-tab nbd-t{rank}" style="--own:{palette.colour(rank)}" title="rank {rank}">'
                f'<input type="radio" name="tab" value="{rank}"><b>{"" if many else "rank "}{rank}</b>{state}</label>'
            )
            chosen = f".nbd:has(.nbd-t{rank} :checked)"
            rules.append(f"{chosen} :is(.nbd-row,.nbd-of):not(.nbd-r{rank}){{display:none!important}}")
            rules.append(f"{chosen} .nbd-s{rank}{{display:block!important}}")
        strip = f'<form class="nbd-tabs{" nbd-many" * many}" style="display:none">{"".join(labels)}</form>'
        return f"<style>{stylesheet()}{''.join(rules)}</style>{strip * bool(panes)}"

    def status(self) -> str:
        transcript, panes = self._transcript, self._transcript.panes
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
        if not transcript.ended:
            lines.append('<div class="nbd-status nbd-last">This is the last that was heard of the cell.</div>')
        return f'<div class="nbd-states">{"".join(lines)}</div>' if panes else ""

    def notes(self) -> list[str]:
        cut = {rank: pane.left_out for rank, pane in self._transcript.shown().items() if pane.left_out}
        more = [f"{count:,} more displays of {text.who(ranks)} were cut." for count, ranks in text.alike(cut).items()]
        if (extra := len(self._transcript.metrics.of(self._transcript.shown())) - chart.MOST_PANELS) > 0:
            more.append(f"{extra} more metrics are not charted; `results.metrics` has them.")
        return self._transcript.notes + more

    def _rows(self, sections: range) -> list[merge.Row]:
        return merge.rows({rank: pane.screen.entries(sections) for rank, pane in self._transcript.shown().items()})

    def body(self, sections: range = ALL_SECTIONS) -> list[Block]:
        transcript = self._transcript
        rows = self._rows(sections)
        errors = {}
        if not transcript.ended:
            errors = text.alike({rank: pane.raised for rank, pane in transcript.panes.items() if pane.raised})
        width = _gutter_width([*(shown.ranks for shown in rows), *errors.values()])

        blocks = [Block(row(ranks, _error(report), width)) for report, ranks in errors.items()]
        if transcript.progress:
            blocks.append(Block(progress_bar(*transcript.progress, str(transcript.progress))))
        if metrics := transcript.metrics.of(transcript.shown()):
            blocks.append(Block(chart.to_html(metrics), needs_script=True))
        blocks += self._blocks(rows, width)
        if transcript.error:
            blocks.append(Block(_error(transcript.error)))
        return blocks

    def rows_alone(self, sections: range) -> list[Block]:
        rows = self._rows(sections)
        return self._blocks(rows, _gutter_width(shown.ranks for shown in rows))

    def _blocks(self, rows: list[merge.Row], width: int) -> list[Block]:
        rows, bars = html_log.split_off_latest_bars(rows, self._is_bar)
        blocks: list[Block] = []
        for shown in rows:
            goes_on = bool(blocks) and blocks[-1].ranks == shown.ranks and blocks[-1].foreign is None
            blocks.append(self._block(shown, width, named=not goes_on))
            if not blocks[-1].html and blocks[-1].foreign is None:
                blocks.pop()
        return blocks + [self._block(shown, width, named=True)._replace(lines=0) for shown in bars]

    def _block(self, shown: merge.Row, width: int, named: bool) -> Block:
        ranks, entries = shown
        display = entries[0]
        if not isinstance(display, Shown):
            return Block(row(ranks, html_log.lines(entries), width, named), ranks, lines=len(entries))
        html = html_displays.to_html(display, self._transcript.widgets)
        if html is None:
            return Block("", ranks, display, needs_script=True)
        if not html:
            return Block("", ranks)
        if WIDGET in display.data or set(display.data) == {"text/plain"}:
            line_count = 0 if display.result else max(1, html.count("\n") - 1)
            return Block(row(ranks, html, width, named), ranks, lines=line_count)

        opening = f'<div class="nbd-rich" data-key="{xxhash.xxh3_64_hexdigest(text.encodable(html).encode())}">'
        light = ""
        if len(html) > 5000 or "$" in html:
            light = row(ranks, f"{opening}</div>", width, named)
        return Block(row(ranks, f"{opening}{html}</div>", width, named), ranks, light=light)

    def _is_bar(self, entry: Entry) -> bool:
        if isinstance(entry, Shown):
            return WIDGET in entry.data and self._transcript.widgets.is_bar(entry.data[WIDGET]["model_id"])
        return isinstance(entry, Line) and entry.rewritten

    def html(self, body: list[Block], light: bool = False) -> str:
        if not body and self._transcript.ended:
            return standalone("".join(map(note, self.notes())))
        return f'<div class="nbd">{self.tabs()}{self.below_tabs(body, light)}</div>'

    def below_tabs(self, body: list[Block], light: bool = False) -> str:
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


def joined(body: list[Block], light: bool = False) -> str:
    """With `light`, heavy displays leave only their places."""
    parts = []
    drawn = [block for block in body if block.foreign is None]
    for is_log, run in groupby(drawn, lambda block: bool(block.lines)):
        blocks = list(run)
        html = "".join((light and block.light) or block.html for block in blocks)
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
    return transcript.widgets.to_text(entry.data[WIDGET]["model_id"]) if WIDGET in entry.data else screen.plain(entry)


def _state(pane: Pane) -> str:
    phase, detail = pane.state.phase, escape(pane.state.detail)
    return f"{phase} {detail}" if phase == "waiting" else detail or phase


def _error(report: str) -> str:
    return f'<div class="nbd-body">{html_log.pre(report, "error")}</div>'
