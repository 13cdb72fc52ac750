"""The process, apart from the notebook's, in which torch's elastic agent, a rendezvous store or a Ray driver runs.

It ends when the notebook closes its standard input or dies, and removes the world's files on the way.
"""

import logging
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import psutil

from ..._base import text
from ..._base.errors import BadOption, RankCrashed
from .. import supervisor

_log = logging.getLogger(__name__)

Program = Callable[[threading.Event], None]  # The event is set when the program must end.
_GRACE = 20  # the seconds that a program may take to end


def idle(stop: threading.Event) -> None:
    """Do nothing. This is the program of an agent that is only there to clean up."""
    stop.wait()


class AgentProcess:
    """A handle on the process, which runs `program`, and in the end calls `cleanup` and removes `folders`."""

    def __init__(
        self,
        program: Program,
        folders: Sequence[str],
        cleanup: Callable[[], None],
        environ: Mapping[str, str],
        descriptors: Sequence[int] = (),
    ) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptor, theirs = os.pipe()  # It becomes readable once the program has ended.
        self._process = subprocess.Popen(
            supervisor.command(__name__, "run", theirs, os.getpid()),
            env={**os.environ, **environ},
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[theirs, *descriptors],
            start_new_session=True,
        )
        os.close(theirs)
        assert self._process.stdin is not None
        self._lifeline = self._process.stdin
        with suppress(OSError):  # The program holds keys, so it must stay off the command line.
            pickle.dump((program, folders, cleanup), self._lifeline)
            self._lifeline.flush()
        _log.debug("Started the agent process, with pid %s.", self._process.pid)

    def failure(self) -> Exception:
        """Return the error that tells why the program ended."""
        refusal = os.read(self.descriptor, 4096).decode(errors="replace").strip()
        if refusal:
            return BadOption(refusal)
        self._output.seek(0)
        output = text.shorten(self._output.read().decode(errors="replace").strip(), 6000)
        return RankCrashed(f"the launcher has ended. Its output:\n{output}")

    def close(self) -> None:
        with suppress(OSError):
            # Closing is not enough: a fork of the notebook would hold the pipe open.
            self._lifeline.write(b".")
            self._lifeline.close()
        code = self._process.wait()
        self._output.close()
        os.close(self.descriptor)
        _log.debug("The agent process with pid %s ended with code %s.", self._process.pid, code)


def run(report: int, notebook: int) -> NoReturn:
    """Be the agent process: run the program on the main thread, while another thread watches the notebook.

    When the program ends, a line goes to the pipe `report`, with the message of its BadOption if it raised one.
    `notebook` is the notebook's pid.
    """
    os.set_inheritable(report, False)
    program, folders, cleanup = pickle.load(sys.stdin.buffer)
    stop = threading.Event()
    ended = threading.Event()

    def watch() -> NoReturn:
        while os.getppid() == notebook and not sys.stdin.closed:
            told_to_end, _, _ = select.select([0], [], [], 1)
            if told_to_end:
                break
        cleanup()
        stop.set()
        ended.wait(_GRACE)
        supervisor.kill_all(psutil.Process().children(recursive=True))
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    watcher = threading.Thread(target=watch)
    watcher.start()
    refusal = ""
    try:
        program(stop)
    except BadOption as error:
        refusal = str(error)
    except BaseException:
        traceback.print_exc()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(OSError):
        os.write(report, f"{refusal}\n".encode())
    ended.set()
    watcher.join()
    sys.exit()
