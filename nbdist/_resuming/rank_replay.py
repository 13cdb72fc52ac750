"""Lets a loop over a generator keep its place. Saved folders name the classes here.

A generator cannot be stored. But one that a loop's header made can be made again, and run to the same place under the
random state that it had each time. Its last item must then come out as it did, or the cell is not resumed.
"""

import random
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._base import debug_log
from .._compat import rank_loaders
from .._serialize import pickling

_QUICK = 2e-4  # seconds; in iterations that are quicker than this, noting the random state would take too long
_DRAWS_KEPT = 32

Randomness = dict[str, Any]  # the states of random generators


def randomness(device: torch.device, generators: dict[str, Any]) -> Randomness:
    """Capture the process's random generators, and these variables. The result is quick to make and to compare."""
    kind, key, *rest = np.random.get_state()
    states: Randomness = {name: rank_loaders.state_of(generator) for name, generator in generators.items()}
    states["<python>"] = random.getstate()
    states["<numpy>"] = (kind, np.asarray(key).tobytes(), *rest)
    states["<cpu>"] = rank_loaders.state_of(torch.default_generator)
    if device.type != "cpu":
        states["<device>"] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
    return states


def set_randomness(states: Randomness, device: torch.device, namespace: dict[str, Any]) -> None:
    kind, key, index, has_gauss, gauss = states["<numpy>"]
    np.random.set_state((kind, np.frombuffer(key, np.uint32), index, has_gauss, gauss))
    random.setstate(states["<python>"])
    rank_loaders.set_state(torch.default_generator, states["<cpu>"])
    if "<device>" in states and device.type != "cpu":
        state = torch.frombuffer(bytearray(states["<device>"]), dtype=torch.uint8)
        torch.get_device_module(device).set_rng_state(state, device)
    for name in states.keys() & namespace.keys():
        rank_loaders.set_state(namespace[name], states[name])


@dataclass
class ReplayRecord:
    """All that is stored of a generator."""

    key: str
    source: Any  # the object whose `__iter__` it is, or None if the header must be evaluated again
    atoms: dict[str, Any]  # the numbers and strings that the header read
    start: Randomness
    draws: dict[int, Randomness]  # by index, the state before the latest items for which it drew random numbers
    count: int = 0
    digest: int | None = None  # of the last item

    @classmethod
    def new(cls, source: Any, atoms: dict[str, Any], start: Randomness) -> "ReplayRecord":
        return cls(uuid.uuid4().hex, source, atoms, start, {})


class Unrepeatable(Exception):
    """A generator did not come to the same place again."""


class RecordedGenerator:
    """Gives a generator's items, and notes what a replay needs."""

    def __init__(self, iterator: Iterator[Any], record: ReplayRecord, capture: Callable[[], Randomness]) -> None:
        self.iterator = iterator
        self._record = replace(record, draws=dict(record.draws))
        self._capture = capture
        self._last: list[Any] = []  # the last item, if it has not been hashed yet
        self._fetched_at = 0.0
        self._is_changed_in_place: bool | None = None  # whether the loop changes its items

    @property
    def place(self) -> tuple[str, int]:
        return self._record.key, self._record.count

    def __iter__(self) -> "RecordedGenerator":
        return self

    def __next__(self) -> Any:
        record = self._record
        self._see_if_items_change()
        if time.monotonic() - self._fetched_at < _QUICK:
            item = next(self.iterator)
        else:
            before = self._capture()
            item = next(self.iterator)
            if _differ(before, self._capture()):
                self._note_draw(before)
        record.count += 1
        self._fetched_at = time.monotonic()
        self._last = [item]
        if self._is_changed_in_place is not False:
            record.digest = _digest(item)
        return item

    def _see_if_items_change(self) -> None:
        """Hashing can wait for a safe point, unless the loop changes its items. The first one shows that."""
        if self._is_changed_in_place is None and self._last:
            self._is_changed_in_place = _digest(self._last[0]) != self._record.digest

    def _note_draw(self, before: Randomness) -> None:
        draws = self._record.draws
        draws[self._record.count] = before
        if len(draws) > _DRAWS_KEPT:
            del draws[list(draws)[1]]  # The first stays, since it is usually the one that shuffles.

    def record(self) -> ReplayRecord:
        record = replace(self._record, draws=dict(self._record.draws))
        if self._last and self._is_changed_in_place is False:
            record.digest = _digest(self._last[0])
        return record


def replay(iterator: Iterator[Any], record: ReplayRecord, set_state: Callable[[Randomness], None]) -> None:
    """Bring a new generator to the recorded place. Raises Unrepeatable."""
    item = None
    for index in range(record.count):
        if index in record.draws:
            set_state(record.draws[index])
        try:
            item = next(iterator)
        except StopIteration:
            raise Unrepeatable(f"it ended after {index:,} of {record.count:,} items") from None
    if record.count and record.digest is None:
        raise Unrepeatable("its items cannot be pickled, and so cannot be compared")
    if record.count and _digest(item) != record.digest:
        raise Unrepeatable(f"item {record.count:,} came out differently")


def _digest(item: Any) -> int | None:
    with debug_log.ignoring_errors("hashing a generator's item"):
        return pickling.digest(item)
    return None


def _differ(before: Randomness, after: Randomness) -> bool:
    try:
        return before != after
    except ValueError:  # The state of one of NumPy's generators holds an array.
        return repr(before) != repr(after)
