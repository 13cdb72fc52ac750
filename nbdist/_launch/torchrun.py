"""Workers through torchrun: the command for the user's nodes, or torch's elastic agent on this machine."""

import logging
import os
import shlex
import signal
import socket
import threading
import time
import uuid
from collections.abc import Mapping
from functools import partial

from .._base import text
from .._compat import python
from .._compat.torchrun import FLAGS, VARIABLES
from .._environment import network
from . import supervisor
from .cluster import agent_process
from .cluster.launcher import Cluster

_log = logging.getLogger(__name__)

_PATIENCE = 900  # torch's own default for a rendezvous
_LINGER = 5  # the seconds for which the rendezvous store waits for the agents to leave
# torch takes a node whose clock is 15 s behind for dead. This allows a day.
_RENDEZVOUS = "is_host=0,keep_alive_max_attempt=18000"


def invite(size: int, nodes: int, join_file: str, host: str | None, elastic: Mapping[str, str]) -> Cluster:
    """Write the join file. The user runs torchrun."""
    with Cluster.opening(size, host or network.public_address(), _patience(elastic)) as cluster:
        cluster.publish(join_file)
        ours: dict[str, str] = {}
        if "rdzv_endpoint" in elastic:
            cluster.drive(agent_process.idle)
        else:  # torchrun would serve its rendezvous on a node, but the nodes are not known here, so we serve it.
            with socket.create_server((cluster.join_info.host, 0), backlog=1024) as listener:
                cluster.drive(partial(_serve_store, listener.fileno()), descriptors=[listener.fileno()])
                ours = {
                    "rdzv_endpoint": f"{cluster.join_info.host}:{listener.getsockname()[1]}",
                    "rdzv_configs": _RENDEZVOUS,
                }
        words = ["torchrun", *_arguments(size, nodes, ours, elastic)]
        assignments = [f"{name}={value}" for name, value in _variables(elastic).items()]
        if assignments:
            words = ["env", *assignments, *words]
        cluster.instructions = _instructions(words, nodes, join_file, elastic.get("rdzv_backend") == "static")
        _log.debug("Wrote the join file, for the user to run torchrun on %s nodes.", nodes)
        return cluster


def run_here(size: int, elastic: Mapping[str, str]) -> Cluster:
    """Run torch's elastic agent on this machine, in the agent process."""
    with Cluster.opening(size, network.LOOPBACK, _patience(elastic)) as cluster:
        path = os.path.join(cluster.agent_folder, "join")
        cluster.publish(path)
        ours = {"local_addr": network.LOOPBACK}
        if "rdzv_endpoint" not in elastic:  # A TCP store would listen on every interface.
            ours |= {"rdzv_endpoint": os.path.join(cluster.agent_folder, "store"), "rdzv_configs": "store_type=file"}
        arguments = [*_arguments(size, 1, ours, elastic), "--log-dir", cluster.agent_folder, "--no-python"]
        worker = supervisor.command(f"{__package__}.cluster.relay", "under_torchrun", path)
        environ = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", **_variables(elastic)}
        cluster.drive(partial(_run_agent, [*arguments, *worker]), environ)
        _log.debug("Started torch's elastic agent for %s ranks.", size)
        return cluster


def _patience(elastic: Mapping[str, str]) -> float:
    return float(elastic.get("rdzv_timeout", _PATIENCE))


def _variables(elastic: Mapping[str, str]) -> dict[str, str]:
    return {VARIABLES[name]: value for name, value in elastic.items() if name in VARIABLES}


def _arguments(size: int, nodes: int, ours: Mapping[str, str], elastic: Mapping[str, str]) -> list[str]:
    """Return torchrun's flags. The user's `elastic` options win over `ours`, but `rdzv_configs` add up."""
    chosen = {"rdzv_backend": "c10d", "run_id": uuid.uuid4().hex[:8], **ours, **elastic}
    configs = [ours.get("rdzv_configs"), elastic.get("rdzv_configs")]
    if timeout := chosen.pop("rdzv_timeout", None):
        configs.append(f"{'timeout' if chosen['rdzv_backend'] == 'static' else 'join_timeout'}={timeout}")
    chosen["rdzv_configs"] = ",".join(filter(None, configs))
    flags = []
    for name, value in chosen.items():
        if value and name in FLAGS:
            flags.append(f"{FLAGS[name]}={value}")
    return [f"--nnodes={nodes}", f"--nproc-per-node={size // nodes}", *flags]


def _instructions(words: list[str], nodes: int, join_file: str, numbered: bool) -> list[str]:
    def command(*more: str) -> str:
        return f"`{shlex.join([*words, *more, '-m', 'nbdist', join_file])}`"

    wrote = "Wrote the join file. It holds the keys to this notebook: copy it to any node that cannot read it."
    if numbered:
        return [wrote, *(f"On node {node}, run: {command(f'--node-rank={node}')}" for node in range(nodes))]
    where = "the node" if nodes == 1 else f"each of {text.count(nodes, 'node')}"
    return [wrote, f"On {where}, run: {command()}"]


def _serve_store(listener: int, stop: threading.Event) -> None:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    with socket.socket(fileno=os.dup(listener)) as copy:
        host, port = copy.getsockname()
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    stop.wait()
    # The agents meet here once more as they end. One connection is the store's own.
    deadline = time.monotonic() + _LINGER
    while time.monotonic() < deadline and _count_clients(port) > 1:
        time.sleep(0.05)
    del store


def _count_clients(port: int) -> int:
    connected = [connection for connection in python.connections() if connection.raddr]
    return sum(connection.laddr.port == port for connection in connected)


def _run_agent(arguments: list[str], stop: threading.Event) -> None:
    from torch.distributed import run

    def end() -> None:
        stop.wait()
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the agent installs its own
    threading.Thread(target=end, daemon=True).start()
    run.main(arguments)
