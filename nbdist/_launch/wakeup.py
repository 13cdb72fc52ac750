"""Lets another thread end a launcher's `poll`."""

import os
from contextlib import suppress


class Wakeup:
    def __init__(self) -> None:
        self.descriptor, self._sink = os.pipe()
        self._closed = False
        os.set_blocking(self._sink, False)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            if not self._closed:
                os.write(self._sink, b".")

    def wait(self) -> None:
        os.read(self.descriptor, 4096)

    def close(self) -> None:
        self._closed = True
        os.close(self.descriptor)
        os.close(self._sink)
