"""Workers in a Slurm job: one that is submitted for them, or an allocation that the user has."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from .._base import text
from .._base.errors import BadOption
from .._environment import network
from .._environment.options import Options
from .._environment.placement import Placement
from . import commands, slurm_queue, slurm_request
from .cluster import agent_process, node
from .cluster.launcher import Cluster
from .slurm_job import SlurmJob
from .slurm_queue import Facts
from .slurm_request import Flags

_log = logging.getLogger(__name__)

_PATIENCE = 600  # the seconds that a running job may take to bring its first worker
# After these words of sbatch's, another request would fare no better, and the first may even have been taken.
_NO_ANSWER = re.compile("timed out|Unable to contact|Zero Bytes")


def _allocation(options: Options) -> str | None:
    """Return the id of the existing job to run in, or None if one must be submitted."""
    job = options.slurm.get("jobid") or os.environ.get("SLURM_JOB_ID")
    return None if job == "new" else job


def _site(flags: Mapping[str, str]) -> list[str]:
    """Return the flags that direct any of Slurm's commands to the chosen cluster."""
    return [f"--clusters={flags['clusters']}"] if "clusters" in flags else []


def shape(options: Options) -> tuple[int | None, int]:
    """Return the number of ranks, or None if nothing tells it, and the number of nodes."""
    job = _allocation(options)
    if job is None:
        nodes = options.nodes or 1
        gpus = slurm_request.gpus_on_a_node(slurm_request.users_flags(options, os.environ), nodes)
        return options.n or gpus * nodes or None, nodes

    facts = slurm_queue.facts(job, *_site(options.slurm))
    if facts.is_over:
        raise BadOption(f"Slurm job {job} is not running ({facts.state}). To submit one, add --slurm jobid=new")
    nodes = options.nodes or min(facts.nodes, options.n or facts.nodes)
    if nodes > facts.nodes:
        raise BadOption(f"Slurm job {job} has {text.count(facts.nodes, 'node')}. To submit one, add --slurm jobid=new")
    ranks_per_node = _ranks_per_node(job, facts, options)
    return options.n or ranks_per_node * nodes or None, nodes


def _ranks_per_node(job: str, facts: Facts, options: Options) -> int:
    """Count a rank for each GPU that all of an allocation's nodes have, or else for each task. 0 if neither tells."""
    if options.device != "cpu":
        gpus = min(slurm_queue.gpus_held(job, *_site(options.slurm)), default=facts.gpus // facts.nodes)
        if gpus:
            return gpus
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
            _run_in_allocation(cluster, job, options, srun, worker, plan)
        return cluster


def _run_in_allocation(
    cluster: Cluster, job: str, options: Options, srun: list[str], worker: list[str], plan: bytes
) -> None:
    site = _site(options.slurm)
    log = os.path.join(cluster.agent_folder, "log")

    def start_step(facts: Facts) -> subprocess.Popen[bytes]:
        command = [*srun, *site, f"--jobid={job}", "--overlap", *_gres_for_step(job, facts, site), *worker]
        return commands.start(command, plan, log, slurm_queue.environment())

    cluster.drive(agent_process.idle)
    cluster.provider = SlurmJob(job, site, options.python, log, start_step)
    instruction = f"The ranks run in Slurm job {job}, which outlasts them."
    unused = sorted(options.slurm.keys() - {"jobid", "clusters"})
    if unused:
        instruction += f" It ignores {text.names(unused)}: for a job of their own, add `--slurm jobid=new`."
    cluster.instructions = [instruction]
    _log.debug("The workers will run in the existing Slurm job %s.", job)


def _gres_for_step(job: str, facts: Facts, site: list[str]) -> list[str]:
    """Return srun's flags for the GPUs of a job that runs.

    A step that names none inherits the job's request, which need not suit one task on each node. Under
    `--gpus-per-task=1`, all ranks of a node would get one GPU. A step that names any inherits nothing, so the job's
    other resources are named too.
    """
    gpus = min(slurm_queue.gpus_held(job, *site), default=0)
    if not gpus:
        return []
    return ["--gres=" + ",".join([f"gpu:{gpus}", *facts.other_gres])]


def _run_in_new_job(cluster: Cluster, where: Placement, options: Options, srun: list[str], plan: bytes) -> None:
    """Submit a job. The plan holds the keys, so it goes into a private file and not into the script."""
    given = slurm_request.users_flags(options, os.environ)
    site = _site(given)
    folder = _shared_folder()
    log = f"{folder}/log"
    try:
        Path(folder, "plan").write_bytes(plan)
        script = f"#!/bin/sh\nexec {shlex.join(srun)} < {shlex.quote(f'{folder}/plan')}\n"
        job, report = _submit(where, options, given, script, log)
    except BaseException:
        shutil.rmtree(folder)
        raise
    cluster.drive(partial(_cancel_at_the_end, ["scancel", *site, job], folder))
    cluster.provider = SlurmJob(job, site, options.python, log)
    cluster.instructions = report
    _log.debug("Submitted Slurm job %s.", job)


def _shared_folder() -> str:
    """Make a private folder under the home folder, where the nodes can read it."""
    parent = os.path.expanduser("~/.cache/nbdist")
    try:
        os.makedirs(parent, exist_ok=True)
        return tempfile.mkdtemp(prefix="job-", dir=parent)
    except OSError as error:
        raise BadOption(f"cannot make the job's folder in {parent}: {error.strerror}") from None


def _submit(where: Placement, options: Options, given: Flags, script: str, log: str) -> tuple[str, list[str]]:
    """Submit the most generous request that Slurm takes. Return the job's id, and the lines to tell the user."""
    nodes = where.nodes or 1
    ranks_per_node = where.size // nodes
    fixed = {"nodes": str(nodes), "ntasks-per-node": "1", "output": log.replace("%", "%%"), "no-requeue": ""}
    if "job-name" not in given:
        fixed["job-name"] = "nbdist"
    fixed |= {name: value for name, value in options.slurm.items() if name != "jobid"}
    partition = slurm_queue.partition(given.get("partition"), *_site(given))
    refusals: list[str] = []
    for request in slurm_request.requests(options, given, partition, nodes, ranks_per_node):
        asked = slurm_request.resources(given | request)
        try:
            answer = slurm_queue.ask("sbatch", "--parsable", *slurm_request.written(fixed | request), given=script)
        except BadOption as error:
            if _NO_ANSWER.search(str(error)):
                raise
            refusals.append(f"Slurm refused a job with `{asked}`: {error}")
            continue
        job, _, _cluster = answer.split()[-1].partition(";")
        report = f"Submitted Slurm job {job}, for {text.count(nodes, 'node')} with `{asked}`."
        if 0 < slurm_request.gpus_on_a_node(given, nodes) < ranks_per_node:
            report += f" A node is one task, with {ranks_per_node} ranks that will share its GPUs."
        return job, [*refusals[:1], f"{report} To choose an amount yourself, add a flag such as `--slurm mem=32G`."]
    raise BadOption(f"{refusals[-1]}\nGive what your site needs with --slurm KEY=VALUE, which wins over nbdist's.")


def _cancel_at_the_end(scancel: list[str], folder: str, stop: threading.Event) -> None:
    """Cancel the job when the world stops or the notebook dies. This runs in the agent process.

    If that process is killed too, the workers find nobody to talk to and end by themselves.
    """
    stop.wait()
    commands.run(scancel, slurm_queue.environment())
    shutil.rmtree(folder, ignore_errors=True)
