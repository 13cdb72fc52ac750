"""The ranks' lines as HTML, in one box that grows to a fixed height and then scrolls."""

import re
from collections.abc import Callable
from itertools import groupby

from . import ansi, merge
from .screen import Entry, Gap, Line

_PINNED = 2  # This many of a rank's latest bars stay below a log that scrolls.
# A line that has rules, or gaps between three columns, is taken for a row of a table.
_TABLE_ROW = re.compile(r"[\u2500-\u257f]|\|.*\|.*\||\S(?:  +|\t)\S.*\S(?:  +|\t)\S")


def box(html: str, line_count: int) -> str:
    """The elements and their greatest height never change, so the page holds still and a selection lasts."""
    classes = "nbd-lines nbd-scroll"
    if line_count > merge.LONG:
        classes += " nbd-long"
    style = f"max-height:{18 * merge.LONG + 6}px;overflow-y:auto"
    return f'<div class="nbd-log"><div class="{classes}" style="{style}"><div>{html}</div></div></div>'


def lines(entries: list[Entry]) -> str:
    runs = groupby(entries, _kind)
    return "".join(pre("\n".join(map(str, run)), kind) for kind, run in runs)


def pre(content: str, kind: str = "stdout") -> str:
    """Text wraps, but a table scrolls sideways. Jupyter defines its colours inside `jp-RenderedText`."""
    style = ""
    if kind in ("stdout", "stderr") and _TABLE_ROW.search(ansi.strip(content)):
        style = ' style="white-space:pre"'
    # A browser drops a line feed that follows the opening tag, so one is given for that.
    return f'<div class="jp-RenderedText"><pre class="nbd-{kind}"{style}>\n{ansi.to_html(content)}\n</pre></div>'


def _kind(entry: Entry) -> str:
    if isinstance(entry, Gap):
        return "gap"
    if not isinstance(entry, Line):
        return "stdout"
    if entry.rewritten:
        # tqdm writes to stderr, but a bar is no warning.
        return "bar"
    return entry.stream


def split_off_latest_bars(
    rows: list[merge.Row], is_bar: Callable[[Entry], bool]
) -> tuple[list[merge.Row], list[merge.Row]]:
    """Return the rows for the box, and the bars to show below it, where they cannot scroll out of sight."""
    if sum(len(row.entries) for row in rows) <= merge.LONG:
        return rows, []
    bars: dict[tuple[int, ...], list[Entry]] = {}
    for ranks, entries in rows:
        bars.setdefault(ranks, []).extend(filter(is_bar, entries))
    pinned = [merge.Row(ranks, [bar]) for ranks in sorted(bars) for bar in bars[ranks][-_PINNED:]]
    taken = {id(row.entries[0]) for row in pinned}
    rest = []
    for ranks, entries in rows:
        left = [entry for entry in entries if id(entry) not in taken]
        if left:
            rest.append(merge.Row(ranks, left))
    return rest, pinned
