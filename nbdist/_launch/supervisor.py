"""The process that imports torch once, forks the ranks, and outlives none of them.

    notebook --- socket: Start, Signal, Track ----->  supervisor  --- fork --->  rank
        ^---------------- three pipes per rank: stdout, stderr, stack dump -------'

It has one thread and never touches a GPU, so forking it is safe. When a rank ends, it kills what the rank
left running and writes the exit code to the rank's third pipe. When the notebook goes away, however that
happens, it kills every rank and removes their folders. It first keeps their last snapshot, if the notebook
asked for that.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Container, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import psutil

from .._base import debug_log
from .._environment import hardware

if TYPE_CHECKING:
    from .._protocol.messages import Boot

# Slurm sends these to every process of a job that is about to end, which is when the ranks' state must be saved.
WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
OUTLAST_WARNINGS = "_NBDIST_OUTLAST_WARNINGS"  # With this variable set, the supervisor and the ranks survive them.
RANK_PROGRAM = "nbdist._rank.main"
LAST_SNAPSHOT = "last-snapshot"  # If a folder has this file when the notebook goes, `keep` of that module is called.
_KEEPING_PROGRAM = "nbdist._snapshots.leftovers"
EXIT_MARK = b"\0exit "
_TAG = "NBDIST_RANK_PID"  # in the environment of all that a rank starts
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Start(NamedTuple):
    key: str
    boot: Boot
    trains: bool  # the notebook has loaded what training needs, so the ranks probably will


class Signal(NamedTuple):
    key: str
    number: int


class Track(NamedTuple):
    """Folders to remove if the notebook goes away."""

    paths: tuple[str, ...]
    keep_track: bool


def command(module: str, function: str, *arguments: object) -> list[str]:
    """Return a command that runs a function of ours in a new Python.

    That Python finds the same packages as this one, but not the user's files in the working directory, which could
    shadow them.
    """
    here = os.getcwd() if os.path.isdir(".") and os.stat(".").st_nlink else ""
    path = [str(entry) for entry in sys.path if entry not in ("", ".", here)]
    package = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    script = [
        f"import importlib.util as util, sys; sys.path[:] = {path!r}",
        f"spec = util.spec_from_file_location('nbdist', {package!r})",  # this very copy, wherever it lies
        "spec.loader.exec_module(sys.modules.setdefault('nbdist', util.module_from_spec(spec)))",
        f"from {module} import {function}; {function}(*{arguments!r})",
    ]
    return [sys.executable, "-c", "; ".join(script)]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _outlast_warnings() -> bool:
    """Survive Slurm's warning signals, if the environment asks for that. Return whether it does."""
    if OUTLAST_WARNINGS not in os.environ:
        return False
    for number in WARNINGS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    return True


def _heed_warnings() -> None:
    for number in WARNINGS:
        signal.signal(number, signal.SIG_DFL)


def _warm(step: str) -> None:
    """Import ahead of time what the ranks need, by calling the function named `step` in their program."""
    gc.disable()
    getattr(importlib.import_module(RANK_PROGRAM), step)()
    gc.freeze()  # Otherwise each rank's garbage collector would write to the pages that they share, and so copy them.
    gc.enable()
    with suppress(AttributeError):  # Only glibc has this function.
        ctypes.CDLL(None).malloc_trim(0)


def supervise(descriptor: int, notebook: int, fork: bool) -> NoReturn:
    """Be the supervisor. `descriptor` is the socket to the notebook, and `notebook` is its pid."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT in all that it starts.
    if fork:
        _warm("warm")
    supervisor = _Supervisor(Connection(descriptor), fork)
    try:
        with suppress(EOFError, ConnectionError):
            supervisor.serve(notebook)
    except BaseException:
        traceback.print_exc()
    supervisor.shut_down()
    os._exit(0)


class _Supervisor:
    def __init__(self, connection: Connection, fork: bool) -> None:
        self._connection = connection
        self._fork = fork
        self._ranks: dict[int, tuple[str, int]] = {}  # by pid: the key, and the third pipe
        self._folders: set[str] = set()
        self._wakeup = os.pipe()
        self._could_warm = False

    def serve(self, notebook: int) -> None:
        accelerators = self._probe()
        self._connection.send(accelerators)
        self._could_warm = self._fork and not accelerators.gpus  # Importing the compiler may start a GPU's driver.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        _outlast_warnings()
        # A fork of the notebook holds the socket open, so the notebook's death is not always an end of file.
        while os.getppid() == notebook:
            ready, _, _ = select.select([self._connection.fileno(), self._wakeup[0]], [], [], 1)
            if not ready:
                self._warm_further()
            if self._wakeup[0] in ready:
                os.read(self._wakeup[0], 4096)
                self._reap()
            if self._connection.fileno() in ready:
                self._handle(self._connection.recv())

    def _warm_further(self) -> None:
        """Import what training needs, but only while there are no ranks, whose deaths would go unreported meanwhile."""
        if self._could_warm and not self._ranks:
            self._could_warm = False
            _warm("warm_further")

    def _probe(self) -> hardware.Accelerators:
        """Look for GPUs. That is done in a child, since a process that has started a driver cannot be forked safely."""
        if not self._fork:
            return hardware.find_accelerators()
        source, sink = os.pipe()
        pid = os.fork()
        if pid == 0:
            try:
                os.write(sink, pickle.dumps(hardware.find_accelerators()))
            finally:
                os._exit(0)
        os.close(sink)
        with open(source, "rb") as answer:
            found: hardware.Accelerators = pickle.load(answer)
        os.waitpid(pid, 0)
        return found

    def _handle(self, request: Start | Signal | Track) -> None:
        if isinstance(request, Start):
            with socket.socket(fileno=os.dup(self._connection.fileno())) as link:
                _, pipes, _, _ = socket.recv_fds(link, 1, 3)
            if request.trains:
                self._warm_further()
            self._start(request, *pipes)
        elif isinstance(request, Track):
            if request.keep_track:
                self._folders.update(request.paths)
            else:
                self._folders.difference_update(request.paths)
        else:
            self._signal(request)

    def _signal(self, request: Signal) -> None:
        for pid, (key, _) in self._ranks.items():
            if key != request.key:
                continue
            if request.number == signal.SIGKILL:
                _kill_family(pid)
            else:
                os.kill(pid, request.number)

    def _start(self, request: Start, out: int, err: int, stack_dump: int) -> None:
        try:
            pid = os.fork()
            if pid == 0:
                self._become_rank(request.boot, out, err, stack_dump)
            self._ranks[pid] = (request.key, stack_dump)
        except OSError as error:
            os.write(err, f"cannot fork: {error}\n".encode())
            _report_exit(stack_dump, 1)
        os.close(out)
        os.close(err)

    def _become_rank(self, boot: Boot, out: int, err: int, stack_dump: int) -> NoReturn:
        """In the forked child, drop what belongs to the supervisor and run the rank, in a new Python if need be."""
        try:
            os.setsid()  # Jupyter interrupts its kernel's whole process group.
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if _outlast_warnings():  # The rank's own children must still end when they are told to.
                os.register_at_fork(after_in_child=_heed_warnings)
            os.dup2(out, 1)
            os.dup2(err, 2)
            self._connection.close()
            for descriptor in (out, err, *self._wakeup, *(pipe for _, pipe in self._ranks.values())):
                os.close(descriptor)
            boot.environ[_TAG] = str(os.getpid())
            if self._fork:
                _run_rank(boot, stack_dump)
            with tempfile.TemporaryFile() as file:
                pickle.dump(boot, file)
                file.seek(0)
                os.set_inheritable(file.fileno(), True)
                os.set_inheritable(stack_dump, True)
                os.execv(sys.executable, command(__name__, "spawned", file.fileno(), stack_dump))
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _reap(self) -> None:
        """Collect the children that have ended. For each rank among them, kill what it left and report its end."""
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return
                if pid in self._ranks:
                    _, stack_dump = self._ranks.pop(pid)
                    _kill_leftovers(pid, spare=self._ranks)
                    _report_exit(stack_dump, os.waitstatus_to_exitcode(status))

    def shut_down(self) -> None:
        kill_all(psutil.Process().children(recursive=True))
        for pid in self._ranks:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        for folder in self._folders:  # This does not wait for the ranks, since a new kernel may be about to load it.
            if os.path.exists(os.path.join(folder, LAST_SNAPSHOT)):
                with debug_log.ignoring_errors("keeping the last snapshot"):
                    importlib.import_module(_KEEPING_PROGRAM).keep(folder)
        for pid in self._ranks:
            with suppress(OSError):
                os.waitpid(pid, 0)
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)


def spawned(boot: int, stack_dump: int) -> NoReturn:
    """Be a rank that was not forked. The descriptor `boot` holds its pickled `Boot`."""
    with open(boot, "rb") as file:
        loaded = pickle.load(file)
    _run_rank(loaded, stack_dump)


def _run_rank(boot: Boot, stack_dump: int) -> NoReturn:
    leave = os._exit  # It is looked up now, since the rank replaces it.
    os.set_inheritable(stack_dump, False)
    try:
        importlib.import_module(RANK_PROGRAM).serve(boot, stack_dump)
    except BaseException:
        traceback.print_exc()
        leave(1)
    leave(0)


def _report_exit(stack_dump: int, code: int) -> None:
    with suppress(OSError):
        os.write(stack_dump, EXIT_MARK + b"%d\n" % code)
    os.close(stack_dump)


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _kill_family(pid: int) -> None:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        kill_all([*parent.children(recursive=True), parent])


def _kill_leftovers(rank: int, spare: Container[int]) -> None:
    """Kill what the dead rank with the pid `rank` left running.

    On Linux its orphans become our children, even those that left its process group. They are recognized by their
    session, or by the tag in their environment.
    """
    with suppress(OSError):
        os.killpg(rank, signal.SIGKILL)
    for pid in _children():
        with suppress(psutil.Error, OSError):
            if pid not in spare and (os.getsid(pid) == rank or psutil.Process(pid).environ().get(_TAG) == str(rank)):
                _kill_family(pid)


def _children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return [int(pid) for pid in listing.read().split()]
    except OSError:
        return [child.pid for child in psutil.Process().children()]
