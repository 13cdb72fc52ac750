"""What the rest of nbdist asks of a way to start ranks."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import zmq

from .._environment.hardware import Node
from .._protocol.channel import Peer
from .._protocol.messages import Boot


class Said(NamedTuple):
    peer: Peer
    number: int
    message: Any


class Wrote(NamedTuple):
    rank: int
    stream: str  # "stdout", "stderr" or "stack dump"
    data: bytes


class Exited(NamedTuple):
    """A rank has ended. This news comes after all that the rank wrote."""

    rank: int
    code: int | None  # negative for a signal; None if nobody saw it end
    loss: str | None = None  # what happened, if its whole node is gone


class Woken(NamedTuple):
    """One of the other sources that `poll` was given is readable."""

    source: Any


News = Said | Wrote | Exited | Woken


class Ending(NamedTuple):
    """The nodes are about to be taken away."""

    reason: str
    name: str  # under which the ranks' state is saved
    imminent: bool


class Launcher(Protocol):
    """A way to start ranks and talk to them. The defaults suit ranks on this machine."""

    folder: str  # private, on the notebook's machine, and emptied with the ranks
    shared_memory: str | None
    remote: bool  # the ranks share neither files nor an environment with the notebook
    keeps_logs: bool = False  # it writes the ranks' logs itself

    def gather(self, check: Callable[[], None], poll: Callable[[], None], note: Callable[[str], None]) -> None:
        """Wait until no rank is absent. `check` may raise, and `poll` must call this launcher's `poll`."""
        return

    def absent(self) -> list[int]:
        """Return the ranks that have no node to start on."""
        return []

    def expects_return(self) -> bool:
        """Whether absent ranks may come back with no help from the user."""
        return True

    def ending(self) -> Ending | None:
        return None

    def nodes(self) -> list[Node]:
        """Return the machines, in rank order."""

    def skew(self, rank: int) -> float:
        """The seconds by which a rank's wall clock is ahead of ours."""
        return 0

    def start(self, boot: Boot) -> None: ...

    def send(self, peer: Peer, number: int, message: object) -> None: ...

    def poll(self, timeout: float | None, also: Sequence[Any]) -> list[News]:
        """Wait for news, or until one of these descriptors or sockets is readable. It may return early."""

    def signal(self, rank: int, number: int) -> None:
        """Send a signal to a rank. SIGKILL also ends all that the rank started."""

    def remove_strays(self) -> None:
        """Remove every spill file. A rank that died may have been writing one."""

    def close(self) -> None:
        """End the ranks, and remove their files."""


class Wakeup:
    """Lets another thread end a `poll`."""

    def __init__(self) -> None:
        self.descriptor, self._sink = os.pipe()
        self._closed = False
        os.set_blocking(self.descriptor, False)
        os.set_blocking(self._sink, False)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            if not self._closed:
                os.write(self._sink, b".")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.descriptor, 4096)

    def close(self) -> None:
        self._closed = True
        os.close(self.descriptor)
        os.close(self._sink)


def readable(sources: Sequence[Any], timeout: float | None) -> list[Any]:
    milliseconds = -1 if timeout is None else max(0, round(timeout * 1000 + 0.5))
    return [source for source, _ in zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], milliseconds)]
