"""Workers in a Slurm job: one that is submitted for them, or an allocation that the user has."""

import logging
import os
import re
import shlex
import shutil
import tempfile
import threading
from functools import partial
from pathlib import Path

from .._base import text
from .._base.errors import BadOption
from .._environment import network
from .._environment.options import Options
from .._environment.placement import Placement
from . import commands, slurm_queue
from .cluster import agent_process, node
from .cluster.launcher import Cluster
from .slurm_job import SlurmJob
from .slurm_queue import Facts

_log = logging.getLogger(__name__)

_PATIENCE = 600  # the seconds that a running job may take to bring its first worker
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")


def _allocation(options: Options) -> str | None:
    """Return the id of the existing job to run in, or None if one must be submitted."""
    job = options.slurm.get("jobid") or os.environ.get("SLURM_JOB_ID")
    return None if job == "new" else job


def _site(options: Options) -> list[str]:
    """Return the flags that direct any of Slurm's commands to the chosen cluster."""
    return [f"--clusters={options.slurm['clusters']}"] if "clusters" in options.slurm else []


def shape(options: Options) -> tuple[int | None, int]:
    """Return the number of ranks, or None if nothing tells it, and the number of nodes."""
    job = _allocation(options)
    if job is None:
        nodes = options.nodes or 1
        return options.n or _gpus_asked_for(options, nodes), nodes

    facts = slurm_queue.facts(job, *_site(options))
    if facts.is_over:
        raise BadOption(f"Slurm job {job} is not running ({facts.state}). To submit one, add --slurm jobid=new")
    nodes = options.nodes or min(facts.nodes, options.n or facts.nodes)
    if nodes > facts.nodes:
        raise BadOption(f"Slurm job {job} has {text.count(facts.nodes, 'node')}. To submit one, add --slurm jobid=new")
    ranks_per_node = _ranks_per_node(facts, options)
    return options.n or ranks_per_node * nodes or None, nodes


def _gpus_asked_for(options: Options, nodes: int) -> int | None:
    """Return how many GPUs the options for a new job ask for in all, if they tell."""
    per_node_requests = f"{options.slurm.get('gres')},gpu:{options.slurm.get('gpus-per-node')}"
    if per_node := re.search(r"gpu(?::[^:,]+)*:(\d+)", per_node_requests):
        return int(per_node[1]) * nodes
    if in_all := re.search(r"\d+$", options.slurm.get("gpus", "")):
        return int(in_all[0])
    return None


def _ranks_per_node(facts: Facts, options: Options) -> int:
    """Count a rank for each of an allocation's GPUs, or else for each task. Return 0 if neither tells."""
    if facts.gpus and options.device != "cpu":
        return facts.gpus // facts.nodes
    if facts.tasks > facts.nodes:  # One task for each node is Slurm's default, and says nothing.
        return facts.tasks // facts.nodes
    return 0


def allocate(where: Placement, options: Options) -> Cluster:
    nodes = where.nodes or 1
    with Cluster.opening(where.size, options.host or network.public_address(), _PATIENCE) as cluster:
        plan = node.plan(cluster.join_info, where.size, nodes)
        srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole", "--cpu-bind=none"]
        srun += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]
        worker = ["sh", "-c", f"exec {node.command(options.python)}"]
        job = _allocation(options)
        if job is None:
            _run_in_new_job(cluster, where, options, [*srun, *worker], plan)
        else:
            command = [*srun, *_site(options), f"--jobid={job}", "--overlap", *worker]
            _run_in_allocation(cluster, job, options, command, plan)
        return cluster


def _run_in_allocation(cluster: Cluster, job: str, options: Options, srun: list[str], plan: bytes) -> None:
    cluster.drive(agent_process.idle)
    log = os.path.join(cluster.agent_folder, "log")
    cluster.provider = SlurmJob(job, _site(options), options.python, log, step=(srun, plan))
    instruction = f"The ranks run in Slurm job {job}, which outlasts them."
    unused = sorted(options.slurm.keys() - {"jobid", "clusters"})
    if unused:
        instruction += f" It ignores {text.names(unused)}: for a job of their own, add `--slurm jobid=new`."
    cluster.instructions = [instruction]
    _log.debug("The workers will run in the existing Slurm job %s.", job)


def _run_in_new_job(cluster: Cluster, where: Placement, options: Options, srun: list[str], plan: bytes) -> None:
    """Submit a job. The plan holds the keys, so it goes into a private file and not into the script."""
    folder = _shared_folder()
    log = f"{folder}/log"
    try:
        Path(folder, "plan").write_bytes(plan)
        script = f"#!/bin/sh\nexec {shlex.join(srun)} < {shlex.quote(f'{folder}/plan')}\n"
        job = _submit(where, options, script, log)
    except BaseException:
        shutil.rmtree(folder)
        raise
    cluster.drive(partial(_cancel_at_the_end, ["scancel", *_site(options), job], folder))
    cluster.provider = SlurmJob(job, _site(options), options.python, log)
    cluster.instructions = [f"Submitted Slurm job {job}."]
    _log.debug("Submitted Slurm job %s.", job)


def _shared_folder() -> str:
    """Make a private folder under the home folder, where the nodes can read it."""
    parent = os.path.expanduser("~/.cache/nbdist")
    try:
        os.makedirs(parent, exist_ok=True)
        return tempfile.mkdtemp(prefix="job-", dir=parent)
    except OSError as error:
        raise BadOption(f"cannot make the job's folder in {parent}: {error.strerror}") from None


def _submit(where: Placement, options: Options, script: str, log: str) -> str:
    """Run sbatch, and return the job's id. The user's own flags win over ours."""
    given = {name: value for name, value in options.slurm.items() if name != "jobid"}
    nodes = where.nodes or 1
    ranks_per_node = where.size // nodes
    ours = {"job-name": "nbdist", "nodes": nodes, "ntasks-per-node": 1, "output": log.replace("%", "%%")}
    if "cpus-per-gpu" not in given:
        threads = options.threads or 1
        ours["cpus-per-task"] = ranks_per_node * threads
    if options.device != "cpu" and given.keys().isdisjoint(_GPU_OPTIONS):
        partition = given.get("partition", os.environ.get("SBATCH_PARTITION"))
        if options.device == "cuda" or options.backend == "nccl" or slurm_queue.has_gpus(partition, *_site(options)):
            ours["gres"] = f"gpu:{ranks_per_node}"
    flags = [f"--{name}={value}" if value else f"--{name}" for name, value in (ours | given).items()]
    answer = slurm_queue.ask("sbatch", "--parsable", "--no-requeue", *flags, given=script)
    job, _, _cluster = answer.split()[-1].partition(";")
    return job


def _cancel_at_the_end(scancel: list[str], folder: str, stop: threading.Event) -> None:
    """Cancel the job when the world stops or the notebook dies. This runs in the agent process.

    If that process is killed too, the workers find nobody to talk to and end by themselves.
    """
    stop.wait()
    commands.run(scancel, slurm_queue.environment())
    shutil.rmtree(folder, ignore_errors=True)
