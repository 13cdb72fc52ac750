"""Where the ranks run, as a function of the hardware and the options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._base import text
from .._base.errors import BadOption
from . import network, numa
from .hardware import Accelerators, Node
from .options import Options
from .process_state import GPU_VISIBILITY

# Measured at about 10 and 200 MiB for an idle rank; the rest is room to do something.
_FORKED_RANK, _SPAWNED_RANK = 32 << 20, 256 << 20
# NCCL's watchdog would kill the process that we mean to repair, or hold up the repair by a minute.
_NCCL = {
    f"TORCH_NCCL_{name}": "0"
    for name in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "RETHROW_CUDA_ERRORS", "WAIT_TIMEOUT_DUMP_MILSEC")
}


@dataclass(frozen=True)
class Placement:
    """Worlds with equal placements are interchangeable."""

    size: int
    device: str
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    backend: str
    reason: str = field(compare=False)
    numa: int | str | None = None
    init_method: str = "file"
    launcher: str = "local"
    nodes: int | None = None
    hosts: tuple[str, ...] | None = None

    def device_of(self, rank: int) -> str:
        return f"cuda:{rank % len(self.gpus)}" if self.gpus else self.device

    @property
    def torch_backend(self) -> str:
        return "cpu:gloo,cuda:nccl" if self.backend == "nccl" else "gloo"

    @property
    def shares_gpus(self) -> bool:
        return 0 < len(self.gpus) < self.size


@dataclass(frozen=True)
class Seat:
    """One rank's place."""

    node: Node
    node_rank: int
    local_rank: int
    where: Placement  # of its node's ranks alone
    cpus: int  # that those share

    @property
    def device(self) -> str:
        return self.where.device_of(self.local_rank)


def place(options: Options, found: Accelerators, visible: str | None) -> Placement:
    """`visible` is the notebook's CUDA_VISIBLE_DEVICES."""
    chosen = _devices(options, found, visible)
    return replace(chosen, numa=_numa(options), init_method=options.init_method or "file")


def _numa(options: Options) -> int | str | None:
    return None if options.numa == "off" else options.numa


def visible_gpus(environ: Mapping[str, str]) -> str | None:
    return environ.get("HIP_VISIBLE_DEVICES") or environ.get("CUDA_VISIBLE_DEVICES")


def check_launcher(options: Options, size: int) -> None:
    """Refuse the options that do not go with the launcher, or with each other."""
    launcher, nodes, elastic = options.launcher, len(options.hosts or ()) or options.nodes or 1, options.elastic
    objections = {
        "hosts and --launcher ssh go together": (launcher == "ssh") != bool(options.hosts),
        f"there are {nodes} hosts, so nodes cannot be {options.nodes}": options.nodes not in (None, nodes),
        "slurm's options need --launcher slurm": launcher != "slurm" and options.slurm,
        "python is for the slurm and ssh launchers": launcher not in ("slurm", "ssh") and options.python,
        "more than one node needs another launcher, such as slurm or ssh": launcher == "local" and nodes > 1,
        "a join file is for the torchrun launcher": launcher != "torchrun" and options.join_file,
        "elastic is for the torchrun launcher": launcher != "torchrun" and elastic,
        "host is for the slurm and ray launchers, or for torchrun with a join file": (
            options.host and launcher not in ("slurm", "ray") and not options.join_file
        ),
        f"torchrun on {nodes} nodes needs a join file": launcher == "torchrun" and nodes > 1 and not options.join_file,
        f"{size} ranks cannot be spread evenly over {nodes} nodes": size % nodes,
        "the file init method needs the local launcher": launcher != "local" and options.init_method == "file",
        "isolation needs the local launcher": launcher != "local" and options.isolation != "off",
        "Ray chooses the GPUs, so the gpus option cannot be given": launcher == "ray" and options.gpus,
        "this rdzv_backend needs an rdzv_endpoint": (
            elastic.get("rdzv_backend", "c10d") != "c10d" and "rdzv_endpoint" not in elastic
        ),
    }
    for objection in (objection for objection, applies in objections.items() if applies):
        raise BadOption(objection)


def ask_of_cluster(options: Options, size: int, nodes: int | None) -> Placement:
    """What is left empty is settled by `seat`, once the nodes have said what they have."""
    devices = (options.device or "", tuple(map(str, options.gpus or ())), options.backend or "", "")
    return Placement(
        size, *devices, _numa(options), options.init_method or "env", options.launcher, nodes, options.hosts
    )


def seat(asked: Placement, options: Options, nodes: Sequence[Node]) -> tuple[Placement, dict[int, Seat]]:
    """The whole world's placement with nothing left open, and each rank's seat."""
    world, places, cpus = asked, [asked], [node.cpus for node in nodes]
    if asked.launcher != "local":
        places = [_on_node(replace(options, device=asked.device or None), node) for node in nodes]
        if len({place.device for place in places}) > 1:
            bare = ", ".join(node.host for node, place in zip(nodes, places, strict=True) if not place.gpus)
            raise BadOption(f"torch sees GPUs on some nodes, but none on {bare}; to go without, choose the cpu device")
        least = next((place for place in places if place.backend == "gloo"), places[0])
        world = replace(asked, device=least.device, backend=least.backend, reason=least.reason, nodes=len(nodes))
    elif isinstance(asked.numa, int):
        cpus = [min(cpus[0], len(numa.nodes()[asked.numa]))]
    return world, {
        rank: Seat(node, index, local_rank, places[index], cpus[index])
        for index, node in enumerate(nodes)
        for local_rank, rank in enumerate(node.ranks)
    }


def _on_node(options: Options, node: Node) -> Placement:
    try:
        return _devices(replace(options, n=len(node.ranks)), node.accelerators, visible_gpus(node.environ))
    except BadOption as error:
        raise BadOption(f"on {node.host}, {error}") from None


def _devices(options: Options, found: Accelerators, visible: str | None) -> Placement:
    wants_gpu = options.device == "cuda" or options.gpus is not None or options.backend == "nccl"
    if wants_gpu and options.device not in (None, "cuda"):
        raise BadOption(
            f"{'NCCL' if options.backend == 'nccl' else 'the gpus option'} needs a GPU, and the cuda device"
        )
    if wants_gpu and not found.gpus:
        raise BadOption(f"{'NCCL' if options.backend == 'nccl' else 'CUDA'} needs a GPU, and torch sees none here")
    if options.device == "mps":
        if not found.mps:
            raise BadOption("the mps device needs Apple silicon, and torch sees none here")
        return Placement(options.n or 2, "mps", (), "gloo", "collectives are staged through the CPU")
    if options.device == "cpu" or not found.gpus:
        reason = "MPS is used only when asked for" if found.mps else "torch sees no CUDA GPU"
        return Placement(options.n or 2, "cpu", (), "gloo", "as asked" if options.device else reason)
    gpus = _choose(options.gpus, found.gpus, visible)
    size = options.n or len(gpus)
    if options.backend == "nccl" and not found.nccl:
        raise BadOption("this torch was built without NCCL")
    if size > len(gpus):
        obstacle = f"{size} ranks share {text.count(len(gpus), 'GPU')}"
    else:
        obstacle = "" if found.nccl else "this torch was built without NCCL"
    backend = options.backend or ("gloo" if obstacle else "nccl")
    reason = obstacle or ("as asked" if backend == "gloo" else "a GPU for each rank")
    return Placement(size, "cuda", gpus, backend, reason)


def _choose(wanted: tuple[int | str, ...] | None, count: int, visible: str | None) -> tuple[str, ...]:
    names = [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))
    for gpu in wanted or ():
        if isinstance(gpu, int) and gpu >= len(names):
            raise BadOption(f"there is no GPU {gpu}: {len(names)} are visible, counted from 0")
        if isinstance(gpu, str) and visible and gpu not in names:
            raise BadOption(f"{gpu} is not listed in CUDA_VISIBLE_DEVICES")
    return tuple(names if wanted is None else (names[gpu] if isinstance(gpu, int) else gpu for gpu in wanted))


def threads(options: Options, size: int, cpus: int, environ: Mapping[str, str]) -> int:
    explicit = options.env.get("OMP_NUM_THREADS", environ.get("OMP_NUM_THREADS", "")).partition(",")[0]
    return options.threads or (int(explicit) if explicit.isdecimal() else 0) or max(1, cpus // size)


def check_memory(size: int, available: int, forked: bool) -> None:
    needed = size * (_FORKED_RANK if forked else _SPAWNED_RANK)
    if needed > available:
        raise BadOption(f"{size} ranks need about {text.size(needed)} of memory, and {text.size(available)} is free")


def environment(world: Placement, seat: Seat, run_id: str, port: int) -> dict[str, str]:
    """What torchrun set for this rank, or else would set, and what keeps its traffic on the right interface."""
    node, alone = seat.node, world.nodes in (None, 1)
    rank = node.ranks[seat.local_rank]
    variables = dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)) | {"LOCAL_RANK": str(seat.local_rank)}
    variables |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world.size))
    variables |= {"LOCAL_WORLD_SIZE": str(len(node.ranks)), "ROLE_NAME": "default"}
    variables |= {"GROUP_RANK": str(seat.node_rank), "GROUP_WORLD_SIZE": str(world.nodes or 1)}
    variables |= {"MASTER_ADDR": network.LOOPBACK, "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": run_id}
    variables |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": "False", "PYTHONUNBUFFERED": "1", **node.identities.get(rank, {})}
    variables |= {name: node.environ[name] for name in GPU_VISIBILITY if name in node.environ}
    interface = network.LOOPBACK_INTERFACE if alone else node.environ.get("GLOO_SOCKET_IFNAME", node.interface)
    # Each entry costs time whenever the recorder is read.
    variables |= {"GLOO_SOCKET_IFNAME": interface, "TORCH_FR_BUFFER_SIZE": "32"}
    if seat.where.gpus:
        names = {"CUDA_VISIBLE_DEVICES"} | ({"HIP_VISIBLE_DEVICES"} & node.environ.keys())  # ROCm prefers the latter
        variables |= dict.fromkeys(names, ",".join(seat.where.gpus))
    if world.backend == "nccl":
        variables |= _NCCL | {"NCCL_SOCKET_IFNAME": node.environ.get("NCCL_SOCKET_IFNAME", f"={interface}")}
    if world.backend == "nccl" and seat.where.shares_gpus:  # NCCL refuses that only of ranks on one host
        variables |= {"NCCL_HOSTID": f"{run_id}-{rank}", "NCCL_IB_DISABLE": "1"}
    return variables
