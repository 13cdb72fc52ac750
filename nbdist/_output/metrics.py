"""The reported numbers that the chart draws."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from .._base import text

Points = list[tuple[float, float]]
CHART_POINTS = 400


@dataclass
class Curve:
    points: Points = field(default_factory=list)
    first_bad: tuple[float, float] | None = None  # a NaN or an infinity


Metric = dict[int, Curve]  # by rank


class Metrics:
    def __init__(self) -> None:
        self.x_name = "report"
        self._curves: dict[tuple[str, bool], Metric] = {}

    def add(self, rank: int, values: dict[str, Any], ordinal: int, automatic: bool) -> None:
        if isinstance(step := values.get("step"), int | float):
            self.x_name = "step"
        for name, value in values.items():
            if name != "step" and isinstance(value, int | float):
                curve = self._curves.setdefault((text.encodable(name), automatic), {}).setdefault(rank, Curve())
                curve.points.append((step if isinstance(step, int | float) else ordinal, value))
                if curve.first_bad is None and isinstance(value, float) and not math.isfinite(value):
                    curve.first_bad = curve.points[-1]
                if len(curve.points) > 2 * CHART_POINTS:
                    curve.points = thin(curve.points, CHART_POINTS)

    def of(self, ranks: Collection[int]) -> dict[str, Metric]:
        """What the user reports under a name hides what a framework logs under it."""
        found = {
            name: {rank: curves[rank] for rank in sorted(curves) if rank in ranks}
            for (name, automatic), curves in self._curves.items()
            if not automatic or (name, False) not in self._curves
        }
        return {name: curves for name, curves in found.items() if curves}


def thin(points: Points, count: int) -> Points:
    """About `count` points that keep the ends, every spike and every gap: the extremes of equal stretches of x."""
    if len(points) <= count:
        return points
    finite = [x for x, _ in points if math.isfinite(x)] or [0]
    low, span = min(finite), (max(finite) - min(finite)) or 1
    stretches: dict[int, list[int]] = {}
    for index, (x, _) in enumerate(points):
        stretches.setdefault(int((x - low) / span * (count // 2 - 1)) if math.isfinite(x) else 0, []).append(index)
    kept = {0, len(points) - 1}
    for indices in stretches.values():
        kept.add(min(indices, key=lambda i: points[i][1] if math.isfinite(points[i][1]) else -math.inf))
        kept.add(max(indices, key=lambda i: points[i][1] if math.isfinite(points[i][1]) else -math.inf))
    return [points[index] for index in sorted(kept)]
