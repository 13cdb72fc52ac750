"""The notebook's handles on supervisors. One is kept warm for the environment that torch would see now."""

import atexit
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from .._base.errors import BadOption, RankCrashed
from .._environment import process_state
from .._environment.hardware import Accelerators
from . import supervisor


def forks() -> bool:
    """macOS frameworks do not survive a fork, so there each rank is spawned."""
    method = os.environ.get("NBDIST_START_METHOD") or ("spawn" if sys.platform == "darwin" else "fork")
    if method not in ("fork", "spawn"):
        raise BadOption(f"NBDIST_START_METHOD must be fork or spawn, not {method!r}")
    return method == "fork"


class Supervisor:
    def __init__(self, environ: Mapping[str, str], fork: bool) -> None:
        self.key, self.users = (process_state.read_at_import(environ), fork), 0
        self._lock = threading.Lock()
        self._accelerators: Accelerators | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        self._connection = Connection(os.dup(self._socket.fileno()))
        _allow_descriptors()
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                supervisor.command(supervisor.__name__, "supervise", theirs.fileno(), os.getpid(), fork),
                env={**environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def alive(self) -> bool:
        return self._process.poll() is None

    def ready(self, check: Callable[[], None] = lambda: None) -> Accelerators:
        """Wait until torch is imported. `check` is called meanwhile, and may raise."""
        while self._accelerators is None:
            check()
            with self._lock:
                if self._accelerators is None and self._connection.poll(0.05):
                    try:
                        self._accelerators = self._connection.recv()
                    except (EOFError, OSError):
                        code = self._process.wait()
                        self._log.seek(0)
                        log = self._log.read()[-4000:].decode(errors="replace")
                        raise RankCrashed(
                            f"the ranks cannot start: importing torch ended with code {code}.\n{log}"
                        ) from None
        return self._accelerators

    def send(self, request: object, descriptors: Sequence[int] = ()) -> None:
        """A supervisor that died shows in its ranks' pipes, so it is no error here."""
        with self._lock, suppress(OSError):
            self._connection.send(request)
            if descriptors:
                socket.send_fds(self._socket, [b"."], descriptors)

    def close(self) -> None:
        if self._accelerators is None:  # still importing, and without ranks
            self._process.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        for resource_ in (self._connection, self._socket, self._log):
            resource_.close()


_lock = threading.RLock()
_all: list[Supervisor] = []  # the last is the warm one


def get(overrides: Mapping[str, str] | None = None, *, hold: bool = False) -> Supervisor:
    """The supervisor for the present environment, started if need be. What is held must be released."""
    environ, fork = {**os.environ, **(overrides or {})}, forks()
    with _lock:
        fitting = [one for one in _all if one.key == (process_state.read_at_import(environ), fork) and one.alive()]
        chosen = fitting[0] if fitting else Supervisor(environ, fork)
        _all[:] = [*(one for one in _all if one is not chosen), chosen]
        chosen.users += hold
        _retire()
        return chosen


def release(held: Supervisor) -> None:
    with _lock:
        held.users -= 1
        _retire()


def _retire() -> None:
    for one in _all[:-1]:
        if not one.users:
            _all.remove(one)
            one.close()


def _allow_descriptors() -> None:
    """Each rank takes five in the notebook, and one in each other rank for every group."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 8192:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (8192 if hard < 0 else min(hard, 8192), hard))


@atexit.register
def _close_all() -> None:
    while _all:
        _all.pop().close()


os.register_at_fork(after_in_child=_all.clear)
