"""Keeps a process in charge of the world while no notebook or command is."""

import subprocess
import time

from .._launch import supervisor

_PROGRAM = "nbdist._shell.unattended"
_PAUSE = 1.0  # seconds between two starts, in case it keeps failing


class StandIn:
    def __init__(self, name: str) -> None:
        self._name = name
        self._process: subprocess.Popen[bytes] | None = None
        self._started = -_PAUSE

    def advance(self, *, is_needed: bool) -> None:
        if self._process is not None and self._process.poll() is not None:
            self._process = None
        if is_needed and self._process is None and time.monotonic() - self._started >= _PAUSE:
            self._started = time.monotonic()
            self._process = subprocess.Popen(supervisor.command(_PROGRAM, "main", self._name))

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
