"""What this machine has, and how much of it this process may use."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Accelerators:
    gpus: int = 0  # visible ones, CUDA or ROCm
    nccl: bool = False
    mps: bool = False


@dataclass(frozen=True)
class Node:
    """A machine, and the ranks that it runs."""

    host: str
    ranks: tuple[int, ...]
    accelerators: Accelerators
    cpus: int
    memory: int  # free bytes
    forks: bool
    address: str  # where other nodes reach it
    interface: str  # the one with that address
    environ: dict[str, str]  # its own choice of GPUs, threads and interface
    identities: dict[int, dict[str, str]] = field(default_factory=dict)  # the variables that torchrun gave each rank


def find_accelerators() -> Accelerators:
    """This may start the GPU driver, so it must not run in the notebook, or in a process that forks ranks."""
    import torch
    import torch.distributed as dist

    return Accelerators(torch.cuda.device_count(), dist.is_nccl_available(), torch.backends.mps.is_available())


def _limits(*names: str) -> list[list[int]]:
    """Return the numbers in these cgroup files, for our own cgroup and each one above it that sets them."""
    folders = {CGROUPS}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                own = CGROUPS / line[3:].lstrip("/")
                folders |= {folder for folder in (own, *own.parents) if folder.is_relative_to(CGROUPS)}
    found = []
    for folder in folders:
        with suppress(OSError, ValueError):  # A file that says "max" sets no limit.
            found.append([int(word) for name in names for word in (folder / name).read_text().split()])
    return found


def allowed_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    else:
        count = os.cpu_count() or 1
    quotas = _limits("cpu.max") + _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min([count, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def usage(pid: int) -> tuple[float, int]:
    """Return the percentage of a core that a process uses, and its resident bytes."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.cpu_percent(0.02), process.memory_info().rss
    return 0, 0


def available_memory() -> int:
    # A cgroup's usage counts the page cache, which gives way, so only its limit is taken.
    limits = _limits("memory.max") + _limits("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for (limit,) in limits)])


def is_in_memory(folder: str) -> bool:
    """Whether the folder's files take up memory, because it lies on a tmpfs or the like."""
    path = Path(folder).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    # Of several mounts on one point, the last hides the others.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype in ("tmpfs", "ramfs")
