"""Delivers an interrupt to the user's code, and never to ours."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


class Interrupts:
    def __init__(self) -> None:
        self.request = 0  # the number of the request that the main thread works on
        self._wanted = -1
        self._open = False
        self._since = 0.0
        signal.signal(signal.SIGINT, self._handle)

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
            self._open = False
            signal.signal(signal.SIGINT, self._handle)

    def send(self, request: int) -> None:
        """Called on the control thread."""
        self._wanted = request
        if self._open and self.request == request:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            self._interrupt_commands()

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
        if self._open:
            raise KeyboardInterrupt
