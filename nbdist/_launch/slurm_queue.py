"""What Slurm says of a job, through the user's own commands."""

import math
import os
import re
from typing import NamedTuple

from .._base.errors import BadOption
from . import commands

# These describe the job or step that the notebook itself runs in, or would filter what is listed.
_NOT_PASSED_ON = re.compile(r"(SQUEUE|SINFO|SCANCEL)_|SLURM_(?!CONF|JWT|CLUSTERS|ACCOUNT|QOS)")
_FIELDS = ("State", "Reason", "StartTime", "TimeLeft", "TimeLimit", "NumNodes", "NumTasks", "tres-alloc")
_WAITING = ("PENDING", "CONFIGURING", "SUSPENDED")


class Facts(NamedTuple):
    state: str
    reason: str = ""
    start: str = ""
    left: float = math.inf  # seconds
    limit: float = math.inf
    nodes: int = 1
    tasks: int = 1
    gpus: int = 0

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_over(self) -> bool:
        return not self.is_waiting and self.state not in ("RUNNING", "COMPLETING", "SIGNALING", "RESIZING", "STOPPED")


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _NOT_PASSED_ON.match(name)}


def ask(*words: str, given: str = "") -> str:
    """Run one of Slurm's commands with `given` as its input, and return its output."""
    done = commands.run(words, environment(), given)
    if done.returncode:
        raise BadOption(done.stderr.strip() or f"{words[0]} failed with code {done.returncode}")
    return done.stdout


def facts(job: str, *where: str) -> Facts:
    """Ask squeue about a job. Raise BadOption if Slurm does not answer."""
    columns = ",".join(f"{field}:|" for field in _FIELDS)
    try:
        lines = ask("squeue", *where, "--noheader", "--states=all", f"--jobs={job}", f"--Format={columns}").splitlines()
    except BadOption as error:
        if "Invalid job id" not in str(error):
            raise
        lines = []
    if not lines or "|" not in lines[-1]:
        return Facts("UNKNOWN")
    state, reason, start, left, limit, nodes, tasks, resources, *_ = map(str.strip, lines[-1].split("|"))
    return Facts(
        state=state,
        reason=reason,
        start=start,
        left=_seconds(left),
        limit=_seconds(limit),
        nodes=_count(nodes),
        tasks=_count(tasks),
        gpus=_gpus(resources),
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


def _gpus(resources: str) -> int:
    return max(map(int, re.findall(r"gres/gpu[^=,]*=(\d+)", resources)), default=0)


def has_gpus(partitions: str | None, *where: str) -> bool:
    """Whether any of these comma-separated partitions has GPUs. None stands for the default partition."""
    for line in ask("sinfo", *where, "--noheader", "--format=%P|%G").splitlines():
        name, _, resources = line.partition("|")
        is_chosen = name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")
        if is_chosen and "gpu" in resources:
            return True
    return False
