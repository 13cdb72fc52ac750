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
    first_bad: tuple[float, float] | None = None  # This is a NaN or an infinity.
    x_name: str = "step"
    marks: list[tuple[float, str]] = field(default_factory=list)  # where other cells changed the run, and which

    def add(self, x: float, value: float) -> None:
        self.points.append((x, value))
        if self.first_bad is None and isinstance(value, float) and not math.isfinite(value):
            self.first_bad = (x, value)
        if len(self.points) > 2 * CHART_POINTS:
            self.points = thin(self.points, CHART_POINTS)


Metric = dict[int, Curve]  # by rank


class _Series:
    """One rank's values of one metric.

    `step` makes an x axis only if it comes with every value and never goes back. That may cease to hold at any time,
    and thinning has dropped points by then, so the values are also kept by their count.
    """

    def __init__(self) -> None:
        self.by_step: Curve | None = Curve()
        self.by_count = Curve(x_name="report")
        self.count = 0

    def add(self, step: object, value: float) -> None:
        self.by_count.add(self.count, value)
        self.count += 1
        if self.by_step is None:
            return
        last_step = self.by_step.points[-1][0] if self.by_step.points else -math.inf
        if isinstance(step, int | float) and last_step <= step < math.inf:
            self.by_step.add(step, value)
        else:
            self.by_step = None

    def mark_last(self, label: str) -> None:
        for curve in (self.by_step, self.by_count):
            if curve:
                curve.marks.append((curve.points[-1][0], label))


class Metrics:
    def __init__(self) -> None:
        # The key is the name, and whether a framework logged it.
        self._series: dict[tuple[str, bool], dict[int, _Series]] = {}
        # A mark belongs to the n-th value of a series, so it comes back when a retry reports that value again.
        self._marks: dict[tuple[str, bool, int, int], list[str]] = {}

    def add(self, rank: int, values: dict[str, Any], automatic: bool) -> list[tuple[str, Curve]]:
        """Return the metrics that have just had their first NaN or infinity on this rank."""
        gone_bad = []
        for given_name, value in values.items():
            if given_name == "step" or not isinstance(value, int | float):
                continue
            name = text.encodable(given_name)
            by_rank = self._series.setdefault((name, automatic), {})
            if rank not in by_rank:
                by_rank[rank] = _Series()
            series = by_rank[rank]
            was_good = series.by_count.first_bad is None
            labels = self._marks.get((name, automatic, rank, series.count), ())
            series.add(values.get("step"), value)
            for label in labels:
                series.mark_last(label)
            if was_good and series.by_count.first_bad is not None:
                gone_bad.append((name, series.by_step or series.by_count))
        return gone_bad

    def mark(self, label: str) -> None:
        """Mark the next value of each metric."""
        for (name, automatic), by_rank in self._series.items():
            for rank, series in by_rank.items():
                self._marks.setdefault((name, automatic, rank, series.count), []).append(label)

    def forget(self, rank: int, *, automatic_too: bool) -> None:
        for (_, automatic), by_rank in self._series.items():
            if automatic_too or not automatic:
                by_rank.pop(rank, None)

    def of(self, ranks: Collection[int]) -> dict[str, Metric]:
        """Return these ranks' metrics. What the user reports under a name hides what a framework logs under it."""
        found = {}
        for (name, automatic), by_rank in self._series.items():
            is_hidden = automatic and (name, False) in self._series
            chosen = {rank: by_rank[rank] for rank in sorted(by_rank) if rank in ranks}
            if chosen and not is_hidden:
                found[name] = _on_one_axis(chosen)
        return found


def _on_one_axis(by_rank: dict[int, _Series]) -> Metric:
    by_step = {rank: series.by_step for rank, series in by_rank.items() if series.by_step is not None}
    if len(by_step) == len(by_rank):
        return by_step
    return {rank: series.by_count for rank, series in by_rank.items()}


def thin(points: Points, count: int) -> Points:
    """Reduce a curve to about `count` points that keep its ends, every spike and every gap.

    Taking every n-th point would lose those. So x is cut into equal stretches, and each keeps its lowest and its
    highest point. A NaN or an infinity counts as the lowest.
    """
    if len(points) <= count:
        return points
    finite = [x for x, _ in points if math.isfinite(x)]
    low = min(finite, default=0)
    span = (max(finite, default=0) - low) or 1
    stretches: dict[int, list[int]] = {}
    for index, (x, _) in enumerate(points):
        stretch = int((x - low) / span * (count // 2 - 1)) if math.isfinite(x) else 0
        stretches.setdefault(stretch, []).append(index)
    heights = [y if math.isfinite(y) else -math.inf for _, y in points]
    kept = {0, len(points) - 1}
    for indices in stretches.values():
        kept.add(min(indices, key=heights.__getitem__))
        kept.add(max(indices, key=heights.__getitem__))
    return [points[index] for index in sorted(kept)]
