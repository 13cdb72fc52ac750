"""Workers as Ray actors, in a placement group. Only the agent's process and the actors import Ray."""

import importlib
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

_PATIENCE = 300
_BUSY_TIMEOUT = 10  # for resources that the cluster has, but that others hold
_NOUNS = ("CPU", "GPU")


def reserve(size: int, nodes: int | None, threads: int, gpus: bool | None, host: str | None) -> Cluster:
    """With `gpus` None, each rank gets one if the cluster has any."""
    address, runtime = os.environ.get("RAY_ADDRESS") or "local", None
    if (ray := sys.modules.get("ray")) is not None and ray.is_initialized():
        context = ray.get_runtime_context()
        address, runtime = context.gcs_address, dict(context.runtime_env)
    with Cluster.opening(size, host or _own_address(address), _PATIENCE) as cluster:
        job = _Job(cluster.join_info, address, runtime, size, nodes, threads, gpus, cluster.agent_folder)
        environ = {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        cluster.drive(job.run, environ if address == "local" else {})
        return cluster


def _own_address(cluster: str) -> str:
    head, colon, _ = cluster.removeprefix("ray://").partition(":")
    with suppress(OSError):
        if colon:
            return network.address_towards(head)
    return network.LOOPBACK if cluster == "local" else network.public_address()


class _Job(NamedTuple):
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
        own = {
            "num_cpus": max(hardware.allowed_cpus(), self.size * self.threads),  # ranks may share CPUs here too
            "include_dashboard": False,
            "object_store_memory": 80 << 20,  # the least; no value of ours goes through it
            "_temp_dir": self.folder,
        }
        try:
            ray.init(self.address, runtime_env=self.runtime, **own if self.address == "local" else {})
        except ConnectionError as error:
            raise BadOption(f"cannot connect to Ray at {self.address}: {error}") from None
        try:
            self._hold(ray, stop)
        finally:
            ray.shutdown()

    def _hold(self, ray: Any, stop: threading.Event) -> None:
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = any(machine.get("GPU") for machine in machines) if self.gpus is None else self.gpus
        count = self.nodes or self.size
        each = self.size // count
        bundle = {"CPU": each * self.threads} | ({"GPU": each} if gpus else {})
        if missing := shortage(bundle, count, self.nodes is not None, machines):
            raise BadOption(f"the Ray cluster is too small for {text.count(self.size, 'rank')}: {missing}")
        group = ray.util.placement_group([bundle] * count, "STRICT_SPREAD" if self.nodes else "PACK")
        try:
            if not group.wait(_BUSY_TIMEOUT):
                wanted, free = {name: amount * count for name, amount in bundle.items()}, ray.available_resources()
                raise BadOption(
                    f"the Ray cluster is busy: the ranks need {_amounts(wanted, wanted)}"
                    f"{f' on {count} nodes' if self.nodes else ''}, and it has {_amounts(free, wanted)} free"
                )
            self._serve(ray, group, bundle, count, stop)
        finally:
            ray.util.remove_placement_group(group)

    def _serve(self, ray: Any, group: Any, bundle: dict[str, int], count: int, stop: threading.Event) -> None:
        inside = importlib.import_module("ray.util.scheduling_strategies").PlacementGroupSchedulingStrategy
        kind = ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0))(_Worker)
        actors = [kind.options(scheduling_strategy=inside(group, index)).remote() for index in range(count)]
        places = _results(ray, [actor.describe.remote() for actor in actors], stop)
        serving = [
            actors[index].serve.remote(self.key, self.size, ranks, visible, len(ranks) * self.threads)
            for index, ranks, visible in number(places, self.size // count)
        ]
        _results(ray, serving, stop)


def _results(ray: Any, references: list[Any], stop: threading.Event) -> list[Any]:
    """One node's failure is raised only once the others have ended too, since their ranks hold variables."""
    while len(ray.wait(references, num_returns=len(references), timeout=0.2)[0]) < len(references):
        if stop.is_set():
            sys.exit()
    return list(ray.get(references))


def shortage(
    bundle: Mapping[str, int], count: int, spread: bool, machines: Sequence[Mapping[str, float]]
) -> str | None:
    """What the machines lack to hold `count` bundles, each on its own if `spread`."""
    room = [min(int(machine.get(name, 0) // amount) for name, amount in bundle.items()) for machine in machines]
    if sum(min(one, 1) if spread else one for one in room) >= count:
        return None
    has = "; ".join(_amounts(machine, bundle) for machine in machines)
    need = f"{text.count(count, 'node')} with" if spread else f"{count} times"
    return f"they need {need} {_amounts(bundle, bundle)}, and it has {text.count(len(machines), 'node')} ({has})"


def _amounts(resources: Mapping[str, float], names: Mapping[str, int]) -> str:
    return " and ".join(text.count(int(resources.get(name, 0)), name) for name in _NOUNS if name in names)


def number(places: Sequence[tuple[str, dict[str, str]]], each: int) -> list[tuple[int, list[int], dict[str, str]]]:
    """From each actor's node and GPUs: for each node, the actor that relays, its ranks, and all their GPUs."""
    found, first = [], 0
    for indices in text.alike({index: node for index, (node, _) in enumerate(places)}).values():
        seen = [places[index][1] for index in indices]
        visible = {name: ",".join(filter(None, (one.get(name) for one in seen))) for name in seen[0]}
        found.append((indices[0], list(range(first, first := first + each * len(indices))), visible))
    return found


class _Worker:
    def describe(self) -> tuple[str, dict[str, str]]:
        context = sys.modules["ray"].get_runtime_context()
        gpus = ",".join(context.get_accelerator_ids().get("GPU", ()))
        names = [
            name for name in process_state.GPU_VISIBILITY[:2] if name in os.environ
        ] or process_state.GPU_VISIBILITY[:1]
        return context.get_node_id(), dict.fromkeys(names, gpus)

    def serve(self, key: JoinInfo, size: int, ranks: list[int], visible: dict[str, str], cpus: int) -> None:
        os.environ.update(visible)
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's, for this actor's bundle alone
        relay.work(
            key, relay.Arrival(socket.gethostname(), join_file.versions(), size, ranks, ranks[0], {}, False), cpus
        )
