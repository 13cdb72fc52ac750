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
sys.path = [one for one in sys.path if one]
try: from {module} import {function}
except ImportError as error: sys.exit("{complaint}: " + str(error))
{function}()"""


def command(python: str | None, function: str = "work") -> str:
    """For any shell, so on one line."""
    python = python or sys.executable
    home = "~/" * python.startswith("~/")
    program = f"exec({json.dumps(_PROGRAM.format(module=__name__, function=function, complaint=NO_NBDIST))})"
    return home + shlex.join([python.removeprefix(home), "-c", program])


def plan(key: JoinInfo, size: int, nodes: int, index: int | None = None, name: str | None = None) -> bytes:
    """Without an index, Slurm gives one."""
    return json.dumps({"key": asdict(key), "size": size, "nodes": nodes, "index": index, "name": name}).encode() + b"\n"


def explain(output: str, python: str | None) -> str:
    """The fix for a worker that could not start."""
    python = python or sys.executable
    if NO_NBDIST in output:
        return f"Install the notebook's nbdist there for {python}, or choose another interpreter with --python."
    if any(
        python.removeprefix("~") in line and ("No such file" in line or "not found" in line)
        for line in output.split("\n")
    ):
        return f"It has no {python}. Give the path of its Python with --python."
    return ""


def print_gpus() -> None:
    from ..._environment import hardware

    print(hardware.find_accelerators().gpus)


def work() -> None:
    given = json.loads(sys.stdin.readline())
    in_slurm, each, warned = given["index"] is None, given["size"] // given["nodes"], list[int]()
    first = each * (int(os.environ["SLURM_PROCID"]) if in_slurm else given["index"])
    if in_slurm:
        os.environ[supervisor.OUTLAST_WARNINGS] = "1"
        for number in supervisor.WARNINGS:
            signal.signal(number, lambda number, _: warned.append(number))
    host, ranks = given["name"] or socket.gethostname(), list(range(first, first + each))
    arrival = relay.Arrival(host, join_file.versions(), given["size"], ranks, first, {}, restarts=False)
    try:
        relay.work(JoinInfo(**given["key"]), arrival, address=None if in_slurm else _own_address(), warned=warned)
    except (BadOption, Disconnected, RankCrashed) as error:
        sys.exit(f"nbdist: {error}")


def _own_address() -> str:
    """Where the other nodes are likely to reach this one: where ssh did."""
    reached = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], ""][0]
    return reached if network.interface_of(reached) != network.LOOPBACK_INTERFACE else network.public_address()
