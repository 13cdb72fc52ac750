"""Delivers an interrupt to the user's code, and never to ours or into the middle of an optimizer's step.

The control thread sends the main thread SIGINT, whose handler raises KeyboardInterrupt only inside `allowed`. One
signal is not always enough: it may come just before a blocking call, the handler may put it off, or a finalizer may
swallow the exception. So a helper thread *nudges* the main one with a second, harmless signal until it has landed.
"""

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

_NUDGE = signal.SIGWINCH  # Nothing without a terminal uses this signal.
_NUDGE_PERIOD = 0.05  # seconds


class Interrupts:
    def __init__(self, steps: rank_steps.Steps) -> None:
        self.request = 0  # the number of the request that the main thread works on
        self.deferring = False  # An interrupt waits for the end of an optimizer's step.
        self._steps = steps
        # These hold the numbers of requests, so that a late interrupt cannot hit the next request.
        self._wanted = -1  # the latest that was to be interrupted
        self._urgent = -1  # the latest that was to be interrupted even inside a step
        self._owed = -1  # the one that the next nudge interrupts
        self._abandoned: set[int] = set()  # There can be several, since the main thread can lag behind.
        self._is_allowed = False
        self._allowed_since = 0.0
        self._in_flight = False  # SIGINT was sent, and no handler has run yet.
        self._report_unraisable = sys.unraisablehook

    def install(self) -> None:
        sys.unraisablehook = self._catch_unraisable
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(_NUDGE, self._handle_nudge)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        signal.signal(signal.SIGINT, self._handle)  # Lightning leaves it ignored.
        self._allowed_since = time.time()
        try:
            self._is_allowed = True
            if self._wanted == self.request or self.request in self._abandoned:  # The interrupt came first.
                raise KeyboardInterrupt
            yield
        finally:
            self._is_allowed = self._in_flight = self.deferring = False
            signal.signal(signal.SIGINT, self._handle)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """While a cell pauses, other requests come and go."""
        request = self.request
        self._is_allowed = False
        try:
            yield
        finally:
            self.request = request
            self._is_allowed = True

    def send(self, request: int, urgent: bool) -> None:
        """Called on the control thread."""
        self._wanted = request
        if urgent:
            self._urgent = request
        if self._is_allowed and self.request == request:
            self._in_flight = True
            _signal_main_thread(signal.SIGINT)
            helper_thread.start(partial(self._nudge, request))
            self._interrupt_commands()

    def abandon(self, request: int) -> None:
        """Interrupt one of nbdist's own requests.

        The next request may begin at any moment, and a SIGINT would hit that. A nudge hits only the one that is owed.
        """
        not_yet_passed = {number for number in self._abandoned if number >= self.request}
        self._abandoned = not_yet_passed | {request}
        if self._is_allowed and self.request == request:
            self._wanted = self._owed = request
            _signal_main_thread(_NUDGE)
            helper_thread.start(partial(self._nudge, request))

    def _nudge(self, request: int) -> None:
        """A signal that comes just before a blocking call does not end it. The next one does."""
        while self._is_allowed and self.request == request:
            time.sleep(_NUDGE_PERIOD)
            if self._in_flight or self._owed == request:
                _signal_main_thread(_NUDGE)

    def _interrupt_commands(self) -> None:
        """Interrupt the shell commands that this request has started. Workers that outlive a cell are spared.

        `os.system` ignores the signal until its command ends.
        """
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                is_command = child.cmdline()[1:2] == ["-c"] and child.name() == "sh"
                # Start times are only good to a second.
                if is_command and child.create_time() > self._allowed_since - 1:
                    for process in (*child.children(recursive=True), child):
                        process.send_signal(signal.SIGINT)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        self._in_flight = False
        self._owed = -1
        if not self._is_allowed:
            return
        # A SIGINT that the notebook did not ask for is never put off.
        may_defer = self._wanted == self.request and self._urgent != self.request
        self.deferring = may_defer and rank_steps.is_updating(stacks.walk(frame))
        if not self.deferring:
            raise KeyboardInterrupt
        # It lands at the end of this iteration, or at the first nudge outside the step.
        self._owed = self.request
        self._steps.stop_after(0)

    def _handle_nudge(self, number: int, frame: FrameType | None) -> None:
        self._in_flight = False  # The SIGINT has arrived by now, if only at a handler of the user's own.
        if self._owed == self.request:
            self._handle(number, frame)

    def _catch_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Python ignores an exception in a finalizer, so an interrupt that landed in one is owed again."""
        if unraisable.exc_type is KeyboardInterrupt and self._is_allowed and self._wanted == self.request:
            self._owed = self.request
        else:
            self._report_unraisable(unraisable)


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)
