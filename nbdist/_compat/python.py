"""The private parts of Python itself."""

import atexit
import ctypes
from typing import Any

import xxhash

_WORD = ctypes.sizeof(ctypes.c_void_p)


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def identities(items: list[Any]) -> int:
    """A hash of which objects a list holds, read off its array of pointers without touching them."""
    start = ctypes.c_void_p.from_address(id(items) + object.__basicsize__ + _WORD).value or 0
    return xxhash.xxh3_128_intdigest((ctypes.c_char * (len(items) * _WORD)).from_address(start) if items else b"")
