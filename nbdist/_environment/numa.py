"""The machine's NUMA nodes, and binding a process to one."""

import ctypes
import os
from pathlib import Path

from .._base.errors import BadOption

SYSTEM = Path("/sys")


def library() -> ctypes.CDLL:
    try:
        libnuma = ctypes.CDLL("libnuma.so.1", use_errno=True)
    except OSError:
        raise BadOption(
            "NUMA binding needs Linux and libnuma: install libnuma1 (Debian, Ubuntu) or numactl-libs (Fedora)"
        ) from None
    if libnuma.numa_available() < 0:
        raise BadOption("this system does not allow NUMA binding; a container needs the SYS_NICE capability")
    return libnuma


def nodes() -> dict[int, set[int]]:
    """Map each node that has CPUs which this process may use to those CPUs."""
    allowed = os.sched_getaffinity(0)
    found = {}
    for path in SYSTEM.glob("devices/system/node/node*/cpulist"):
        cpus = allowed & _parse_cpu_list(path.read_text())
        if cpus:
            found[int(path.parent.name.removeprefix("node"))] = cpus
    return dict(sorted(found.items()))


def _parse_cpu_list(written: str) -> set[int]:
    """Read a list such as `0-3,8`."""
    spans = [span.split("-") for span in written.strip().split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def choose(usable: list[int], rank: int, size: int, gpu: str | None) -> int:
    """Return the node of the GPU at this PCI address. Without one, ranks fill the nodes in blocks."""
    path = SYSTEM / f"bus/pci/devices/{gpu}/numa_node"
    own = int(path.read_text()) if gpu and path.exists() else -1
    return own if own in usable else usable[rank * len(usable) // size]


def bind(node: int) -> None:
    """Bind all of this process's threads, and the memory that it allocates from now on, to a node."""
    libnuma = library()
    cpus = nodes()[node]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cpus)
    mask = (ctypes.c_ulong * (node // 64 + 2))()
    mask[node // 64] = 1 << node % 64
    mpol_bind = 2
    if libnuma.set_mempolicy(mpol_bind, mask, ctypes.c_ulong(64 * len(mask))):
        raise OSError(ctypes.get_errno(), f"cannot bind memory to NUMA node {node}")
