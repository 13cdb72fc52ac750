"""The chart's arithmetic: scales, ticks, and the spread of many ranks."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from .metrics import Points

_DECADES = 100  # times the smallest value, from which the scale is logarithmic
_MOST_OUTLIERS = 4


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def share(self, value: float) -> float:
        """0 at the low end, and 1 at the high one."""
        value, low, high = (math.log10(one) if self.is_log else one for one in (value, self.low, self.high))
        return (value - low) / (high - low) if high > low else 0.5


def _round_numbers(low: float, high: float, about: int) -> list[float]:
    """They span from `low` to `high`."""
    if high - low <= max(1e-9 * max(abs(low), abs(high)), 1e-300):
        low, high = (
            low - (max(abs(low) / 10, 1e-290) if low else 1),
            high + (max(abs(high) / 10, 1e-290) if high else 1),
        )
    rough = (high - low) / about
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _labelled(ticks: list[float], least: int) -> dict[float, str]:
    """With as many digits as it takes to be true to each."""
    step = min((high - low for low, high in pairwise(ticks)), default=1)
    digits = next((n for n in range(least, 16) if all(abs(float(f"{t:.{n}g}") - t) < step / 100 for t in ticks)), 16)
    return {tick: f"{tick:.{digits}g}" for tick in ticks}


def for_values(values: list[float]) -> Axis:
    low, high = min(values), max(values)
    if low < 1e-300 or high < _DECADES * low:
        ticks = _round_numbers(low, high, 4)
        return Axis(ticks[0], ticks[-1], _labelled(ticks, 4))
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    ticks = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 5))]
    return Axis(10.0**first, 10.0**last, {tick: f"{tick:g}" for tick in ticks}, is_log=True)


def for_steps(first: float, last: float, about: int) -> Axis:
    ticks = [tick for tick in _round_numbers(first, last, about) if first <= tick <= last]
    return Axis(first, last, _labelled([tick for tick in ticks if tick.is_integer() or last - first < 1], 7))


class Spread(NamedTuple):
    median: Points
    low: Points  # of the ranks that are no outliers
    high: Points
    outliers: list[int]


def spread(lines: Mapping[int, Points], axis: Axis) -> Spread:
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
    for distance, least in ((gaps.mean(axis=1), 0.03), (gaps.max(axis=1), 0.2)):  # a drift, and a spike
        odd |= distance > max(least, 4 * np.median(distance))
    outliers = [index for index in np.argsort(-gaps.mean(axis=1)) if odd[index]][:_MOST_OUTLIERS]
    usual = np.vstack([np.delete(values, np.array(outliers, int), axis=0), median])
    curves = (median, np.nanmin(usual, axis=0), np.nanmax(usual, axis=0))
    middle, low, high = (list(zip(steps.tolist(), curve.tolist(), strict=True)) for curve in curves)
    return Spread(middle, low, high, sorted(list(lines)[index] for index in outliers))
