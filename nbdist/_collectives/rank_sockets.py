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
CUT_WAKES = sys.platform != "darwin"  # there gloo uses libuv
_BYTES_RECEIVED = slice(128, 136)  # in Linux's tcp_info


def _tcp_sockets() -> Iterator[socket.socket]:
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                blocking = os.get_blocking(int(name))
                with socket.socket(fileno=os.dup(int(name))) as copy:
                    if socket.getdefaulttimeout() is not None:  # wrapping it has changed the mode
                        os.set_blocking(copy.fileno(), blocking)
                    if copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM:
                        yield copy


def _ends(link: socket.socket) -> list[Address]:
    ends = []
    with suppress(OSError):
        ends.append(link.getsockname()[:2])
        ends.append(link.getpeername()[:2])
    return [(host.removeprefix("::ffff:"), port) for host, port in ends]


def listeners() -> set[Address]:
    return {ends[0] for link in _tcp_sockets() if len(ends := _ends(link)) == 1 and ends[0][1]}


def received() -> int:
    """Grows while a collective moves, however slow the link. Where that cannot be seen, it always grows."""
    with suppress(OSError):
        if sys.platform == "linux":
            infos = (
                one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop) for one in _tcp_sockets()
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
        if len(ends := _ends(link)) == 2 and not addresses.isdisjoint(ends):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
