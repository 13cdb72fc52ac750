"""Workers as Ray actors, in a placement group. Only the agent's process and the actors import Ray."""

import importlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._base import text
from .._base.errors import BadOption
from .._environment import hardware, network, process_state
from .cluster import join_file, relay
from .cluster.join_file import JoinInfo
from .cluster.launcher import Cluster

_log = logging.getLogger(__name__)

_PATIENCE = 300
_BUSY_TIMEOUT = 10  # for resources that the cluster has, but that others hold
_NOUNS = ("CPU", "GPU")


def reserve(size: int, nodes: int | None, threads: int, gpus: bool | None, host: str | None) -> Cluster:
    """Ask Ray for the workers. With `gpus` None, each rank gets one if the cluster has any."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    runtime = None
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        context = ray.get_runtime_context()
        address = context.gcs_address
        runtime = dict(context.runtime_env)
    with Cluster.opening(size, host or _own_address(address), _PATIENCE) as cluster:
        driver = _RayDriver(
            key=cluster.join_info,
            address=address,
            runtime=runtime,
            size=size,
            nodes=nodes,
            threads=threads,
            gpus=gpus,
            folder=cluster.agent_folder,
        )
        environ = {}
        if address == "local":
            environ = {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        cluster.drive(driver.run, environ)
        _log.debug("Started a Ray driver for %s ranks.", size)
        return cluster


def _own_address(cluster: str) -> str:
    """Return the address at which the nodes of the Ray cluster at this address can reach the notebook."""
    head, colon, _ = cluster.removeprefix("ray://").partition(":")
    with suppress(OSError):
        if colon:
            return network.address_towards(head)
    return network.LOOPBACK if cluster == "local" else network.public_address()


class _RayDriver(NamedTuple):
    """The program of the agent process. It reserves a placement group, and runs the workers in it."""

    key: JoinInfo
    address: str
    runtime: dict[str, Any] | None
    size: int
    nodes: int | None
    threads: int
    gpus: bool | None
    folder: str

    def run(self, stop: threading.Event) -> None:
        ray: Any = importlib.import_module("ray")
        settings = {}
        if self.address == "local":
            settings = {
                "num_cpus": max(hardware.allowed_cpus(), self.size * self.threads),  # Ranks may share CPUs here too.
                "include_dashboard": False,
                "object_store_memory": 80 << 20,  # This is Ray's minimum. No value of ours goes through the store.
                "_temp_dir": self.folder,
            }
        try:
            ray.init(self.address, runtime_env=self.runtime, **settings)
        except ConnectionError as error:
            raise BadOption(f"cannot connect to Ray at {self.address}: {error}") from None
        try:
            self._hold(ray, stop)
        finally:
            ray.shutdown()

    def _hold(self, ray: Any, stop: threading.Event) -> None:
        """Hold a placement group for as long as the workers run. It has a bundle for each node, or else each rank."""
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = any(machine.get("GPU") for machine in machines) if self.gpus is None else self.gpus
        count = self.nodes or self.size
        ranks_per_bundle = self.size // count
        bundle = {"CPU": ranks_per_bundle * self.threads}
        if gpus:
            bundle["GPU"] = ranks_per_bundle
        if missing := shortage(bundle, count, self.nodes is not None, machines):
            raise BadOption(f"the Ray cluster is too small for {text.count(self.size, 'rank')}: {missing}")
        group = ray.util.placement_group([bundle] * count, "STRICT_SPREAD" if self.nodes else "PACK")
        try:
            if not group.wait(_BUSY_TIMEOUT):
                wanted = {name: amount * count for name, amount in bundle.items()}
                need = _amounts(wanted, wanted)
                if self.nodes:
                    need += f" on {count} nodes"
                free = _amounts(ray.available_resources(), wanted)
                raise BadOption(f"the Ray cluster is busy: the ranks need {need}, and it has {free} free")
            self._serve(ray, group, bundle, count, stop)
        finally:
            ray.util.remove_placement_group(group)

    def _serve(self, ray: Any, group: Any, bundle: dict[str, int], count: int, stop: threading.Event) -> None:
        strategy = importlib.import_module("ray.util.scheduling_strategies").PlacementGroupSchedulingStrategy
        actor_class = ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0))(_Worker)
        actors = [actor_class.options(scheduling_strategy=strategy(group, index)).remote() for index in range(count)]
        places = _results(ray, [actor.describe.remote() for actor in actors], stop)
        serving = [
            actors[index].serve.remote(self.key, self.size, ranks, visible, len(ranks) * self.threads)
            for index, ranks, visible in number(places, self.size // count)
        ]
        _results(ray, serving, stop)


def _results(ray: Any, references: list[Any], stop: threading.Event) -> list[Any]:
    """Wait for all the calls. One node's failure is raised only then, since the others' ranks still hold variables."""
    while len(ray.wait(references, num_returns=len(references), timeout=0.2)[0]) < len(references):
        if stop.is_set():
            sys.exit()
    return list(ray.get(references))


def shortage(
    bundle: Mapping[str, int], count: int, spread: bool, machines: Sequence[Mapping[str, float]]
) -> str | None:
    """Say what the machines lack to hold `count` bundles, each on its own machine if `spread`, or return None."""
    room = 0
    for machine in machines:
        fitting = min(int(machine.get(name, 0) // amount) for name, amount in bundle.items())
        room += min(fitting, 1) if spread else fitting
    if room >= count:
        return None
    has = "; ".join(_amounts(machine, bundle) for machine in machines)
    need = f"{text.count(count, 'node')} with" if spread else f"{count} times"
    return f"they need {need} {_amounts(bundle, bundle)}, and it has {text.count(len(machines), 'node')} ({has})"


def _amounts(resources: Mapping[str, float], names: Mapping[str, int]) -> str:
    return " and ".join(text.count(int(resources.get(name, 0)), name) for name in _NOUNS if name in names)


def number(places: Sequence[tuple[str, dict[str, str]]], each: int) -> list[tuple[int, list[int], dict[str, str]]]:
    """Number the ranks node by node, since Ray may have put several actors on one.

    `places` has each actor's node and its variables for GPU visibility, and `each` is the number of ranks for an actor.
    For each node, return the index of the actor that relays, the node's ranks, and variables that show all their GPUs.
    """
    found = []
    first = 0
    for indices in text.alike({index: node for index, (node, _) in enumerate(places)}).values():
        environs = [places[index][1] for index in indices]
        visible = {}
        for name in environs[0]:
            visible[name] = ",".join(environ[name] for environ in environs if environ.get(name))
        ranks = list(range(first, first + each * len(indices)))
        found.append((indices[0], ranks, visible))
        first += len(ranks)
    return found


class _Worker:
    """The Ray actor."""

    def describe(self) -> tuple[str, dict[str, str]]:
        """Return this actor's node, and the variables that make its GPUs visible."""
        context = sys.modules["ray"].get_runtime_context()
        gpus = ",".join(context.get_accelerator_ids().get("GPU", ()))
        names = [name for name in process_state.GPU_VISIBILITY[:2] if name in os.environ]
        if not names:
            names = [process_state.GPU_VISIBILITY[0]]
        return context.get_node_id(), dict.fromkeys(names, gpus)

    def serve(self, key: JoinInfo, size: int, ranks: list[int], visible: dict[str, str], cpus: int) -> None:
        os.environ.update(visible)
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray set it for this actor's bundle alone.
        arrival = relay.Arrival(
            host=socket.gethostname(),
            versions=join_file.versions(),
            world_size=size,
            ranks=ranks,
            first=ranks[0],
            identity={},
            restarts=False,
        )
        relay.work(key, arrival, cpus)
