"""The worker that Slurm or ssh starts on a node, once for all its ranks. Its plan, with the keys, comes on stdin."""

import json
import os
import shlex
import signal
import socket
import sys
from dataclasses import asdict

from ..._base.errors import BadOption, RankCrashed
from ..._environment import network
from .. import supervisor
from . import join_file, relay
from .connection import Disconnected
from .join_file import JoinInfo

NO_NBDIST = "cannot import this version of nbdist"
_PROGRAM = """import sys
sys.path = [entry for entry in sys.path if entry]
try: from {module} import {function}
except ImportError as error: sys.exit("{complaint}: " + str(error))
{function}()"""


def command(python: str | None, function: str = "work") -> str:
    """Return a command that calls a function of this module. It is one line, so that any shell can run it."""
    python = python or sys.executable
    home = "~/" if python.startswith("~/") else ""  # It stays unquoted, for the node's shell to expand.
    program = f"exec({json.dumps(_PROGRAM.format(module=__name__, function=function, complaint=NO_NBDIST))})"
    return home + shlex.join([python.removeprefix(home), "-c", program])


def plan(key: JoinInfo, size: int, nodes: int, index: int | None = None, name: str | None = None) -> bytes:
    """Return the standard input for `work`. `index` is the node's number, which Slurm supplies if it is None."""
    return json.dumps({"key": asdict(key), "size": size, "nodes": nodes, "index": index, "name": name}).encode() + b"\n"


def explain(output: str, python: str | None) -> str:
    """Return advice for a worker that could not start, if its output shows a known cause."""
    python = python or sys.executable
    if NO_NBDIST in output:
        return f"Install the notebook's nbdist there for {python}, or choose another interpreter with --python."
    for line in output.split("\n"):
        if python.removeprefix("~") in line and ("No such file" in line or "not found" in line):
            return f"It has no {python}. Give the path of its Python with --python."
    return ""


def print_gpus() -> None:
    from ..._environment import hardware

    print(hardware.find_accelerators().gpus)


def work() -> None:
    given = json.loads(sys.stdin.readline())
    in_slurm = given["index"] is None
    index = int(os.environ["SLURM_PROCID"]) if in_slurm else given["index"]
    ranks_per_node = given["size"] // given["nodes"]
    first = ranks_per_node * index
    warned: list[int] = []  # the signals with which Slurm has announced the job's end
    if in_slurm:
        os.environ[supervisor.OUTLAST_WARNINGS] = "1"
        for number in supervisor.WARNINGS:
            signal.signal(number, lambda number, _: warned.append(number))
    arrival = relay.Arrival(
        host=given["name"] or socket.gethostname(),
        versions=join_file.versions(),
        world_size=given["size"],
        ranks=list(range(first, first + ranks_per_node)),
        first=first,
        identity={},
        restarts=False,
    )
    try:
        relay.work(JoinInfo(**given["key"]), arrival, address=None if in_slurm else _own_address(), warned=warned)
    except (BadOption, Disconnected, RankCrashed) as error:
        sys.exit(f"nbdist: {error}")


def _own_address() -> str:
    """Return the address at which ssh reached this node, since the other nodes can probably reach it there too."""
    fields = os.environ.get("SSH_CONNECTION", "").split()  # the client's address and port, then the server's
    reached = fields[2] if len(fields) > 2 else ""
    if network.interface_of(reached) == network.LOOPBACK_INTERFACE:
        return network.public_address()
    return reached
