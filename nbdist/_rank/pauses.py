"""The places in a cell at which a rank lets the notebook run other work."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .._base import stacks
from .._collectives.rank_process_groups import RankGroups
from .._faults import rank_steps
from .._protocol import messages as m
from .._protocol import pauses
from .._protocol.channel import Caller


class Pauses:
    def __init__(self, caller: Caller, groups: RankGroups, steps: rank_steps.Steps) -> None:
        self.answer: Callable[[int, m.Request[Any]], None] = lambda *_: None  # for the requests that come in a pause
        self.after_pause: Callable[[], object] = lambda: None
        self.counts: Counter[str] = Counter()  # A resume sets these to its position's.
        self._caller = caller
        self._groups = groups
        self._steps = steps
        self._pid = os.getpid()
        self._expected = pauses.Expect(False)
        self._planned: frozenset[m.Moment] = frozenset()
        self._is_counting = False

    def expect(self, request: pauses.Expect) -> m.Done:
        """Called on the control thread."""
        self._expected = request
        return m.Done()

    def begin_cell(self, planned: frozenset[m.Moment]) -> None:
        self.counts.clear()
        self._planned = planned
        self._is_counting = True

    def end_cell(self) -> None:
        self._is_counting = False

    def reach(self, kind: str) -> None:
        """Count a step or a report, and pause at it if the notebook wants that. By the count, all pause at the same."""
        if not self._is_counting or threading.current_thread() is not threading.main_thread():
            return
        self.counts[kind] += 1
        if not (self._expected.is_wanted or self._planned) or os.getpid() != self._pid:
            return
        moment = m.Moment(kind, self.counts[kind])
        is_planned = moment in self._planned
        if is_planned or self._is_expected(moment):
            self._is_counting = False
            try:
                question = pauses.Paused(moment, self._groups.counter.traffic(), is_planned)
                self._steps.wait_in_pause(lambda: self._caller.wait_for(question, self.answer))
            finally:
                self.after_pause()
                self._is_counting = True

    def _is_expected(self, moment: m.Moment) -> bool:
        """A report in a training loop may come between a forward and a backward pass, so its step is preferred.

        A step inside another, as ZeRO takes, comes before the ranks have exchanged their new weights.
        """
        expected = self._expected
        if not expected.is_wanted:
            return False
        if moment.kind == pauses.REPORT:
            return not (self._steps.total and torch.is_grad_enabled())
        return moment.number >= expected.from_step and rank_steps.steps_under_way(stacks.walk(sys._getframe())) <= 1
