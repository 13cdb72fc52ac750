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
    """A hash of which objects a list holds, read off its array of pointers without touching them."""
    start = ctypes.c_void_p.from_address(id(items) + object.__basicsize__ + _WORD).value or 0
    return xxhash.xxh3_128_intdigest((ctypes.c_char * (len(items) * _WORD)).from_address(start) if items else b"")


def marshalled(code: CodeType) -> bytes:
    """Equal for equal code. Later formats show what else refers to its parts, but Python 3.14 needs them."""
    return marshal.dumps(code, 2) if sys.version_info < (3, 14) else marshal.dumps(marshal.loads(marshal.dumps(code)))


def connections() -> list[Any]:
    """This process's internet sockets."""
    import psutil

    process: Any = psutil.Process()
    return list(process.net_connections() if psutil.version_info >= (6,) else process.connections())
