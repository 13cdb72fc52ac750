"""The host's end of a connection."""

import pickle
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from .._launch.named import wire

_MOST_BEHIND = 512 << 20  # bytes


class HostClient:
    """A thread does the sending, so that a client which does not read cannot hold up the host."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.descriptor = connection.fileno()
        self.greeting: wire.TakeCharge | None = None
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        # Each of these is written by one thread only.
        self._queued = 0
        self._sent = 0
        threading.Thread(target=self._send_all, daemon=True).start()

    @property
    def is_stalled(self) -> bool:
        return self._queued - self._sent > _MOST_BEHIND

    def send(self, message: object) -> None:
        data = pickle.dumps(message, 5)
        self._queued += len(data)
        self._queue.put(data)

    def close(self) -> None:
        """Close the connection once all has been sent."""
        self._queue.put(None)

    def _send_all(self) -> None:
        while (data := self._queue.get()) is not None:
            with suppress(OSError):
                self.connection.send_bytes(data)
            self._sent += len(data)
        self.connection.close()
