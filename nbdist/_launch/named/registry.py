"""The user's named worlds on this machine. Each has these files in a folder that nobody else can enter:

    NAME.json   who the host is. The host holds a lock on it for as long as it lives
    NAME.sock   where the host listens
    NAME.ended  why a world that ended by itself did so, and where its state is

Any version of nbdist must be able to read the first, to name a world that it cannot attach to.
"""

import fcntl
import json
import os
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any

from ..._base import private_folders, text
from ..._base.errors import BadOption
from ..cluster.join_file import versions

VERSION = 1


def home() -> str:
    """The default ignores TMPDIR, which often differs between a kernel and a shell."""
    return os.environ.get("NBDIST_RUNTIME_DIR") or private_folders.path_of("/tmp", "worlds")


def path(name: str, suffix: str) -> str:
    return os.path.join(home(), f"{name}.{suffix}")


def claim(name: str) -> IO[str]:
    """Return the world's locked file, for its host to hold. Raises BadOption if the name is taken."""
    try:
        private_folders.make(home())
    except (BadOption, OSError) as error:
        raise BadOption(f"{error}. Set NBDIST_RUNTIME_DIR to a new folder on this machine's own disk") from None
    file = open(os.open(path(name, "json"), os.O_RDWR | os.O_CREAT, 0o600), "r+")  # noqa: SIM115
    deadline = time.monotonic() + 0.5  # Somebody who only looks holds the lock for a moment.
    while not _try_lock(file, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            file.close()
            raise BadOption(
                f"a world named {name} is running already. To take it up, run %distributed attach {name}"
            ) from None
        time.sleep(0.02)
    remove(name, "sock", "ended")
    return file


def publish(file: IO[str], pid: int) -> None:
    facts = {"version": VERSION, "pid": pid, "software": versions(), "python": sys.executable, "began": time.time()}
    file.truncate(0)
    json.dump(facts | {"directory": os.getcwd()}, file)
    file.flush()


def remove(name: str, *suffixes: str) -> None:
    for suffix in suffixes:
        with suppress(FileNotFoundError):
            os.unlink(path(name, suffix))


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _names(suffix: str) -> list[str]:
    if not private_folders.is_private(home()):
        return []
    return sorted(file.removesuffix(suffix) for file in os.listdir(home()) if file.endswith(suffix))


def running() -> dict[str, dict[str, Any]]:
    """Return what each living host has published."""
    found = {}
    for name in _names(".json"):
        with suppress(OSError, ValueError), open(path(name, "json")) as file:
            if not _try_lock(file, fcntl.LOCK_SH):
                found[name] = json.load(file)
    return found


def ended() -> dict[str, str]:
    """Return the last words of the worlds that have ended by themselves."""
    found = {}
    for name in _names(".ended"):
        with suppress(OSError), open(path(name, "ended"), encoding="utf-8") as file:
            found[name] = file.read()
    return found


def find(name: str) -> dict[str, Any]:
    """Raises BadOption if there is no such world."""
    worlds = running()
    if name in worlds:
        return worlds[name]
    if last_words := ended().get(name):
        raise BadOption(f"the world {name} {last_words}")
    others = f"These run: {text.names(worlds)}" if worlds else "None runs"
    raise BadOption(f"there is no world named {name} on {socket.gethostname()}. {others}")


def mismatch(facts: dict[str, Any]) -> str:
    """Say how the host's software differs from ours. The two exchange pickles, so nothing may."""
    ours = versions()
    theirs = facts["software"]
    differing = [name for name in ours if theirs.get(name) != ours[name]]
    return ", and ".join(f"{name} {theirs.get(name)} where this is {ours[name]}" for name in differing)


def connect(name: str) -> Connection:
    """Raises BadOption."""
    facts = find(name)
    if difference := mismatch(facts):
        raise BadOption(
            f"the world {name} runs {difference}. It goes on as it was. If {facts['python']} still has that version, "
            f"reach it with: {facts['python']} -m nbdist status {name}"
        )
    with socket.socket(socket.AF_UNIX) as link:
        link.setblocking(True)
        try:
            link.connect(path(name, "sock"))
        except OSError as error:
            raise BadOption(f"the world {name} does not answer ({error.strerror})") from None
        return Connection(link.detach())
