"""Delivers an interrupt to the user's code, and never to ours."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from .._base import helper_thread

_NUDGE, _NUDGE_PERIOD = signal.SIGWINCH, 0.05  # a signal that nothing without a terminal uses


class Interrupts:
    def __init__(self) -> None:
        self.request = 0  # the number of the request that the main thread works on
        self._wanted = -1
        self._open = False
        self._since = 0.0
        self._in_flight = False  # SIGINT was sent, and no handler has run yet
        self._swallowed = False  # it was raised in a finalizer, where Python ignores exceptions
        self._report_unraisable, sys.unraisablehook = sys.unraisablehook, self._catch_unraisable
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(_NUDGE, self._handle_nudge)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        signal.signal(signal.SIGINT, self._handle)  # Lightning leaves it ignored
        self._since = time.time()
        try:
            self._open = True
            if self._wanted == self.request:  # the interrupt overtook its request
                raise KeyboardInterrupt
            yield
        finally:
            self._open = self._in_flight = self._swallowed = False
            signal.signal(signal.SIGINT, self._handle)

    def send(self, request: int) -> None:
        """Called on the control thread."""
        self._wanted = request
        if self._open and self.request == request:
            self._in_flight = True
            _signal_main_thread(signal.SIGINT)
            helper_thread.start(self._nudge)
            self._interrupt_commands()

    def _nudge(self) -> None:
        """A signal that comes just before a blocking call does not end it. The next one does."""
        request = self.request
        while self._open and self.request == request:
            time.sleep(_NUDGE_PERIOD)
            if self._in_flight or self._swallowed:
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

    def _handle(self, *_: object) -> None:
        self._in_flight = self._swallowed = False
        if self._open:
            raise KeyboardInterrupt

    def _handle_nudge(self, *_: object) -> None:
        self._in_flight = False  # also if the user's own handler took it
        if self._swallowed:
            self._handle()

    def _catch_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt and self._open and self._wanted == self.request:
            self._swallowed = True
        else:
            self._report_unraisable(unraisable)


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)
