"""Sends a rank's observations to the notebook."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._base import stacks
from .._protocol.observations import Observation


class Sender:
    def __init__(self, namespace: dict[str, Any], post: Callable[[Observation], None]) -> None:
        self.serial: int | None = None  # of the cell that is being observed
        self._namespace = namespace
        self._post = post
        self._pid = os.getpid()

    def is_on(self) -> bool:
        """Only the rank's own main thread may use its socket."""
        if self.serial is None:
            return False
        return threading.current_thread() is threading.main_thread() and os.getpid() == self._pid

    def send(self, kind: type[Observation], place: str = "", **fields: Any) -> None:
        assert self.serial is not None
        self._post(kind(self.serial, place or users_line(), **fields))

    def name_of(self, model: Any) -> str:
        for name, value in reversed(list(self._namespace.items())):
            if value is model and not name.startswith("_"):
                return f"`{name}`"
        return "the model"


def users_line() -> str:
    """Describe the line of the user's that is running."""
    stack = stacks.from_lines(stacks.places(stacks.walk(sys._getframe())))
    return stacks.where(stack) if stack else ""
