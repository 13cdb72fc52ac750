"""Where the ranks run, as a pure function of the hardware and the options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from .._launchers.hardware import Accelerators
from .._wire import text
from .._wire.errors import BadOption
from .options import Options

# Measured at about 10 and 200 MiB for an idle rank; the rest is room to do something.
_FORKED_RANK, _SPAWNED_RANK = 32 << 20, 256 << 20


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

    def device_of(self, rank: int) -> str:
        return f"cuda:{rank % len(self.gpus)}" if self.gpus else self.device

    @property
    def torch_backend(self) -> str:
        return "cpu:gloo,cuda:nccl" if self.backend == "nccl" else "gloo"

    @property
    def shares_gpus(self) -> bool:
        return 0 < len(self.gpus) < self.size


def place(options: Options, found: Accelerators, visible: str | None) -> Placement:
    """`visible` is the notebook's CUDA_VISIBLE_DEVICES."""
    chosen = _devices(options, found, visible)
    return replace(chosen, numa=None if options.numa == "off" else options.numa, init_method=options.init_method)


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
    if size > len(gpus):
        obstacle = f"{size} ranks share {text.count(len(gpus), 'GPU')}, and NCCL needs one for each rank"
    else:
        obstacle = "" if found.nccl else "this torch was built without NCCL"
    if obstacle and options.backend == "nccl":
        raise BadOption(obstacle)
    backend = options.backend or ("gloo" if obstacle else "nccl")
    return Placement(
        size, "cuda", gpus, backend, obstacle or ("as asked" if backend == "gloo" else "a GPU for each rank")
    )


def _choose(wanted: tuple[int | str, ...] | None, count: int, visible: str | None) -> tuple[str, ...]:
    names = [name.strip() for name in visible.split(",")][:count] if visible else list(map(str, range(count)))
    for gpu in wanted or ():
        if isinstance(gpu, int) and gpu >= len(names):
            raise BadOption(f"there is no GPU {gpu}: {len(names)} are visible, counted from 0")
        if isinstance(gpu, str) and visible and gpu not in names:
            raise BadOption(f"{gpu} is not listed in CUDA_VISIBLE_DEVICES")
    return tuple(names if wanted is None else (names[gpu] if isinstance(gpu, int) else gpu for gpu in wanted))


def threads(options: Options, size: int, cpus: int, environ: Mapping[str, str]) -> int:
    explicit = {**environ, **options.env}.get("OMP_NUM_THREADS", "").partition(",")[0]
    return options.threads or (int(explicit) if explicit.isdecimal() else 0) or max(1, cpus // size)


def check_memory(size: int, available: int, forked: bool) -> None:
    needed = size * (_FORKED_RANK if forked else _SPAWNED_RANK)
    if needed > available:
        raise BadOption(f"{size} ranks need about {text.size(needed)} of memory, and {text.size(available)} is free")


def environment(placement: Placement, rank: int, run_id: str, port: int, loopback: str) -> dict[str, str]:
    """What torchrun would set for this rank, and what keeps its traffic on this machine."""
    variables = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(placement.size))
    variables |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "ROLE_NAME": "default"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": run_id}
    variables |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0"}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": "False", "GLOO_SOCKET_IFNAME": loopback, "PYTHONUNBUFFERED": "1"}
    # Each entry costs time whenever the recorder is read.
    variables |= {"TORCH_FR_BUFFER_SIZE": "32"}
    if placement.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
    if placement.backend == "nccl":  # its watchdog would kill the process that we mean to repair
        variables |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
        variables |= {"NCCL_SOCKET_IFNAME": loopback}
    return variables
