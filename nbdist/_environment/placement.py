"""Where the ranks run, as a function of the hardware and the options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._base import text
from .._base.errors import BadOption
from . import network, numa
from .hardware import Accelerators, Node
from .options import Options
from .process_state import GPU_VISIBILITY

# The bytes that a rank needs. An idle one was measured at about 10 and 200 MiB, and the rest is room to do something.
_FORKED_RANK = 32 << 20
_SPAWNED_RANK = 256 << 20
_NCCL = {
    # torch's watchdog would kill the process that we mean to repair, or hold up the repair by a minute.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # With this there would be no watchdog at all, and it is the watchdog that marks an operation as finished.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # A group connects as it is made. Otherwise each algorithm's first use would block where nothing can free it.
    "NCCL_RUNTIME_CONNECT": "0",
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}


@dataclass(frozen=True)
class Placement:
    """A world's size, devices, backend and launcher. Worlds with equal placements are interchangeable."""

    size: int
    device: str
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    backend: str
    reason: str = field(compare=False)  # why this device and backend were chosen
    numa: int | str | None = None
    init_method: str = "file"
    launcher: str = "local"
    nodes: int | None = None
    hosts: tuple[str, ...] | None = None
    name: str | None = None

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
    """Where one rank runs."""

    node: Node
    node_rank: int
    local_rank: int
    where: Placement  # of its node's ranks alone
    cpus: int  # how many the node's ranks share

    @property
    def device(self) -> str:
        return self.where.device_of(self.local_rank)


def place(options: Options, found: Accelerators, visible: str | None) -> Placement:
    """Place a world on this machine. `visible` is the notebook's CUDA_VISIBLE_DEVICES."""
    chosen = _devices(options, found, visible)
    return replace(chosen, numa=_numa(options), init_method=options.init_method or "file")


def _numa(options: Options) -> int | str | None:
    return None if options.numa == "off" else options.numa


def visible_gpus(environ: Mapping[str, str]) -> str | None:
    return environ.get("HIP_VISIBLE_DEVICES") or environ.get("CUDA_VISIBLE_DEVICES")


def check_launcher(options: Options, size: int) -> None:
    """Refuse the options that do not go with the launcher, or with each other."""
    launcher = options.launcher
    nodes = len(options.hosts) if options.hosts else options.nodes or 1
    if (launcher == "ssh") != bool(options.hosts):
        raise BadOption("hosts and --launcher ssh go together")
    if options.nodes not in (None, nodes):
        raise BadOption(f"there are {nodes} hosts, so nodes cannot be {options.nodes}")
    if options.slurm and launcher != "slurm":
        raise BadOption("slurm's options need --launcher slurm")
    if options.python and launcher not in ("slurm", "ssh"):
        raise BadOption("python is for the slurm and ssh launchers")
    if nodes > 1 and launcher == "local":
        raise BadOption("more than one node needs another launcher, such as slurm or ssh")
    if options.join_file and launcher != "torchrun":
        raise BadOption("a join file is for the torchrun launcher")
    if options.elastic and launcher != "torchrun":
        raise BadOption("elastic is for the torchrun launcher")
    if options.host and launcher not in ("slurm", "ray") and not options.join_file:
        raise BadOption("host is for the slurm and ray launchers, or for torchrun with a join file")
    if nodes > 1 and launcher == "torchrun" and not options.join_file:
        raise BadOption(f"torchrun on {nodes} nodes needs a join file")
    if size % nodes:
        raise BadOption(f"{size} ranks cannot be spread evenly over {nodes} nodes")
    if options.init_method == "file" and launcher != "local":
        raise BadOption("the file init method needs the local launcher")
    if options.isolation != "off" and launcher != "local":
        raise BadOption("isolation needs the local launcher")
    if options.gpus and launcher == "ray":
        raise BadOption("Ray chooses the GPUs, so the gpus option cannot be given")
    if options.elastic.get("rdzv_backend", "c10d") != "c10d" and "rdzv_endpoint" not in options.elastic:
        raise BadOption("this rdzv_backend needs an rdzv_endpoint")


def ask_of_cluster(options: Options, size: int, nodes: int | None) -> Placement:
    """Place a world on a cluster. What is left empty is settled by `seat`, once the nodes have said what they have."""
    device = options.device or ""
    backend = options.backend or ""
    return Placement(
        size=size,
        device=device,
        gpus=tuple(map(str, options.gpus or ())),
        backend=backend,
        reason="",
        numa=_numa(options),
        init_method=options.init_method or "env",
        launcher=options.launcher,
        nodes=nodes,
        hosts=options.hosts,
    )


def seat(asked: Placement, options: Options, nodes: Sequence[Node]) -> tuple[Placement, dict[int, Seat]]:
    """Return the whole world's placement with nothing left open, and each rank's seat."""
    cpus = [node.cpus for node in nodes]
    if asked.launcher == "local":
        world = asked
        places = [asked]
        if isinstance(asked.numa, int):
            cpus = [min(cpus[0], len(numa.nodes()[asked.numa]))]
    else:
        places = [_on_node(replace(options, device=asked.device or None), node) for node in nodes]
        if len({place.device for place in places}) > 1:
            bare = ", ".join(node.host for node, place in zip(nodes, places, strict=True) if not place.gpus)
            raise BadOption(f"torch sees GPUs on some nodes, but none on {bare}; to go without, choose the cpu device")
        # If any node has to use gloo, all do.
        least = next((place for place in places if place.backend == "gloo"), places[0])
        world = replace(asked, device=least.device, backend=least.backend, reason=least.reason, nodes=len(nodes))

    seats = {}
    for index, node in enumerate(nodes):
        for local_rank, rank in enumerate(node.ranks):
            seats[rank] = Seat(node, node_rank=index, local_rank=local_rank, where=places[index], cpus=cpus[index])
    return world, seats


def _on_node(options: Options, node: Node) -> Placement:
    try:
        return _devices(replace(options, n=len(node.ranks)), node.accelerators, visible_gpus(node.environ))
    except BadOption as error:
        raise BadOption(f"on {node.host}, {error}") from None


def _devices(options: Options, found: Accelerators, visible: str | None) -> Placement:
    """Choose the device, the GPUs and the backend for the ranks of one machine."""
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
    return _on_gpus(options, found, visible)


def _on_gpus(options: Options, found: Accelerators, visible: str | None) -> Placement:
    gpus = _choose(options.gpus, found.gpus, visible)
    size = options.n or len(gpus)
    if options.backend == "nccl" and not found.nccl:
        raise BadOption("this torch was built without NCCL")
    if size > len(gpus):
        default_backend, reason = "gloo", f"{size} ranks share {text.count(len(gpus), 'GPU')}"
    elif not found.nccl:
        default_backend, reason = "gloo", "this torch was built without NCCL"
    elif options.backend == "gloo":
        default_backend, reason = "gloo", "as asked"
    else:
        default_backend, reason = "nccl", "a GPU for each rank"
    return Placement(size, "cuda", gpus, options.backend or default_backend, reason)


def _choose(wanted: tuple[int | str, ...] | None, count: int, visible: str | None) -> tuple[str, ...]:
    """Name the wanted GPUs for CUDA_VISIBLE_DEVICES. A number counts among those that are visible already."""
    names = [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))
    if wanted is None:
        return tuple(names)
    for gpu in wanted:
        if isinstance(gpu, int) and gpu >= len(names):
            raise BadOption(f"there is no GPU {gpu}: {len(names)} are visible, counted from 0")
        if isinstance(gpu, str) and visible and gpu not in names:
            raise BadOption(f"{gpu} is not listed in CUDA_VISIBLE_DEVICES")
    return tuple(names[gpu] if isinstance(gpu, int) else gpu for gpu in wanted)


def threads(options: Options, size: int, cpus: int, environ: Mapping[str, str]) -> int:
    """Return the threads for a rank: by the option, or else by OMP_NUM_THREADS, or else its share of the CPUs."""
    if options.threads:
        return options.threads
    explicit = options.env.get("OMP_NUM_THREADS", environ.get("OMP_NUM_THREADS", "")).partition(",")[0]
    if explicit.isdecimal() and int(explicit) > 0:
        return int(explicit)
    return max(1, cpus // size)


def check_memory(size: int, available: int, forked: bool) -> None:
    needed = size * (_FORKED_RANK if forked else _SPAWNED_RANK)
    if needed > available:
        raise BadOption(f"{size} ranks need about {text.size(needed)} of memory, and {text.size(available)} is free")


def environment(world: Placement, seat: Seat, run_id: str, port: int) -> dict[str, str]:
    """Return a rank's variables: those that torchrun set or would set, and those that choose its GPUs and network."""
    node = seat.node
    rank = node.ranks[seat.local_rank]
    variables = {
        "RANK": str(rank),
        "ROLE_RANK": str(rank),
        "LOCAL_RANK": str(seat.local_rank),
        "WORLD_SIZE": str(world.size),
        "ROLE_WORLD_SIZE": str(world.size),
        "LOCAL_WORLD_SIZE": str(len(node.ranks)),
        "ROLE_NAME": "default",
        "GROUP_RANK": str(seat.node_rank),
        "GROUP_WORLD_SIZE": str(world.nodes or 1),
        "MASTER_ADDR": network.LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "PYTHONUNBUFFERED": "1",
    }
    variables |= node.identities.get(rank, {})  # What a real torchrun set takes precedence.
    variables |= {name: node.environ[name] for name in GPU_VISIBILITY if name in node.environ}
    if world.nodes in (None, 1):
        interface = network.LOOPBACK_INTERFACE
    else:
        interface = node.environ.get("GLOO_SOCKET_IFNAME", node.interface)
    variables["GLOO_SOCKET_IFNAME"] = interface
    variables["TORCH_FR_BUFFER_SIZE"] = "32"  # Each entry of the flight recorder costs time whenever that is read.
    if seat.where.gpus:
        names = {"CUDA_VISIBLE_DEVICES"} | ({"HIP_VISIBLE_DEVICES"} & node.environ.keys())  # ROCm prefers the latter.
        variables |= dict.fromkeys(names, ",".join(seat.where.gpus))
    if world.backend == "nccl":
        variables |= _NCCL | {"NCCL_SOCKET_IFNAME": node.environ.get("NCCL_SOCKET_IFNAME", f"={interface}")}
    # NCCL refuses to let two ranks of one host share a GPU, so each rank poses as a host of its own.
    if world.backend == "nccl" and seat.where.shares_gpus:
        variables |= {"NCCL_HOSTID": f"{run_id}-{rank}", "NCCL_IB_DISABLE": "1"}
    return variables
