"""The notebook's handles on supervisors. One is kept warm for the environment that torch would see now."""

import atexit
import logging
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

_log = logging.getLogger(__name__)


def forks() -> bool:
    """Whether ranks are forked. macOS frameworks do not survive a fork, so there each rank is spawned."""
    method = os.environ.get("NBDIST_START_METHOD") or ("spawn" if sys.platform == "darwin" else "fork")
    if method not in ("fork", "spawn"):
        raise BadOption(f"NBDIST_START_METHOD must be fork or spawn, not {method!r}")
    return method == "fork"


class Supervisor:
    """Starts a supervisor process, and talks to it from any thread."""

    def __init__(self, environ: Mapping[str, str], fork: bool) -> None:
        self.key = _key(environ, fork)
        self.users = 0  # the launchers that hold it
        self._lock = threading.Lock()
        self._accelerators: Accelerators | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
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
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        _log.debug("Started a supervisor, with pid %s.", self._process.pid)

    def alive(self) -> bool:
        return self._process.poll() is None

    def ready(self, check: Callable[[], None] = lambda: None) -> Accelerators:
        """Wait until torch is imported. `check` is called meanwhile, and may raise."""
        while self._accelerators is None:
            check()
            with self._lock:
                if self._accelerators is None and self._connection.poll(0.05):
                    self._accelerators = self._receive_accelerators()
        return self._accelerators

    def _receive_accelerators(self) -> Accelerators:
        try:
            accelerators: Accelerators = self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            self._output.seek(0)
            output = self._output.read()[-4000:].decode(errors="replace")
            raise RankCrashed(f"the ranks cannot start: importing torch ended with code {code}.\n{output}") from None
        _log.debug("The supervisor with pid %s is ready, and sees %s GPUs.", self._process.pid, accelerators.gpus)
        return accelerators

    def send(self, request: object, descriptors: Sequence[int] = ()) -> None:
        """Send a request. A supervisor's death shows in its ranks' pipes, so it is no error here."""
        with self._lock, suppress(OSError):
            self._connection.send(request)
            if descriptors:
                socket.send_fds(self._socket, [b"."], descriptors)

    def close(self) -> None:
        if self._accelerators is None:  # It is still importing, and has no ranks to clean up after.
            self._process.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        code = self._process.wait()
        self._connection.close()
        self._socket.close()
        self._output.close()
        _log.debug("The supervisor with pid %s ended with code %s.", self._process.pid, code)


def _key(environ: Mapping[str, str], fork: bool) -> object:
    """Return what must be equal for a running supervisor to serve in the place of a new one."""
    return process_state.read_at_import(environ), fork


_lock = threading.RLock()
_all: list[Supervisor] = []  # the last is the warm one


def get(overrides: Mapping[str, str] | None = None, *, hold: bool = False) -> Supervisor:
    """Return the supervisor for the present environment, started if need be. One that is held must be released."""
    environ = {**os.environ, **(overrides or {})}
    fork = forks()
    key = _key(environ, fork)
    with _lock:
        fitting = [candidate for candidate in _all if candidate.key == key]
        alive = [candidate for candidate in fitting if candidate.alive()]
        chosen = alive[0] if alive else Supervisor(environ, fork)
        _all[:] = [*(other for other in _all if other is not chosen), chosen]
        if hold:
            chosen.users += 1
        _retire()
        return chosen


def release(held: Supervisor) -> None:
    with _lock:
        held.users -= 1
        _retire()


def _retire() -> None:
    """Close the supervisors that nobody holds, except for the warm one."""
    for candidate in _all[:-1]:
        if not candidate.users:
            _all.remove(candidate)
            candidate.close()


def _allow_descriptors() -> None:
    """Raise the limit on open files. Each rank takes five in the notebook, and one in each other rank per group."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 8192:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (8192 if hard < 0 else min(hard, 8192), hard))


@atexit.register
def close_all() -> None:
    while _all:
        _all.pop().close()


os.register_at_fork(after_in_child=_all.clear)
