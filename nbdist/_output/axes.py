"""The chart's arithmetic: scales, ticks, and the spread of many ranks."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from .metrics import Points

_LOG_RATIO = 100  # The scale is logarithmic if the largest value is at least this many times the smallest.
_MOST_OUTLIERS = 4


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def share(self, value: float) -> float:
        """Return where a value lies on the axis, from 0 at the low end to 1 at the high one."""
        low, high = self.low, self.high
        if self.is_log:
            value, low, high = map(math.log10, (value, low, high))
        return (value - low) / (high - low) if high > low else 0.5


def _round_numbers(low: float, high: float, about: int) -> list[float]:
    """Return evenly spaced round numbers that span from `low` to `high`, in roughly `about` steps."""
    if high - low <= max(1e-9 * max(abs(low), abs(high)), 1e-300):  # The values are as good as constant.
        low -= _margin(low)
        high += _margin(high)
    rough = (high - low) / about
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _margin(value: float) -> float:
    return max(abs(value) / 10, 1e-290) if value else 1


def _labelled(ticks: list[float], least: int) -> dict[float, str]:
    """Label the ticks with at least `least` digits, and with more if it takes more to show each one's true value."""
    step = min((high - low for low, high in pairwise(ticks)), default=1)
    for digits in range(least, 17):
        labels = {tick: f"{tick:.{digits}g}" for tick in ticks}
        if all(abs(float(label) - tick) < step / 100 for tick, label in labels.items()):
            break
    return labels


def for_values(values: list[float]) -> Axis:
    low, high = min(values), max(values)
    if low < 1e-300 or high < _LOG_RATIO * low:
        ticks = _round_numbers(low, high, 4)
        return Axis(ticks[0], ticks[-1], _labelled(ticks, 4))
    first = math.floor(math.log10(low))
    last = math.ceil(math.log10(high))
    ticks = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 5))]
    return Axis(10.0**first, 10.0**last, {tick: f"{tick:g}" for tick in ticks}, is_log=True)


def for_steps(first: float, last: float, about: int) -> Axis:
    ticks = [tick for tick in _round_numbers(first, last, about) if first <= tick <= last]
    if last - first >= 1:
        ticks = [tick for tick in ticks if tick.is_integer()]
    return Axis(first, last, _labelled(ticks, 7))


class Envelope(NamedTuple):
    """The median of many ranks' curves, and the band in which all but the outliers lie."""

    median: Points
    low: Points
    high: Points
    outliers: list[int]


def spread(lines: Mapping[int, Points], axis: Axis) -> Envelope:
    """Summarize more curves than a chart could tell apart.

    The ranks may have reported at different steps, so each curve is interpolated at the same ones. An outlier is a rank
    that lies much further from the median than most do, measured as the axis draws it.
    """
    import numpy as np

    steps = np.array(sorted({x for points in lines.values() for x, _ in points}), float)
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, 120).round().astype(int))]
    columns = (np.array(own, float).T for own in lines.values())
    values = np.array([np.interp(steps, xs, ys, np.nan, np.nan) for xs, ys in columns])
    median = np.nanmedian(values, axis=0)
    scaled = np.vectorize(axis.share, otypes=[float])
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(abs(scaled(values) - scaled(median)))
    odd = np.zeros(len(lines), bool)
    # The mean distance finds a rank that drifts away, and the greatest distance finds a spike.
    for distance, least in ((gaps.mean(axis=1), 0.03), (gaps.max(axis=1), 0.2)):
        odd |= distance > max(least, 4 * np.median(distance))
    outliers = [index for index in np.argsort(-gaps.mean(axis=1)) if odd[index]][:_MOST_OUTLIERS]
    usual = np.vstack([np.delete(values, np.array(outliers, int), axis=0), median])
    curves = (median, np.nanmin(usual, axis=0), np.nanmax(usual, axis=0))
    middle, low, high = (list(zip(steps.tolist(), curve.tolist(), strict=True)) for curve in curves)
    return Envelope(middle, low, high, sorted(list(lines)[index] for index in outliers))
