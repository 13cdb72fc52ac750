"""Workers in a Slurm job: one that is submitted for them, or an allocation that the user has."""

import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from .._base import helper_thread, text
from .._base.errors import BadOption, RankCrashed
from .._environment import network
from .._environment.options import Options
from .._environment.placement import Placement
from . import commands, slurm_queue
from .cluster import agent_process, node
from .cluster.launcher import Cluster
from .cluster.provider import Provider
from .launcher import Ending
from .slurm_queue import Facts

_PATIENCE = 600  # for a job that runs, to bring its first worker
_NEAR, _SAVING = 900, 300  # seconds before the time limit for a note, and at most for saving
_EAGER, _SLOWEST = 1.0, 30.0  # between two questions to Slurm
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_ENDS = {
    "TIMEOUT|TimeLimit|DUE TO TIME LIMIT": "reached its time limit",
    "PREEMPTED|DUE TO PREEMPTION": "was preempted",
    "OUT_OF_MEMORY": "ran out of the memory that it had asked for",
    "NODE_FAIL|DUE TO NODE FAILURE": "lost a node",
    "^CANCELLED|JOB .* CANCELLED AT": "was cancelled, as by scancel",
}


def _allocation(options: Options) -> str | None:
    job = options.slurm.get("jobid") or os.environ.get("SLURM_JOB_ID")
    return None if job == "new" else job


def _site(options: Options) -> list[str]:
    return [f"--clusters={options.slurm['clusters']}"] if "clusters" in options.slurm else []


def shape(options: Options) -> tuple[int | None, int]:
    """The numbers of ranks, if anything says it, and of nodes."""
    nodes = options.nodes or 1
    if (job := _allocation(options)) is None:
        each = re.search(
            r"gpu(?::[^:,]+)*:(\d+)", f"{options.slurm.get('gres')},gpu:{options.slurm.get('gpus-per-node')}"
        )
        whole = re.search(r"\d+$", options.slurm.get("gpus", ""))
        return options.n or (int(each[1]) * nodes if each else int(whole[0]) if whole else None), nodes
    if (facts := slurm_queue.facts(job, *_site(options))).is_over:
        raise BadOption(f"Slurm job {job} is not running ({facts.state}). To submit one, add --slurm jobid=new")
    if (nodes := options.nodes or min(facts.nodes, options.n or facts.nodes)) > facts.nodes:
        raise BadOption(f"Slurm job {job} has {text.count(facts.nodes, 'node')}. To submit one, add --slurm jobid=new")
    each_node = (facts.gpus * (options.device != "cpu") or facts.tasks * (facts.tasks > facts.nodes)) // facts.nodes
    return options.n or each_node * nodes or None, nodes


def allocate(where: Placement, options: Options) -> Cluster:
    nodes = where.nodes or 1
    with Cluster.opening(where.size, options.host or network.public_address(), _PATIENCE) as cluster:
        plan = node.plan(cluster.join_info, where.size, nodes)
        srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole", "--cpu-bind=none"]
        srun += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]
        worker = ["sh", "-c", f"exec {node.command(options.python)}"]
        if (job := _allocation(options)) is not None:
            cluster.drive(agent_process.idle)
            step = ([*srun, *_site(options), f"--jobid={job}", "--overlap", *worker], plan)
            cluster.provider = _Job(job, options, os.path.join(cluster.agent_folder, "log"), step)
            unused = sorted(options.slurm.keys() - {"jobid", "clusters"})
            ignored = f" It ignores {text.names(unused)}: for a job of their own, add `--slurm jobid=new`." * bool(
                unused
            )
            cluster.instructions = [f"The ranks run in Slurm job {job}, which outlasts them.{ignored}"]
            return cluster
        folder = _shared_folder()
        try:
            Path(folder, "plan").write_bytes(plan)
            script = f"#!/bin/sh\nexec {shlex.join([*srun, *worker])} < {shlex.quote(f'{folder}/plan')}\n"
            job = _submit(where, options, script, f"{folder}/log")
        except BaseException:
            shutil.rmtree(folder)
            raise
        cluster.drive(partial(_cancel_at_the_end, ["scancel", *_site(options), job], folder))
        cluster.provider = _Job(job, options, f"{folder}/log")
        cluster.instructions = [f"Submitted Slurm job {job}."]
        return cluster


def _shared_folder() -> str:
    """Private, and where the nodes can read it."""
    try:
        os.makedirs(parent := os.path.expanduser("~/.cache/nbdist"), exist_ok=True)
        return tempfile.mkdtemp(prefix="job-", dir=parent)
    except OSError as error:
        raise BadOption(f"cannot make the job's folder in {parent}: {error.strerror}") from None


def _submit(where: Placement, options: Options, script: str, log: str) -> str:
    given = {name: value for name, value in options.slurm.items() if name != "jobid"}
    each = where.size // (where.nodes or 1)
    ours = {"job-name": "nbdist", "nodes": where.nodes or 1, "ntasks-per-node": 1, "output": log.replace("%", "%%")}
    if "cpus-per-gpu" not in given:
        ours["cpus-per-task"] = each * (options.threads or 1)
    if options.device != "cpu" and given.keys().isdisjoint(_GPU_OPTIONS):
        partition = given.get("partition", os.environ.get("SBATCH_PARTITION"))
        if options.device == "cuda" or options.backend == "nccl" or slurm_queue.has_gpus(partition, *_site(options)):
            ours["gres"] = f"gpu:{each}"
    flags = [f"--{name}={value}" if value else f"--{name}" for name, value in (ours | given).items()]
    return slurm_queue.ask("sbatch", "--parsable", "--no-requeue", *flags, given=script).split()[-1].partition(";")[0]


def _cancel_at_the_end(scancel: list[str], folder: str, stop: threading.Event) -> None:
    """In a process that outlives the notebook. Should that be killed too, the workers find nobody, and end."""
    stop.wait()
    commands.run(scancel, slurm_queue.environment())
    shutil.rmtree(folder, ignore_errors=True)


class _Job(Provider):
    def __init__(self, job: str, options: Options, log: str, step: tuple[list[str], bytes] | None = None) -> None:
        """`step` is the command and the input that start the workers, unless the job does."""
        self._id, self._options, self._log, self._step = job, options, log, step
        self._srun: subprocess.Popen[bytes] | None = None
        self._known = Facts("PENDING", "None"), time.monotonic()
        self._began, self._due = time.monotonic(), 0.0
        self._warned, self._end = False, ""

    def _refresh(self) -> Facts:
        with suppress(BadOption):  # a busy controller
            self._known = slurm_queue.facts(self._id, *_site(self._options)), time.monotonic()
        return self._known[0]

    def _facts(self) -> Facts:
        """Never waits, and asks ever less often."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + min(_SLOWEST, max(_EAGER, (now - self._began) / 10))
            helper_thread.start(self._refresh)
        facts, asked = self._known
        return facts._replace(left=max(0.0, facts.left - (now - asked))) if facts.state == "RUNNING" else facts

    def delay(self) -> str | None:
        if (facts := self._facts()).is_waiting:
            return _waiting(self._id, facts) if facts.reason != "None" else None
        if facts.is_over or (self._srun and self._srun.poll() is not None):
            output = commands.tail(self._log)
            fix = node.explain(output, self._options.python)
            log = f"The end of its log:\n{output}" if output else f"It wrote nothing to {self._log}."
            raise RankCrashed(
                f"{self._why(facts) or f'Slurm job {self._id} failed'} before its ranks started. {log}\n{fix}".strip()
            )
        if self._step and self._srun is None:
            self._srun = commands.start(*self._step, self._log, slurm_queue.environment())
        return None

    def _why(self, facts: Facts) -> str:
        evidence = f"{facts.state} {facts.reason}\n{commands.tail(self._log)}"
        return next((f"Slurm job {self._id} {words}" for sign, words in _ENDS.items() if re.search(sign, evidence)), "")

    def cause_of_loss(self, host: str) -> str | None:
        deadline = time.monotonic() + 10
        while not self._end:
            self._end = self._why(facts := self._refresh())
            if facts.state != "COMPLETING" or time.monotonic() > deadline:
                break
            time.sleep(0.5 * (not self._end))
        return self._end or None

    def hear_warning(self) -> None:
        if not self._warned:
            self._warned, self._end = True, self._why(self._refresh())

    def ending(self) -> Ending | None:
        facts, name = self._facts(), f"job-{self._id}"
        if self._warned:
            return Ending(
                self._end or f"Slurm job {self._id} was warned of its end, as before a preemption", name, True
            )
        if facts.state != "RUNNING" or facts.left > _NEAR:
            return None
        imminent = facts.left <= min(_SAVING, facts.limit / 6)
        return Ending(f"Slurm job {self._id} reaches its time limit in {_duration(facts.left)}", name, imminent)

    def describe(self) -> str:
        if (facts := self._refresh()).is_waiting:
            return _waiting(self._id, facts)
        if facts.state != "RUNNING":
            return f"{self._why(facts) or f'Slurm job {self._id} has ended'}."
        left = "no time limit" if math.isinf(facts.left) else f"{_duration(facts.left)} left"
        return f"Slurm job {self._id} has {left}."

    def close(self) -> None:
        if self._srun is not None:
            commands.end(self._srun)


def _waiting(job: str, facts: Facts) -> str:
    start = (
        f"It is expected to start at {facts.start[:16].replace('T', ' ')}"
        if facts.start[:1].isdigit()
        else "Its start is not known yet"
    )
    return f"Slurm job {job} waits in the queue ({facts.reason}). {start}."


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h " * bool(hours) + f"{minutes} min"
