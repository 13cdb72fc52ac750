"""Workers through torchrun: the command for the user's nodes, or torch's elastic agent on this machine."""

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

_PATIENCE = 900  # torch's own default for a rendezvous
_LINGER = 5
# torch takes a node whose clock is 15 s behind for dead. This allows a day.
_RENDEZVOUS = "is_host=0,keep_alive_max_attempt=18000"


def invite(size: int, nodes: int, join_file: str, host: str | None, elastic: Mapping[str, str]) -> Cluster:
    """Write the join file. The user runs torchrun."""
    with Cluster.opening(size, host or network.public_address(), _patience(elastic)) as cluster:
        cluster.publish(join_file)
        ours: dict[str, str] = {}
        if "rdzv_endpoint" in elastic:
            cluster.drive(agent_process.idle)
        else:  # torchrun would serve its rendezvous on a node, but which machines those are is not known here
            with socket.create_server((cluster.join_info.host, 0), backlog=1024) as listener:
                cluster.drive(partial(_serve_store, listener.fileno()), descriptors=[listener.fileno()])
                ours = {
                    "rdzv_endpoint": f"{cluster.join_info.host}:{listener.getsockname()[1]}",
                    "rdzv_configs": _RENDEZVOUS,
                }
        words = ["torchrun", *_arguments(size, nodes, ours, elastic)]
        if assignments := [f"{name}={value}" for name, value in _variables(elastic).items()]:
            words = ["env", *assignments, *words]
        cluster.instructions = _instructions(words, nodes, join_file, elastic.get("rdzv_backend") == "static")
        return cluster


def run_here(size: int, elastic: Mapping[str, str]) -> Cluster:
    with Cluster.opening(size, network.LOOPBACK, _patience(elastic)) as cluster:
        cluster.publish(path := os.path.join(cluster.agent_folder, "join"))
        ours = {"local_addr": network.LOOPBACK}
        if "rdzv_endpoint" not in elastic:  # a TCP store would listen on every interface
            ours |= {"rdzv_endpoint": os.path.join(cluster.agent_folder, "store"), "rdzv_configs": "store_type=file"}
        arguments = [*_arguments(size, 1, ours, elastic), "--log-dir", cluster.agent_folder, "--no-python"]
        worker = supervisor.command(f"{__package__}.cluster.relay", "under_torchrun", path)
        environ = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", **_variables(elastic)}
        cluster.drive(partial(_run_agent, [*arguments, *worker]), environ)
        return cluster


def _patience(elastic: Mapping[str, str]) -> float:
    return float(elastic.get("rdzv_timeout", _PATIENCE))


def _variables(elastic: Mapping[str, str]) -> dict[str, str]:
    return {VARIABLES[name]: value for name, value in elastic.items() if name in VARIABLES}


def _arguments(size: int, nodes: int, ours: Mapping[str, str], elastic: Mapping[str, str]) -> list[str]:
    chosen = {"rdzv_backend": "c10d", "run_id": uuid.uuid4().hex[:8], **ours, **elastic}
    configs = [ours.get("rdzv_configs"), elastic.get("rdzv_configs")]
    if timeout := chosen.pop("rdzv_timeout", None):
        configs.append(f"{'timeout' if chosen['rdzv_backend'] == 'static' else 'join_timeout'}={timeout}")
    chosen["rdzv_configs"] = ",".join(filter(None, configs))
    flags = [f"{FLAGS[name]}={value}" for name, value in chosen.items() if value and name in FLAGS]
    return [f"--nnodes={nodes}", f"--nproc-per-node={size // nodes}", *flags]


def _instructions(words: list[str], nodes: int, join_file: str, numbered: bool) -> list[str]:
    def command(*more: str) -> str:
        return f"`{shlex.join([*words, *more, '-m', 'nbdist', join_file])}`"

    wrote = "Wrote the join file. It holds the keys to this notebook: copy it to any node that cannot read it."
    if numbered:
        return [wrote, *(f"On node {node}, run: {command(f'--node-rank={node}')}" for node in range(nodes))]
    return [wrote, f"On {'the node' if nodes == 1 else 'each of ' + text.count(nodes, 'node')}, run: {command()}"]


def _serve_store(listener: int, stop: threading.Event) -> None:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    with socket.socket(fileno=os.dup(listener)) as copy:
        host, port = copy.getsockname()
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    stop.wait()
    # The agents meet here once more as they end. One connection is the store's own.
    deadline, connections = time.monotonic() + _LINGER, python.connections
    while time.monotonic() < deadline and sum(bool(one.raddr) and one.laddr.port == port for one in connections()) > 1:
        time.sleep(0.05)
    del store


def _run_agent(arguments: list[str], stop: threading.Event) -> None:
    from torch.distributed import run

    def end() -> None:
        stop.wait()
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the agent installs its own
    threading.Thread(target=end, daemon=True).start()
    run.main(arguments)
