"""The process, apart from the notebook's, in which torch's elastic agent, a rendezvous store or a Ray driver runs.

It ends when the notebook closes its standard input or dies, and removes the world's files on the way.
"""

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

Program = Callable[[threading.Event], None]  # the event is set when it must end
_GRACE = 20


def idle(stop: threading.Event) -> None:
    """The program of an agent that only cleans up."""
    stop.wait()


class AgentProcess:
    def __init__(
        self,
        program: Program,
        folders: Sequence[str],
        cleanup: Callable[[], None],
        environ: Mapping[str, str],
        descriptors: Sequence[int] = (),
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptor, theirs = os.pipe()  # readable once the program has ended
        self._process = subprocess.Popen(
            supervisor.command(__name__, "run", theirs, os.getpid()),
            env={**os.environ, **environ},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs, *descriptors],
            start_new_session=True,
        )
        os.close(theirs)
        assert self._process.stdin is not None
        self._lifeline = self._process.stdin
        with suppress(OSError):  # the program holds keys, so it stays off the command line
            pickle.dump((program, folders, cleanup), self._lifeline)
            self._lifeline.flush()

    def failure(self) -> Exception:
        """Why the program ended."""
        refusal = os.read(self.descriptor, 4096).decode(errors="replace").strip()
        self._log.seek(0)
        log = text.shorten(self._log.read().decode(errors="replace").strip(), 6000)
        return BadOption(refusal) if refusal else RankCrashed(f"the launcher has ended. Its output:\n{log}")

    def close(self) -> None:
        with suppress(OSError):
            self._lifeline.write(b".")  # a fork of the notebook would keep an end of file from it
            self._lifeline.close()
        self._process.wait()
        self._log.close()
        os.close(self.descriptor)


def run(report: int, notebook: int) -> NoReturn:
    os.set_inheritable(report, False)
    program, folders, cleanup = pickle.load(sys.stdin.buffer)
    stop, ended = threading.Event(), threading.Event()

    def watch() -> NoReturn:
        while os.getppid() == notebook and not sys.stdin.closed and not select.select([0], [], [], 1)[0]:
            pass
        cleanup()
        stop.set()
        ended.wait(_GRACE)
        supervisor.kill_all(psutil.Process().children(recursive=True))
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    (watcher := threading.Thread(target=watch)).start()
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
