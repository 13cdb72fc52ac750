"""What a new job asks Slurm for. The user's own flags win, and nbdist fills in what they leave open.

Slurm's defaults are one CPU and often a gigabyte or two, in which no model loads. So a GPU job also asks for CPUs and
memory. A site may refuse those, which is why there is a list of requests to try.
"""

import re
from collections.abc import Mapping
from itertools import product

from .._environment.options import Options
from .slurm_queue import Partition, count_gpus

Flags = dict[str, str]  # sbatch's long options, with an empty value for one that takes none

_CPUS_PER_GPU = 8
_MEMORY_PER_GPU = 64 << 10  # MiB
_USABLE_MEMORY = 0.9  # A node may keep the rest for its system.
_GPU_FLAGS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_MEMORY_FLAGS = ("mem", "mem-per-cpu", "mem-per-gpu")
_RESOURCE_FLAGS = ("gres", *_GPU_FLAGS, "tres-per-task", "cpus-per-task", "cpus-per-gpu", *_MEMORY_FLAGS, "exclusive")
# A flag of ours would override these variables, or depends on them.
_VARIABLES = {
    flag: "SBATCH_" + flag.upper().replace("-", "_")
    for flag in ("gres", *_GPU_FLAGS, "tres-per-task", "cpus-per-gpu", "mem-per-cpu", "mem-per-gpu", "exclusive")
}
_VARIABLES |= {
    "mem": "SBATCH_MEM_PER_NODE",
    "job-name": "SBATCH_JOB_NAME",
    "partition": "SBATCH_PARTITION",
    "clusters": "SBATCH_CLUSTERS",
}


def users_flags(options: Options, environ: Mapping[str, str]) -> Flags:
    """Return what the user has chosen, by `--slurm` or by sbatch's variables."""
    from_variables = {flag: environ[name] for flag, name in _VARIABLES.items() if name in environ}
    return from_variables | options.slurm


def written(flags: Flags) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in flags.items()]


def resources(flags: Flags) -> str:
    """Write out those of the flags that ask for GPUs, CPUs or memory."""
    return " ".join(written({name: flags[name] for name in _RESOURCE_FLAGS if name in flags}))


def gpus_on_a_node(flags: Flags, nodes: int) -> int:
    """Return how many GPUs these flags get for each node, or 0 if they do not tell. A node has one task."""
    counts = [count_gpus(flags.get(name, "")) for name in ("gres", "tres-per-task")]
    counts += [_count_listed(flags.get(name, "")) for name in ("gpus-per-node", "gpus-per-task")]
    counts.append(_count_listed(flags.get("gpus", "")) // nodes)
    sockets = _count_listed(flags.get("sockets-per-node", "1"))
    counts.append(sockets * _count_listed(flags.get("gpus-per-socket", "")))
    return max(counts)


def _count_listed(value: str) -> int:
    """Add up the numbers in a flag's value such as `4` or `a100:2,v100:2`."""
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", value)))


def requests(options: Options, given: Flags, partition: Partition, nodes: int, ranks: int) -> list[Flags]:
    """Return the flags to add to the `given` ones, as alternatives from the most generous to the least.

    `ranks` is the number of ranks on each node.
    """
    for_gpus = _for_gpus(options, given, partition, nodes, ranks)
    gpus = gpus_on_a_node(given | for_gpus, nodes)
    threads = options.threads or 1
    least_cpus = ranks * threads
    cpus, memory = _share(partition, gpus)
    found: list[Flags] = []
    for wanted_memory, wanted_cpus in product((memory, 0), (max(cpus, least_cpus), least_cpus)):
        request = dict(for_gpus)
        if not _chooses_cpus(given):
            request["cpus-per-task"] = str(wanted_cpus)
        cpus_in_all = _cpus_on_a_node(given | request, partition, gpus)
        # Slurm takes a job that exceeds a partition's limits, and then never starts it.
        allowed = min(wanted_memory, partition.most_memory_per_node, partition.most_memory_per_cpu * cpus_in_all)
        if given.keys().isdisjoint(_MEMORY_FLAGS) and allowed > _default_memory(partition, gpus, cpus_in_all):
            request["mem"] = _amount(int(allowed))
        if request not in found:
            found.append(request)
    return found


def _for_gpus(options: Options, given: Flags, partition: Partition, nodes: int, ranks: int) -> Flags:
    """Return the flags that get a GPU for each rank, unless the user has asked for GPUs or wants none."""
    gres = given.get("gres", "")
    chosen = given.keys() & _GPU_FLAGS
    if re.search(r"\b(gpu|mps|shard|none)\b", f"{gres},{given.get('tres-per-task', '')}", re.IGNORECASE):
        return {}
    if chosen == {"gpus"}:
        return _spread_evenly(given["gpus"], nodes)
    wants_gpus = options.device == "cuda" or options.backend == "nccl" or bool(partition.nodes)
    if chosen or options.device == "cpu" or not wants_gpus:
        return {}
    if gres:  # It names something else, such as scratch space.
        return {"gres": f"{gres},gpu:{ranks}"}
    return {"gres": f"gpu:{ranks}"}


def _spread_evenly(gpus: str, nodes: int) -> Flags:
    """Slurm may split `--gpus` unevenly, but every node has the same number of ranks."""
    total = re.fullmatch(r"([^:,]+:)?(\d+)", gpus)
    if total is None or nodes == 1 or int(total[2]) % nodes:
        return {}
    kind = total[1] or ""
    return {"gpus-per-node": f"{kind}{int(total[2]) // nodes}"}


def _share(partition: Partition, gpus: int) -> tuple[int, int]:
    """Return the CPUs and MiB for this many GPUs. They are no more than those GPUs' share of any node that has them."""
    cpus = gpus * max(_CPUS_PER_GPU, partition.cpus_per_gpu)
    memory = gpus * _MEMORY_PER_GPU
    for node in partition.nodes:
        if node.gpus >= gpus:
            cpus = min(cpus, node.cpus * gpus // node.gpus)
            memory = min(memory, int(_USABLE_MEMORY * node.memory * gpus / node.gpus))
    return int(min(cpus, partition.most_cpus)), memory


def _chooses_cpus(given: Flags) -> bool:
    return "cpus-per-task" in given or "cpus-per-gpu" in given or "cpu" in given.get("tres-per-task", "")


def _cpus_on_a_node(flags: Flags, partition: Partition, gpus: int) -> int:
    if flags.get("exclusive") in ("", "exclusive") and partition.nodes:
        return min(node.cpus for node in partition.nodes)
    if in_resources := re.search(r"cpu[:=](\d+)", flags.get("tres-per-task", "")):
        return int(in_resources[1])
    return max(1, _count_listed(flags.get("cpus-per-task", "")), _count_listed(flags.get("cpus-per-gpu", "")) * gpus)


def _default_memory(partition: Partition, gpus: int, cpus: int) -> float:
    """Return the MiB that the site gives a node of a job that names no memory."""
    return partition.memory_per_gpu * gpus or partition.memory_per_cpu * cpus or partition.memory_per_node


def _amount(mebibytes: int) -> str:
    if mebibytes < 10 << 10:
        return f"{mebibytes}M"
    return f"{mebibytes >> 10}G"
