"""What the rest of nbdist asks of a way to start ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from .._wire.messages import Boot


@dataclass(frozen=True)
class Wrote:
    rank: int
    stream: str
    data: bytes


@dataclass(frozen=True)
class Exited:
    """Comes after all that the rank wrote."""

    rank: int
    code: int | None  # negative for a signal; None if nobody saw it end


class Launcher(Protocol):
    folder: str  # private, and removed with the ranks
    socket_folder: str  # the same, with a path short enough for a socket
    shared_memory: str | None

    def start(self, boot: Boot) -> None: ...

    def descriptors(self) -> list[int]:
        """When one of these is readable, `read` has news."""

    def read(self, descriptor: int) -> list[Wrote | Exited]:
        """Streams are "stdout", "stderr" and "last words", which holds stacks."""

    def signal(self, rank: int, number: int) -> None:
        """SIGKILL also ends all that the rank started."""

    def close(self) -> None: ...
