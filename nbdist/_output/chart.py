"""The chart of `nbdist.report`: a panel for each metric, with a line for each rank or the spread of many.

A panel is an SVG inside an `<img>`, because an untrusted notebook loses inline SVG. `view.js` unpacks it.
"""

import math
from collections.abc import Iterable, Mapping
from html import escape

from .._base import text
from . import ansi, axes, html_displays, palette
from .metrics import CHART_POINTS, Metric, Points, thin

MOST_PANELS = 12
_FEW = 8  # Up to this many ranks have colours that can be told apart.
# A panel's height and its margins, in pixels.
_HEIGHT = 150
_RIGHT = 16
_TOP = 8
_BOTTOM = 22
_BAD = "#e5484d"


def to_html(metrics: Mapping[str, Metric]) -> str:
    names = list(metrics)[:MOST_PANELS]
    width = {1: 520, 2: 360, 4: 360}.get(len(names), 270)
    panels = "".join(_panel(name, metrics[name], width) for name in names)
    style = "display:flex;flex-wrap:wrap"
    return f'<div class="nbd-charts tex2jax_ignore mathjax_ignore" style="{style}">{panels}</div>'


def to_text(metrics: Mapping[str, Metric]) -> str:
    return "; ".join(", ".join([f"{name}: {_latest(metric)}", *_bad(metric)]) for name, metric in metrics.items())


def _latest(metric: Metric) -> str:
    values = [curve.points[-1][1] for curve in metric.values()]
    if any(not math.isfinite(value) for value in values):
        return ", ".join(sorted({f"{value:.4g}" for value in values if not math.isfinite(value)}))
    low = f"{min(values):.4g}"
    high = f"{max(values):.4g}"
    return low if low == high else f"{low} to {high}"


def _x_name(metric: Metric) -> str:
    return next(iter(metric.values())).x_name


def _bad(metric: Metric) -> list[str]:
    """Say where each rank first reported a NaN or an infinity."""
    x_name = _x_name(metric)
    firsts = {rank: (curve.first_bad[0], str(curve.first_bad[1])) for rank, curve in metric.items() if curve.first_bad}
    groups = sorted(text.alike(firsts).items())
    return [f"{value} on {text.who(ranks)}, first at {x_name} {x:.10g}" for (x, value), ranks in groups[:4]]


def _changes(metric: Metric) -> list[tuple[float, str]]:
    return [(x, label) for x, label in next(iter(metric.values())).marks if _drawable(x, 0)]


def _described_changes(metric: Metric) -> list[str]:
    """Name the latest cells that changed the run."""
    return [f"{label} at {_x_name(metric)} {x:.10g}" for x, label in _changes(metric)[-4:]]


def _drawable(x: float, y: float) -> bool:
    return abs(x) < 1e300 and abs(y) < 1e300  # This is false for NaN too.


def _panel(name: str, metric: Metric, width: int) -> str:
    latest = f'<span class="nbd-crowd">latest {_latest(metric)}</span>' + "".join(
        f'<span class="nbd-s{rank}" style="display:none">latest {_latest({rank: curve})}</span>'
        for rank, curve in metric.items()
    )
    parts = [f'<div style="display:flex;flex-wrap:wrap"><b>{escape(ansi.strip(name))}&nbsp;&nbsp;</b>{latest}</div>']
    count = max(40, min(CHART_POINTS, 1600 // len(metric)))
    lines = {rank: thin(curve.points, count) for rank, curve in metric.items()}
    all_points = [point for points in lines.values() for point in points]
    finite = [point for point in all_points if _drawable(*point)]
    if finite:
        marks = {}  # for each rank, the x of its first NaN or infinity
        for rank, curve in metric.items():
            if curve.first_bad and _drawable(curve.first_bad[0], 0):
                marks[rank] = curve.first_bad[0]
        plot = _Plot(finite, [*marks.values(), *(x for x, _ in _changes(metric))], width, _x_name(metric))
        legend = plot.draw(lines)
        for rank, x in marks.items():
            plot.mark(rank, x)
        for x, _ in _changes(metric):
            plot.divide(x)
        parts += [plot.image(to_text({name: metric})), f'<div class="nbd-crowd">{" &nbsp;".join(legend)}</div>']
    parts += [f'<div style="color:{_BAD}">▼ {words}</div>' for words in _bad(metric)]
    parts += [f"<div>┆ {escape(words)}</div>" for words in _described_changes(metric)]
    return f'<div class="nbd-panel" style="width:{width}px">{"".join(parts)}</div>'


def _key(sign: str, colour: str, words: str) -> str:
    return f'<span style="white-space:nowrap"><span style="color:{colour}">{sign}</span> {words}</span>'


class _Plot:
    """Collects the SVG shapes of one panel, beginning with its grid and its axes' labels."""

    def __init__(self, finite: Points, marks: Iterable[float], width: int, x_name: str) -> None:
        self._y = axes.for_values([y for _, y in finite])
        xs = [*(x for x, _ in finite), *marks]
        self._x = axes.for_steps(min(xs), max(xs), width // 90)
        self._width = width
        self._x_name = x_name
        self._left = 14 + round(6.3 * max(map(len, self._y.ticks.values())))
        self._parts: list[str] = []
        for level, label in self._y.ticks.items():
            y = self._down(level)
            self._parts.append(
                f'<path d="M{self._left} {y:.0f}.5H{width - _RIGHT}" stroke="{palette.SHARED}" opacity=".22"/>'
            )
            self._parts.append(f'<text x="{self._left - 6}" y="{y + 4:.0f}" text-anchor="end">{label}</text>')
        for index, (mark, label) in enumerate(self._x.ticks.items()):
            words = label if index else f"{x_name} {label}"
            self._parts.append(
                f'<text x="{self._across(mark):.0f}" y="{_HEIGHT - 7}" text-anchor="middle">{words}</text>'
            )

    def _across(self, x: float) -> float:
        return self._left + self._x.share(x) * (self._width - self._left - _RIGHT)

    def _down(self, y: float) -> float:
        return _HEIGHT - _BOTTOM - self._y.share(y) * (_HEIGHT - _TOP - _BOTTOM)

    def draw(self, lines: Mapping[int, Points]) -> list[str]:
        """Draw the ranks' curves, and return the legend. With many ranks, only outliers show beside the spread."""
        if len(lines) > _FEW:
            named = self._draw_spread(lines)
            legend = [_key("━", palette.SHARED, f"median of {len(lines)} ranks"), _key("▒", palette.SHARED, "spread")]
            legend += [_key("━", palette.colour(rank), f"rank {rank} (outlier)") for rank in named]
        else:
            named = list(lines)
            legend = [_key("━", palette.colour(rank), f"rank {rank}") for rank in named]
        for rank, points in lines.items():
            shown = f'class="nbd-of nbd-r{rank}"' if rank in named else f'class="nbd-s{rank}" display="none"'
            self._line(points, f"rank {rank}", palette.colour(rank), shown)
        if self._y.is_log:
            legend.append("log scale")
        return legend

    def _draw_spread(self, lines: Mapping[int, Points]) -> list[int]:
        """Draw the median and the band around it, and return the ranks that are outliers."""
        finite = {}
        for rank, points in lines.items():
            drawable = sorted(point for point in points if _drawable(*point))
            if drawable:
                finite[rank] = drawable
        spread = axes.spread(finite, self._y)
        band = self._path([*spread.low, *reversed(spread.high)])
        self._parts.append(f'<path class="nbd-crowd" d="{band}z" fill="{palette.SHARED}" opacity=".3"/>')
        self._line(spread.median, "median", palette.SHARED, 'class="nbd-crowd"')
        return spread.outliers

    def _path(self, points: Points) -> str:
        """Return SVG path data, with a gap at each point that cannot be drawn. `h0` makes a lone point show."""
        path = ""
        pen_down = False
        for x, y in points:
            if not _drawable(x, y):
                pen_down = False
                continue
            position = f"{self._across(x):.1f} {self._down(y):.1f}"
            path += f"L{position}" if pen_down else f"M{position}h0"
            pen_down = True
        return path

    def _line(self, points: Points, who: str, colour: str, attributes: str) -> None:
        values = " ".join(f"{x:.10g},{y:.5g}" for x, y in points if _drawable(x, y))
        stroke = f'stroke="{colour}" stroke-width="{5 if len(points) == 1 else 1.6}" stroke-linecap="round"'
        facts = f'data-who="{who}" data-points="{values}"'
        self._parts.append(f'<path {attributes} d="{self._path(points)}" fill="none" {stroke} opacity=".9" {facts}/>')

    def mark(self, rank: int, x: float) -> None:
        shape = f"M{self._across(x):.1f} {_HEIGHT - _BOTTOM}V{_TOP}l-3 -6h6l-3 6"
        self._parts.append(f'<path class="nbd-of nbd-r{rank}" d="{shape}" stroke="{_BAD}" fill="{_BAD}"/>')

    def divide(self, x: float) -> None:
        shape = f"M{self._across(x):.1f} {_HEIGHT - _BOTTOM}V{_TOP}"
        self._parts.append(f'<path d="{shape}" stroke="{palette.SHARED}" stroke-dasharray="3 3"/>')

    def image(self, description: str) -> str:
        more = f'class="nbd-chart" data-x="{self._x_name}" stroke-linejoin="round"'
        return html_displays.drawing("".join(self._parts), self._width, _HEIGHT, description, "nbd-chart", more)
