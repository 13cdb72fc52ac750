"""Counts a cell's optimizer steps, and can end a training loop after a given one.

An interrupt would find each rank at another point of the loop, and leave the replicas different. So the notebook
first sends Hold, to which each rank answers with its count of steps, and then names a step that none has got past.
After that step, a trace function raises KeyboardInterrupt as soon as the loop begins its next iteration. The
same trace function finds the place for a snapshot in a loop that is inside a function.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._base import stacks
from .._compat import torch_text
from .._protocol import messages as m
from .._protocol import pauses

_DECISION_TIME = 1.0  # seconds for which a held rank waits to hear after which step it is to stop


class Steps:
    def __init__(self) -> None:
        self.on_first_step: Callable[[Any], None] = lambda _: None  # called once for each optimizer in each cell
        # These two get the optimizer.
        self.before_step: Callable[[Any], None] = lambda _: None
        self.after_step: Callable[[Any], None] = lambda _: None
        self.gate: Callable[[], None] = lambda: None  # It waits until the gradients are surely right, or raises.
        # These two get the frame of the loop whose iteration has just ended.
        self.before_stop: Callable[[FrameType], None] = lambda _: None
        self.after_iteration: Callable[[FrameType], None] | None = None  # It is set only while a pause is wanted.
        self._is_paused = False
        self._is_stopping = False
        self._decided = threading.Event()
        self._tracing = False
        self.begin_cell()

    def hook_optimizers(self) -> None:
        register_optimizer_step_pre_hook(self._begin_step)
        register_optimizer_step_post_hook(self._count)

    def begin_cell(self) -> None:
        self.counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self.total = 0
        self.has_begun_any = False
        self.torn = False  # The cell ended inside a step.
        self.stopped = False  # The cell was stopped cleanly, at the end of an iteration.
        self._last_step = time.monotonic()
        self._interval = 0.0  # seconds between steps
        self._limit = math.inf  # the step after which to stop
        self._is_stopping = False
        self._decided.set()

    def end_cell(self, frames: Iterable[FrameType]) -> None:
        """`frames` are those of the cell's error, innermost first."""
        self._limit = math.inf
        self.torn = is_updating(frames)
        self._stop_tracing()

    def _stop_tracing(self) -> None:
        if self._tracing:
            self._tracing = False
            sys.settrace(None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside does not count towards the pace of the loop."""
        began = time.monotonic()
        self._is_paused = True
        try:
            yield
        finally:
            self._last_step += time.monotonic() - began
            self._is_paused = False

    def wait_in_pause(self, wait: Callable[[], object]) -> None:
        """By this frame, the functions below know that the step beneath it is not the running code's."""
        with self.paused():
            wait()

    def hold(self, _: m.Hold) -> m.Pace:
        """Called on the control thread. After its next step, the rank waits for `stop_after`."""
        has_left_the_loop = time.monotonic() - self._last_step > 2 * self._interval + 0.5
        if (has_left_the_loop and not self._is_paused) or not self.total:
            return m.Pace(steps=0, seconds=0.0)
        self._decided.clear()
        total = self.total  # The main thread may move it at any moment.
        self._limit = total + 1
        return m.Pace(steps=total, seconds=self._interval)

    def stop_after(self, steps: float) -> None:
        self._limit = steps
        self._decided.set()

    def _begin_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Pass the gate. If the step has a closure, the gradients come from that, so the gate must follow it."""
        if torch.compiler.is_compiling():
            return None
        self.has_begun_any = True
        self.before_step(optimizer)
        if len(args) == 2 and callable(args[1]):
            return (args[0], partial(self._run_closure, args[1])), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._run_closure, kwargs["closure"])}
        self.pass_gate()
        return None

    def _run_closure(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Lightning runs its forward and backward passes in a closure, before the step has changed anything."""
        loss = closure(*args, **kwargs)
        self.gate()
        return loss

    def pass_gate(self) -> None:
        """By this frame, `is_updating` knows that a step has not begun yet."""
        self.gate()

    def _count(self, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if optimizer not in self.counts:
            self.on_first_step(optimizer)
        self.counts[optimizer] = self.counts.get(optimizer, 0) + 1
        now = time.monotonic()
        # Two optimizers step right after each other, so a short interval counts only by and by.
        self._interval = max(now - self._last_step, self._interval / 2)
        self._last_step = now
        self.total += 1
        self.after_step(optimizer)
        if pauses.reach is not None:
            pauses.reach(pauses.STEP)
        is_wanted = self.total >= self._limit or self.after_iteration is not None
        if not is_wanted or threading.current_thread() is not threading.main_thread():
            return
        if self.total >= self._limit:
            self._decided.wait(_DECISION_TIME)
        self._is_stopping = self.total >= self._limit
        if self._tracing or sys.gettrace() is None:  # A debugger's trace function is left alone.
            self._watch_loops(sys._getframe(1))

    def _watch_loops(self, innermost: FrameType) -> None:
        """Trace every caller of the step, since the training loop may be in any of them."""
        for frame in _above_pause(stacks.walk(innermost.f_back)):
            if not stacks.is_hidden(frame.f_code.co_filename):
                frame.f_trace = partial(self._trace, frame.f_lasti)
        self._tracing = True
        sys.settrace(lambda *_: None)  # A frame's own trace function is called only while there is a global one.

    def _trace(self, step_at: int, frame: FrameType, event: str, _: object) -> Any:
        """An iteration is over once a frame is back before the place from which it took the step."""
        if event != "line" or frame.f_lasti >= step_at:
            return frame.f_trace
        if not self._is_stopping:
            self._end_iteration(frame)
            return None
        counts = set(self.counts.values())
        if max(counts, default=0) - 1 in counts:  # An optimizer lags, so this is only a loop over the optimizers.
            return frame.f_trace
        self.stopped = True
        self.before_stop(frame)
        raise KeyboardInterrupt

    def _end_iteration(self, frame: FrameType) -> None:
        for traced in stacks.walk(frame):
            traced.f_trace = None
        self._stop_tracing()
        callback = self.after_iteration  # The control thread may clear it at any moment.
        if callback is not None:
            callback(frame)


def _above_pause(frames: Iterable[FrameType]) -> Iterator[FrameType]:
    return takewhile(lambda frame: frame.f_code is not Steps.wait_in_pause.__code__, frames)


def steps_under_way(frames: Iterable[FrameType]) -> int:
    """Count the optimizers' steps that these frames, innermost first, are in. One step may take another."""
    codes = (frame.f_code for frame in _above_pause(frames))
    return sum(torch_text.is_optimizer_step(code.co_filename, code.co_name) for code in codes)


def is_updating(frames: Iterable[FrameType]) -> bool:
    """Whether these frames, innermost first, are in the middle of an optimizer's or scheduler's step."""
    frames = list(_above_pause(frames))
    codes = [frame.f_code for frame in frames]
    if any(code is Steps.pass_gate.__code__ for code in codes):
        # The step at the gate has changed nothing. But it may be part of another optimizer's step, which has.
        return steps_under_way(frames) > 1
    for code in codes:
        if code is Steps._run_closure.__code__:
            return False
        if torch_text.is_step(code.co_filename, code.co_name):
            return True
    return False
