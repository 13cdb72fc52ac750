"""The rank's TCP sockets. A blocked gloo collective ignores signals and `abort()`, but not their being shut down."""

import os
import socket
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from .._protocol.regrouping import TryConnect

Address = tuple[str, int]
CUT_WAKES = sys.platform != "darwin"  # On a Mac gloo uses libuv, where a socket's end wakes no waiter.
_BYTES_RECEIVED = slice(128, 136)  # in Linux's tcp_info


def _tcp_sockets() -> Iterator[socket.socket]:
    """Yield a duplicate of each, which is closed when the next is asked for. gloo does not tell which are its own."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            blocking = os.get_blocking(descriptor)
            with socket.socket(fileno=os.dup(descriptor)) as copy:
                if socket.getdefaulttimeout() is not None:  # Wrapping it has changed the mode, also of the original.
                    os.set_blocking(copy.fileno(), blocking)
                if copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM:
                    yield copy


def _ends(link: socket.socket) -> list[Address]:
    """Return the socket's own address and, if it is connected, its peer's."""
    ends = []
    with suppress(OSError):
        ends.append(link.getsockname()[:2])
        ends.append(link.getpeername()[:2])
    return [(host.removeprefix("::ffff:"), port) for host, port in ends]


def listeners() -> set[Address]:
    found = set()
    for link in _tcp_sockets():
        ends = _ends(link)
        if len(ends) == 1 and ends[0][1] != 0:  # It has a port, and no peer.
            found.add(ends[0])
    return found


def received() -> int:
    """Count the bytes received, which grow while a collective moves, however slow the link.

    Where they cannot be counted, the number always grows, so that the rank is never taken for silent.
    """
    with suppress(OSError):
        if sys.platform == "linux":
            infos = (
                link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop) for link in _tcp_sockets()
            )
            return sum(int.from_bytes(info[_BYTES_RECEIVED], sys.byteorder) for info in infos)
    return time.monotonic_ns()


def can_reach(request: TryConnect) -> bool:
    with suppress(OSError), socket.create_connection((request.host, request.port), timeout=3.5):
        return True
    return False


def cut(addresses: frozenset[Address]) -> None:
    """Shut down the connections made to these listeners, from either end, and no others."""
    for link in _tcp_sockets():
        ends = _ends(link)
        if len(ends) == 2 and not addresses.isdisjoint(ends):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
