"""Keeps the user's code from taking what the rank itself needs to go on."""

import gc
import os
from contextlib import suppress


class Descriptors:
    """Held while the user's code runs, so that a cell that opens all it can leaves some for the report and repair."""

    def __init__(self, world_size: int) -> None:
        self._wanted = 32 + 2 * world_size
        self._held: list[int] = []
        self._source = os.open(os.devnull, os.O_RDONLY)

    def hold(self) -> None:
        with suppress(OSError):
            while len(self._held) < self._wanted:
                self._held.append(os.dup(self._source))

    def release(self) -> None:
        """The main thread and the control thread may call this at the same time."""
        with suppress(IndexError):
            while True:
                os.close(self._held.pop())


def keep_garbage_from_forks() -> None:
    """Keep a forked child from collecting any object that it has inherited.

    It has none of our threads, so freeing an old process group there would wait for them for ever. The collector is
    paused during the fork, so that it cannot run before the child has frozen its objects.
    """
    enabled: list[bool] = []

    def pause() -> None:
        enabled.append(gc.isenabled())
        gc.disable()

    def resume() -> None:
        if enabled.pop():
            gc.enable()

    os.register_at_fork(after_in_child=gc.freeze)
    os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=resume)
