"""Waits for a world's thread, painting its view and passing interrupts on."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

_PERIOD = 0.15
_PATIENCE = 6  # interrupts, after which the caller gets its thread back whatever the ranks do


def wait(future: Future[Any], paint: Callable[[], None]) -> None:
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    pause = _PERIOD
    while not done.wait(pause):
        began = time.monotonic()
        paint()
        pause = max(_PERIOD, 5 * (time.monotonic() - began))  # the world's thread needs the GIL to drain the ranks


@contextmanager
def passing_interrupts(interrupt: Callable[[], None]) -> Iterator[list[None]]:
    """Turn each Ctrl-C into a call, and yield a list that grows with them."""
    count: list[None] = []

    def handle(*_: object) -> None:
        count.append(None)
        interrupt()
        if len(count) >= _PATIENCE:
            raise KeyboardInterrupt

    ours = threading.current_thread() is threading.main_thread()
    ours = ours and signal.getsignal(signal.SIGINT) not in (None, signal.SIG_IGN)
    previous = signal.signal(signal.SIGINT, handle) if ours else None
    try:
        yield count
    except BaseException:
        if not count:  # such as a test's timeout
            interrupt()
        raise
    finally:
        if ours:
            signal.signal(signal.SIGINT, previous)
