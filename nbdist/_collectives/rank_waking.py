"""Keeps every wait for gloo in Python, where a cut can end it. On a Mac, closing a socket wakes no waiter."""

import sys
from collections.abc import Callable
from typing import Any

from .._compat import rank_dispatch, rank_groups


def install() -> None:
    rank_dispatch.add(_finish_for_native_callers)
    rank_groups.wrap("get_future", _finished_future)


def _finish_for_native_callers(operation: rank_dispatch.Operation, issue: Callable[[Any], Any]) -> Any:
    """Wait here for what DDP's reducer and the functional collectives issue. They would wait for it in C++."""
    work = issue(operation)
    if operation.name not in ("send", "recv") and not rank_groups.is_called_by_python(sys._getframe()):
        rank_dispatch.wait(work)
    return work


def _finished_future(original: Callable[..., Any], work: Any) -> Any:
    work.wait()
    return original(work)
