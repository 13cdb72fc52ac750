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
_PINNED = 2  # of a rank's latest bars stay below a log that scrolls
_SCROLLS = ' style="max-height:24em;overflow-y:auto"'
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
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{escape(str(cell))}</td>" for cell in cells) for cells in rows]
    head, *body = (f"<tr>{line}</tr>" for line in lines)
    return f'<table class="nbd-table {AS_TEXT}"><thead>{head}</thead><tbody>{"".join(body)}</tbody></table>'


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

    def _rows(self) -> list[merge.Row]:
        return merge.rows({rank: pane.screen.entries() for rank, pane in self._transcript.shown().items()})

    def body(self) -> list[Block]:
        transcript, rows = self._transcript, self._rows()
        raised = {} if transcript.ended else {r: pane.raised for r, pane in transcript.panes.items() if pane.raised}
        errors = text.alike(raised)
        longest = max((len(text.who(ranks)) for ranks in (*(one.ranks for one in rows), *errors.values())), default=0)
        width = min(130, max(62, 20 + 6 * longest))
        blocks = [Block(row(ranks, _error(report), width)) for report, ranks in errors.items()]
        if transcript.progress:
            blocks.append(Block(progress_bar(*transcript.progress, str(transcript.progress))))
        if metrics := transcript.metrics.of(transcript.shown()):
            blocks.append(Block(chart.to_html(metrics, transcript.metrics.x_name), needs_script=True))
        rows, bars = self._without_latest_bars(rows)
        for index, (ranks, entries) in enumerate([*rows, *bars]):
            named = not blocks or blocks[-1].ranks != ranks or blocks[-1].foreign is not None or index >= len(rows)
            in_log = index < len(rows)
            if not isinstance(shown := entries[0], Shown):
                blocks.append(Block(row(ranks, _lines(entries), width, named), ranks, lines=len(entries) * in_log))
            elif (html := html_displays.to_html(shown, transcript.widgets)) is None:
                blocks.append(Block("", ranks, shown, needs_script=True))
            elif html and (WIDGET in shown.data or set(shown.data) == {"text/plain"}):
                blocks.append(Block(row(ranks, html, width, named), ranks, lines=in_log and WIDGET in shown.data))
            elif html:
                opening = f'<div class="nbd-rich" data-key="{xxhash.xxh3_64_hexdigest(text.encodable(html).encode())}">'
                light = row(ranks, f"{opening}</div>", width, named) if len(html) > 5000 or "$" in html else ""
                blocks.append(Block(row(ranks, f"{opening}{html}</div>", width, named), ranks, light=light))
        return blocks + ([Block(_error(transcript.error))] if transcript.error else [])

    def _without_latest_bars(self, rows: list[merge.Row]) -> tuple[list[merge.Row], list[merge.Row]]:
        if sum(len(one.entries) for one in rows) <= _LONG + _PINNED * len(self._transcript.panes):
            return rows, []
        bars: dict[tuple[int, ...], list[Entry]] = {}
        for ranks, entries in rows:
            bars.setdefault(ranks, []).extend(filter(self._is_bar, entries))
        pinned = [merge.Row(ranks, [bar]) for ranks in sorted(bars) for bar in bars[ranks][-_PINNED:]]
        taken = {id(one.entries[0]) for one in pinned}
        rest = [merge.Row(ranks, [one for one in entries if id(one) not in taken]) for ranks, entries in rows]
        return [one for one in rest if one.entries], pinned

    def _is_bar(self, entry: Entry) -> bool:
        if isinstance(entry, Shown):
            return WIDGET in entry.data and self._transcript.widgets.is_bar(entry.data[WIDGET]["model_id"])
        return isinstance(entry, Line) and entry.rewritten

    def html(self, body: list[Block], light: bool = False) -> str:
        if not body and self._transcript.ended:
            return standalone("".join(map(note, self.notes())))
        return f'<div class="nbd">{self.tabs()}{self.below_tabs(body, light)}</div>'

    def below_tabs(self, body: list[Block], light: bool = False) -> str:
        parts = [self.status(), *map(note, self.notes())]
        for is_log, run in groupby(body, lambda block: bool(block.lines)):
            blocks = list(run)
            html = "".join((light and block.light) or block.html for block in blocks)
            if is_log:  # a long row scrolls by itself, and many short ones together
                scrolls = len(blocks) > len({block.ranks for block in blocks}) + 2
                scrolls &= sum(block.lines for block in blocks if block.lines <= _LONG) > _LONG
                html = f'<div class="nbd-log">{_box(html, scrolls)}</div>'
            parts.append(html)
        return "".join(parts)

    def text(self) -> str:
        metrics = self._transcript.metrics.of(self._transcript.shown())
        lines = self.notes() + ([chart.to_text(metrics)] if metrics else [])
        lines += [str(self._transcript.progress)] * bool(self._transcript.progress)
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


def _box(html: str, scrolls: bool, is_head: bool = False) -> str:
    """The same elements whether it scrolls or not, so that a selection outlasts the change."""
    classes = f"nbd-lines nbd-scroll{' nbd-head' * is_head}" if scrolls else "nbd-lines"
    return f'<div class="{classes}"{_SCROLLS * scrolls}><div>{html}</div></div>'


def _lines(entries: list[Entry]) -> str:
    """A long block scrolls. It starts at its end, unless it is the head above a gap."""
    parts = []
    is_head = any(isinstance(entry, Gap) for entry in entries)
    for is_gap, stretch in groupby(entries, lambda entry: isinstance(entry, Gap)):
        lines = list(stretch)
        runs = [(kind, "\n".join(map(str, run))) for kind, run in groupby(lines, _kind)]
        html = "".join(f'<pre class="nbd-{kind}">\n{ansi.to_html(content)}\n</pre>' for kind, content in runs)
        parts.append(_box(html, len(lines) > _LONG, is_head))
        is_head &= not is_gap
    return "".join(parts)
