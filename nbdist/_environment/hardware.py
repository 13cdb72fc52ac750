"""What this machine has, and how much of it this process may use."""

import math
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

# Kaggle ends a session, and Kubernetes evicts a pod, at a quota that the file system does not show. Kaggle's is said to
# be about 57 GiB, which must also hold the user's downloads and outputs.
_SIGNS_OF_A_QUOTA = ("KAGGLE_KERNEL_RUN_TYPE", "KUBERNETES_SERVICE_HOST")
_ROOM_UNDER_A_QUOTA = 16 << 30
_MOST_ROOM = 64 << 30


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


def _cgroups(controller: str) -> set[Path]:
    """Return the folders of our own cgroup and of each one above it, any of which may set a limit.

    Version 2 has one tree, and version 1 has one for each controller. In a container, the root may be our own.
    """
    folders = {CGROUPS, CGROUPS / controller}
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                own = CGROUPS / path.lstrip("/")
            elif controller in controllers.split(","):
                own = CGROUPS / controller / path.lstrip("/")
            else:
                continue
            folders |= {folder for folder in (own, *own.parents) if folder.is_relative_to(CGROUPS)}
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the numbers in these files of a cgroup, or none if a file is missing or says "max"."""
    with suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def allowed_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    else:
        count = os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        share = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if share and share[0] > 0:
            quota, period = share
            count = min(count, math.ceil(quota / period))
    return count


def usage(pid: int) -> tuple[float, int]:
    """Return the percentage of a core that a process uses, and its resident bytes."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.cpu_percent(0.02), process.memory_info().rss
    return 0, 0


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        for limit in _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes"):
            available = min(available, limit - _memory_in_use(folder))
    return max(available, 0)


def _memory_in_use(cgroup: Path) -> int:
    """Return the bytes that a cgroup's processes and tmpfs files hold. Its own total also counts the page cache."""
    with suppress(OSError, ValueError, KeyError):
        stat = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        if "anon" in stat:  # version 2
            return int(stat["anon"]) + int(stat["shmem"])
        return int(stat["total_rss"]) + int(stat.get("total_shmem", 0))
    return psutil.Process().memory_info().rss


def safe_room(folder: str) -> int:
    """Return the bytes that may be put into a temp folder without being asked for."""
    room = min(_MOST_ROOM, shutil.disk_usage(folder).free // 2)
    if any(sign in os.environ for sign in _SIGNS_OF_A_QUOTA):
        room = min(room, _ROOM_UNDER_A_QUOTA)
    if is_in_memory(folder):
        room = min(room, available_memory() // 4)
    return room


def is_in_memory(folder: str) -> bool:
    """Whether the folder's files take up memory, because it lies on a tmpfs or the like."""
    path = Path(folder).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    # Of several mounts on one point, the last hides the others.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype in ("tmpfs", "ramfs")
