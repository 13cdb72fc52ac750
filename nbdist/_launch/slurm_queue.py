"""What Slurm says of a job or a partition, through the user's own commands."""

import logging
import math
import os
import re
from typing import NamedTuple

from .._base.errors import BadOption
from . import commands

_log = logging.getLogger(__name__)

# These describe the job or step that the notebook itself runs in, would filter what is listed, or stand for the
# options of sbatch that cannot be given.
_NOT_PASSED_ON = re.compile(
    r"(SQUEUE|SINFO|SCANCEL)_|SLURM_(?!CONF|JWT|CLUSTERS|ACCOUNT|QOS)|SBATCH_(ARRAY_INX|ERROR|INPUT|WAIT)$"
)
_FIELDS = ("State", "Reason", "StartTime", "TimeLeft", "TimeLimit", "NumNodes", "NumTasks")
_FIELDS_ON_GPUS = ("tres-per-job", "tres-per-node", "tres-per-task")
_WAITING = ("PENDING", "CONFIGURING", "SUSPENDED")


class Facts(NamedTuple):
    state: str
    reason: str = ""
    start: str = ""
    left: float = math.inf  # seconds
    limit: float = math.inf
    nodes: int = 1
    tasks: int = 1
    gpus: int = 0  # how many it has asked for in all, if that can be told
    other_gres: tuple[str, ...] = ()  # what else it has asked of each node, such as `nic:1`

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_over(self) -> bool:
        return not self.is_waiting and self.state not in ("RUNNING", "COMPLETING", "SIGNALING", "RESIZING", "STOPPED")


class GpuNode(NamedTuple):
    gpus: int
    cpus: int
    memory: int  # MiB


class Partition(NamedTuple):
    """A partition's kinds of nodes with GPUs, what a job gets there without asking, and the limits. Memory is MiB."""

    nodes: tuple[GpuNode, ...] = ()
    cpus_per_gpu: int = 0
    memory_per_gpu: int = 0
    memory_per_cpu: int = 0
    memory_per_node: float = math.inf
    most_cpus: float = math.inf  # on one node
    most_memory_per_cpu: float = math.inf
    most_memory_per_node: float = math.inf


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _NOT_PASSED_ON.match(name)}


def ask(*words: str, given: str = "") -> str:
    """Run one of Slurm's commands with `given` as its input, and return its output."""
    done = commands.run(words, environment(), given)
    if done.returncode:
        raise BadOption(done.stderr.strip() or f"{words[0]} failed with code {done.returncode}")
    return done.stdout


def _ask_if_allowed(*words: str) -> str:
    """Return nothing if the command fails. Some sites withhold `sinfo` or `scontrol`, and a job can do without."""
    try:
        return ask(*words)
    except BadOption as error:
        _log.debug("%s gave no answer: %s", words[0], error)
        return ""


def facts(job: str, *where: str) -> Facts:
    """Ask squeue about a job. Raise BadOption if Slurm does not answer."""
    columns = ",".join(f"{field}:|" for field in _FIELDS + _FIELDS_ON_GPUS)
    try:
        lines = ask("squeue", *where, "--noheader", "--states=all", f"--jobs={job}", f"--Format={columns}").splitlines()
    except BadOption as error:
        if "Invalid job id" not in str(error):
            raise
        lines = []
    if not lines or "|" not in lines[-1]:
        return Facts("UNKNOWN")
    state, reason, start, left, limit, nodes, tasks, *resources = map(str.strip, lines[-1].split("|"))
    per_job, per_node, per_task, *_ = resources
    gres = re.findall(r"gres[:/]([^,]+)", per_node)
    return Facts(
        state=state,
        reason=reason,
        start=start,
        left=_seconds(left),
        limit=_seconds(limit),
        nodes=_count(nodes),
        tasks=_count(tasks),
        gpus=max(count_gpus(per_job), count_gpus(per_node) * _count(nodes), count_gpus(per_task) * _count(tasks)),
        other_gres=tuple(item for item in gres if not count_gpus(item)),
    )


def _seconds(written: str) -> float:
    if written == "INVALID":  # The job is over its time.
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", written)
    if not match:  # The job has no limit.
        return math.inf
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86_400, 3600, 60, 1), strict=True))


def _count(written: str) -> int:
    match = re.match(r"\d+", written)
    return int(match[0]) if match else 1


def count_gpus(resources: str) -> int:
    """Count the GPUs in a list such as `gpu:a100:4(IDX:0-3),nic:1`, `gres/gpu=2` or `gres:gpu`."""
    total = 0
    for item in re.sub(r"\(.*?\)", "", resources).split(","):
        name, *details = re.split("[:=]", re.sub("^gres[:/]", "", item))
        if name != "gpu":
            continue
        has_count = bool(details) and details[-1].isdecimal()
        total += int(details[-1]) if has_count else 1
    return total


def gpus_held(job: str, *where: str) -> set[int]:
    """Return the numbers of GPUs that a job's nodes hold, however it asked for them. A job that waits has no nodes."""
    details = _ask_if_allowed("scontrol", *where, "--details", "show", "job", job)
    return set(map(count_gpus, re.findall(r"^ +Nodes=\S+ CPU_IDs=.* GRES=(\S*)", details, re.MULTILINE)))


def partition(names: str | None, *where: str) -> Partition:
    """Describe these comma-separated partitions as one, with the settings of the first. None is the default one."""
    nodes: dict[GpuNode, str] = {}
    for line in _ask_if_allowed("sinfo", *where, "--noheader", "--exact", "--format=%P|%G|%c|%m").splitlines():
        if "|" not in line:  # With --clusters, a line names the cluster.
            continue
        marked_name, resources, cpus, memory = line.split("|")
        name = marked_name.rstrip("*")
        is_chosen = name in names.split(",") if names else name != marked_name
        if is_chosen and count_gpus(resources):
            nodes[GpuNode(count_gpus(resources), _count(cpus), _count(memory))] = name
    if not nodes:
        return Partition()

    own = _numbers(_ask_if_allowed("scontrol", *where, "show", "partition", next(iter(nodes.values()))))
    of_cluster = _numbers(_ask_if_allowed("scontrol", *where, "show", "config"))
    for pair in (("DefMemPerCPU", "DefMemPerNode"), ("MaxMemPerCPU", "MaxMemPerNode")):
        if own.keys() & pair:  # Either one of the partition's replaces both of the cluster's.
            of_cluster |= dict.fromkeys(pair, 0)
    settings = of_cluster | own

    def limit(name: str) -> float:
        return settings.get(name) or math.inf

    return Partition(
        nodes=tuple(nodes),
        cpus_per_gpu=settings.get("DefCpuPerGPU", 0),
        memory_per_gpu=settings.get("DefMemPerGPU", 0),
        memory_per_cpu=settings.get("DefMemPerCPU", 0),
        memory_per_node=limit("DefMemPerNode"),
        most_cpus=limit("MaxCPUsPerNode"),
        most_memory_per_cpu=limit("MaxMemPerCPU"),
        most_memory_per_node=limit("MaxMemPerNode"),
    )


def _numbers(shown: str) -> dict[str, int]:
    """Return the settings in scontrol's output that are numbers. One that is not set shows as UNLIMITED."""
    return {name: int(value) for name, value in re.findall(r"(\w+) *= *(\d+)", shown)}
