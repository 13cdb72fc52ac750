"""The chart of `nbdist.report`: a panel for each metric, and a line for each rank.

It is an SVG inside an `<img>`, because an untrusted notebook loses inline SVG.
"""

import base64
import math
from collections.abc import Mapping
from html import escape

from . import ansi, palette
from .transcript import CHART_POINTS, thin

Points = list[tuple[float, float]]
MOST_PANELS = 6
_LETTERING = f'font-family="system-ui,sans-serif" font-size="11" fill="{palette.SHARED}"'
_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 170, 46, 14, 26, 22


def to_html(series: Mapping[str, Mapping[int, Points]], x_name: str) -> str:
    names = list(series)[:MOST_PANELS]
    columns = min(len(names), 2 if len(names) == 4 else 3)
    width = {1: 520, 2: 340}.get(columns, 250)
    panels = "".join(
        f'<g transform="translate({index % columns * width},{index // columns * _HEIGHT})">'
        f"{_panel(name, series[name], width, x_name)}</g>"
        for index, name in enumerate(names)
    )
    size = f'width="{columns * width}" height="{math.ceil(len(names) / columns) * _HEIGHT}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {_LETTERING}>{panels}</svg>'
    encoded = base64.b64encode(svg.encode(errors="replace")).decode()
    return f'<img class="nbd-chart" src="data:image/svg+xml;base64,{encoded}" alt="{escape(to_text(series))}">'


def to_text(series: Mapping[str, Mapping[int, Points]]) -> str:
    return "; ".join(f"{name}: {_latest(lines)}" for name, lines in series.items())


def _latest(lines: Mapping[int, Points]) -> str:
    values = [points[-1][1] for points in lines.values()]
    if any(not math.isfinite(value) for value in values):
        return ", ".join(sorted({f"{value:.4g}" for value in values if not math.isfinite(value)}))
    low, high = f"{min(values):.4g}", f"{max(values):.4g}"
    return low if low == high else f"{low} to {high}"


def ticks(low: float, high: float, about: int) -> list[float]:
    """Round numbers that span from `low` to `high`."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    rough = (high - low) / about
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _drawable(x: float, y: float) -> bool:
    return abs(x) < 1e300 and abs(y) < 1e300  # false for NaN too


def _panel(name: str, lines: Mapping[int, Points], width: int, x_name: str) -> str:
    heading = f'<tspan font-weight="600" font-size="12">{escape(ansi.strip(name)[:30])}</tspan>'
    title = f'<text x="{_LEFT}" y="14">{heading}<tspan dx="8">{_latest(lines)}</tspan></text>'
    lines = {
        rank: thin(points, max(40, min(CHART_POINTS, 4000 // len(lines)))) for rank, points in sorted(lines.items())
    }
    if not (finite := [point for points in lines.values() for point in points if _drawable(*point)]):
        return title
    xs, ys = zip(*finite, strict=True)
    levels, first, last = ticks(min(ys), max(ys), 4), min(xs), max(xs)

    def place(x: float, y: float) -> tuple[float, float]:
        across = (x - first) / (last - first) if last > first else 0.5
        return _LEFT + across * (width - _LEFT - _RIGHT), _TOP + (levels[-1] - y) / (levels[-1] - levels[0]) * (
            _HEIGHT - _TOP - _BOTTOM
        )

    parts = [title]
    for level in levels:
        _, y = place(first, level)
        parts.append(f'<path d="M{_LEFT} {y:.0f}.5H{width - _RIGHT}" stroke="{palette.SHARED}" opacity=".22"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.0f}" text-anchor="end">{level:.4g}</text>')
    marks = [mark for mark in ticks(first, last, width // 90) if first <= mark <= last]
    marks = [mark for mark in marks if mark.is_integer() or last - first < 1]
    for mark in marks:
        label = f"{x_name} {mark:g}" if mark == marks[0] else f"{mark:g}"
        parts.append(f'<text x="{place(mark, 0)[0]:.0f}" y="{_HEIGHT - 7}" text-anchor="middle">{label}</text>')
    for rank, points in lines.items():
        path, pen_down = "", False
        for point in points:
            if drawable := _drawable(*point):
                path += ("L{:.1f} {:.1f}" if pen_down else "M{:.1f} {:.1f}h0").format(*place(*point))
            pen_down = drawable
        weight = 5 if len(points) == 1 else 1.6 if len(lines) <= 8 else 1
        style = (
            f'stroke="{palette.colour(rank)}" stroke-width="{weight}" stroke-linecap="round" stroke-linejoin="round"'
        )
        parts.append(f'<path d="{path}" fill="none" {style} opacity=".9"/>')
    return "".join(parts)
