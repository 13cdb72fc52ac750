"""Pauses the running cell for a snapshot: at a safe point, or else between two iterations of a function's loop."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch

from .._collectives.rank_process_groups import RankGroups
from .._faults.rank_replicas import Replicas
from .._protocol import messages as m
from .._protocol.channel import Caller
from .._protocol.safe_points import POSITION, Offer, WantPause
from .._protocol.traffic import Traffic
from .._snapshots import rank_process
from .rank_loops import LoopPosition, Loops

Serving = Callable[[], AbstractContextManager[Callable[[Any], object]]]


class Pausing:
    def __init__(
        self,
        namespace: dict[str, Any],
        loops: Loops,
        replicas: Replicas,
        groups: RankGroups,
        caller: Caller,
        serving: Serving,
    ) -> None:
        """`serving` gives the function that answers the requests of a snapshot or a save."""
        self._namespace = namespace
        self._loops = loops
        self._steps = replicas.steps
        self._gradients = replicas.gradients
        self._groups = groups
        self._caller = caller
        self._serving = serving
        self._pid = os.getpid()
        self._wanted = 0  # the number of the pause
        self._steps.before_stop = self._keep_position

    def want(self, request: WantPause) -> Traffic:
        """Called on the control thread."""
        self._wanted = request.number
        self._loops.at_boundary = self._at_boundary if request.number else None
        self._steps.after_iteration = self._between_steps if request.number and request.between_steps else None
        return self._groups.counter.counts()

    def begin_cell(self, run: m.Run) -> None:
        self.want(WantPause(run.course.first_pause))

    def _at_boundary(self) -> None:
        is_accumulating = self._steps.total and self._gradients.await_step
        if self._wanted and not is_accumulating:
            position = self._loops.position(self._wanted)
            self._pause(position, position.summary.where)

    def _between_steps(self, frame: FrameType) -> None:
        if not self._loops.is_at_boundary(frame):
            self._pause(None, f"optimizer step {self._steps.total:,}")

    def _keep_position(self, frame: FrameType) -> None:
        if self._loops.is_at_boundary(frame):
            self._loops.keep_for_stop(self._loops.position(f"the stop after step {self._steps.total}"))

    def _pause(self, position: LoopPosition | None, where: str) -> None:
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return
        offer = Offer(
            number=self._wanted,
            traffic=self._groups.counter.counts(),
            where=where,
            position=None if position is None else position.summary,
            is_in_loop=self._loops.is_in_loop,
        )
        try:
            with self._steps.paused(), self._showing(position), self._serving() as serve, _without_trace():
                self._caller.ask(offer, serve)
        except KeyboardInterrupt:
            if position is not None:
                self._loops.keep_for_stop(position)
            raise

    @contextmanager
    def _showing(self, position: LoopPosition | None) -> Iterator[None]:
        """Make the position a variable, in place of one that an earlier cell has left."""
        earlier = self._namespace.pop(POSITION, None)
        try:
            if position is not None:
                self._namespace[POSITION] = position
            yield
        finally:
            self._namespace.pop(POSITION, None)
            if earlier is not None:
                self._namespace[POSITION] = earlier


@contextmanager
def _without_trace() -> Iterator[None]:
    """What a snapshot runs of the user's code must not change the training."""
    with rank_process.generators_kept(), torch.set_grad_enabled(torch.is_grad_enabled()):
        yield
