"""Delivers an interrupt to the user's code, and never to ours or into the middle of an optimizer's step."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType

import psutil

from .._base import helper_thread, stacks
from .._faults import rank_steps

_NUDGE, _NUDGE_PERIOD = signal.SIGWINCH, 0.05  # a signal that nothing without a terminal uses


class Interrupts:
    def __init__(self, steps: rank_steps.Steps) -> None:
        self.request = 0  # the number of the request that the main thread works on
        self.deferring = False
        self._steps = steps
        self._wanted = self._urgent = -1
        self._owed = -1  # the request that the next nudge interrupts
        self._abandoned: set[int] = set()  # several, since the main thread can lag behind
        self._open = False
        self._since = 0.0
        self._in_flight = False  # SIGINT was sent, and no handler has run yet
        self._report_unraisable, sys.unraisablehook = sys.unraisablehook, self._catch_unraisable
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(_NUDGE, self._handle_nudge)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        signal.signal(signal.SIGINT, self._handle)  # Lightning leaves it ignored
        self._since = time.time()
        try:
            self._open = True
            if self._wanted == self.request or self.request in self._abandoned:  # that overtook its request
                raise KeyboardInterrupt
            yield
        finally:
            self._open = self._in_flight = self.deferring = False
            signal.signal(signal.SIGINT, self._handle)

    def send(self, request: int, urgent: bool) -> None:
        """Called on the control thread."""
        self._wanted, self._urgent = request, request if urgent else self._urgent
        if self._open and self.request == request:
            self._in_flight = True
            _signal_main_thread(signal.SIGINT)
            helper_thread.start(partial(self._nudge, request))
            self._interrupt_commands()

    def abandon(self, request: int) -> None:
        """Like `send`, for a request of ours that the next may follow at any moment."""
        self._abandoned = {request, *(one for one in self._abandoned if one >= self.request)}
        if self._open and self.request == request:
            self._wanted = self._owed = request
            _signal_main_thread(_NUDGE)
            helper_thread.start(partial(self._nudge, request))

    def _nudge(self, request: int) -> None:
        """A signal that comes just before a blocking call does not end it. The next one does."""
        while self._open and self.request == request:
            time.sleep(_NUDGE_PERIOD)
            if self._in_flight or self._owed == request:
                _signal_main_thread(_NUDGE)

    def _interrupt_commands(self) -> None:
        """`os.system` ignores the signal until its command ends. Workers that outlive a cell are spared."""
        me = psutil.Process()
        for child in me.children():
            with suppress(psutil.Error):
                # Start times are only good to a second.
                if child.cmdline()[1:2] == ["-c"] and child.name() == "sh" and child.create_time() > self._since - 1:
                    for process in (*child.children(recursive=True), child):
                        process.send_signal(signal.SIGINT)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        self._in_flight, self._owed = False, -1
        if not self._open:
            return
        ours = self._wanted == self.request != self._urgent
        self.deferring = ours and rank_steps.is_updating(stacks.walk(frame))
        if not self.deferring:
            raise KeyboardInterrupt
        self._owed = self.request
        self._steps.stop_after(0)

    def _handle_nudge(self, number: int, frame: FrameType | None) -> None:
        self._in_flight = False  # also if the user's own handler took it
        if self._owed == self.request:
            self._handle(number, frame)

    def _catch_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python ignores an exception in a finalizer."""
        if unraisable.exc_type is KeyboardInterrupt and self._open and self._wanted == self.request:
            self._owed = self.request
        else:
            self._report_unraisable(unraisable)


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)
