"""The private parts of Python itself."""

import atexit
import ctypes
import marshal
import sys
from types import CodeType
from typing import Any

import xxhash

_WORD = ctypes.sizeof(ctypes.c_void_p)


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def identities(items: list[Any]) -> int:
    """Hash which objects a list holds. For speed, this reads CPython's array of pointers, and touches no item."""
    if not items:
        return xxhash.xxh3_128_intdigest(b"")
    # In a list object, the address of that array comes after the object's header and the length.
    start = ctypes.c_void_p.from_address(id(items) + object.__basicsize__ + _WORD).value or 0
    pointers = (ctypes.c_char * (len(items) * _WORD)).from_address(start)
    return xxhash.xxh3_128_intdigest(pointers)


def marshalled(code: CodeType) -> bytes:
    """Return bytes that are equal for equal code.

    marshal's formats after 2 show what else refers to the code's parts. Python 3.14 needs a later format, so there a
    fresh copy is marshalled, to which nothing else refers.
    """
    if sys.version_info < (3, 14):
        return marshal.dumps(code, 2)
    return marshal.dumps(marshal.loads(marshal.dumps(code)))


def connections() -> list[Any]:
    """List this process's internet sockets."""
    import psutil

    process: Any = psutil.Process()
    return list(process.net_connections() if psutil.version_info >= (6,) else process.connections())
