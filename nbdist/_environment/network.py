"""This machine's IPv4 addresses. Nothing here sends a packet to another machine, short of looking up a name."""

import ipaddress
import socket
import sys
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def _interfaces() -> dict[str, str]:
    """By address, for those that are up."""
    stats = psutil.net_if_stats()
    return {
        one.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if one.family == socket.AF_INET and getattr(stats.get(name), "isup", True)
    }


def interface_of(address: str) -> str:
    return _interfaces().get(address, LOOPBACK_INTERFACE)


def address_towards(host: str) -> str:
    """Our end of a connection to `host`. Raises OSError if there is no route."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def public_address() -> str:
    """The one that other machines most likely reach: that of the host's name, or else the first."""
    addresses = [address for address in _interfaces() if not ipaddress.ip_address(address).is_loopback]
    with suppress(OSError):
        if len(addresses) > 1 and (named := socket.gethostbyname(socket.gethostname())) in addresses:
            return named
    return next(iter(addresses), LOOPBACK)
