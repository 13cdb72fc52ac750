"""This machine's IPv4 addresses. Nothing here sends a packet to another machine, short of looking up a name."""

import ipaddress
import socket
import sys
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def _interfaces() -> dict[str, str]:
    """Map the address of each interface that is up to the interface's name."""
    stats = psutil.net_if_stats()
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        is_up = getattr(stats.get(name), "isup", True)
        for entry in entries:
            if is_up and entry.family == socket.AF_INET:
                found[entry.address] = name
    return found


def interface_of(address: str) -> str:
    return _interfaces().get(address, LOOPBACK_INTERFACE)


def address_towards(host: str) -> str:
    """Return our address in a connection to `host`. Raise OSError if there is no route."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def public_address() -> str:
    """Return the address that other machines most likely reach: that of the host's name, or else the first."""
    addresses = [address for address in _interfaces() if not ipaddress.ip_address(address).is_loopback]
    if len(addresses) > 1:
        with suppress(OSError):
            named = socket.gethostbyname(socket.gethostname())
            if named in addresses:
                return named
    return next(iter(addresses), LOOPBACK)
