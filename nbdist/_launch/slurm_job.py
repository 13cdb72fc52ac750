"""Follows a Slurm job, to tell why its workers are late or gone, and when it is about to end."""

import logging
import math
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from .._base import helper_thread, text
from .._base.errors import BadOption, RankCrashed
from . import commands, slurm_queue
from .cluster import node
from .cluster.provider import Provider
from .launcher import Ending
from .slurm_queue import Facts

_log = logging.getLogger(__name__)

# How many seconds before the time limit the user is told, and at most how many before it the ranks' state is saved.
_NEAR = 900
_SAVING = 300
# The shortest and the longest pause between two questions to Slurm, in seconds.
_EAGER = 1.0
_SLOWEST = 30.0
# Patterns in the job's state or log, each with the end that it points to.
_ENDS = {
    "TIMEOUT|TimeLimit|DUE TO TIME LIMIT": "reached its time limit",
    "PREEMPTED|DUE TO PREEMPTION": "was preempted",
    "OUT_OF_MEMORY": "ran out of the memory that it had asked for",
    "NODE_FAIL|DUE TO NODE FAILURE": "lost a node",
    "^CANCELLED|JOB .* CANCELLED AT": "was cancelled, as by scancel",
}
# These reasons for waiting may be due to the CPUs and memory that the job asks for.
_OVER_A_LIMIT = re.compile("(Max|Grp)(Cpu|Mem|Billing)|PartitionConfig", re.IGNORECASE)


class SlurmJob(Provider):
    def __init__(
        self,
        job: str,
        site: list[str],
        python: str | None,
        log: str,
        start_step: Callable[[Facts], subprocess.Popen[bytes]] | None = None,
    ) -> None:
        """`site` holds the flags that select the Slurm cluster, and `log` is the file with the workers' output.

        `start_step` starts the workers, unless the job's own script does.
        """
        self._id = job
        self._site = site
        self._python = python
        self._log_file = log
        self._start_step = start_step
        self._srun: subprocess.Popen[bytes] | None = None
        # Slurm's last answer and its time are one tuple, since another thread replaces both.
        self._known = (Facts(state="PENDING", reason="None"), time.monotonic())
        self._began = time.monotonic()
        self._next_question = 0.0
        self._warned = False
        self._end = ""  # why the job ended, once that is known

    def _refresh(self) -> Facts:
        """Ask Slurm now. If its controller is too busy to answer, the last answer stands."""
        with suppress(BadOption):
            facts = slurm_queue.facts(self._id, *self._site)
            previous, _ = self._known
            self._known = (facts, time.monotonic())
            if facts.state != previous.state:
                _log.debug("Slurm job %s is now %s.", self._id, facts.state)
        return self._known[0]

    def _facts(self) -> Facts:
        """Return the last answer without waiting. Slurm is asked in the background, less often as the job ages."""
        now = time.monotonic()
        if now >= self._next_question:
            self._next_question = now + min(_SLOWEST, max(_EAGER, (now - self._began) / 10))
            helper_thread.start(self._refresh)
        facts, asked = self._known
        if facts.state != "RUNNING":
            return facts
        return facts._replace(left=max(0.0, facts.left - (now - asked)))

    def delay(self) -> str | None:
        """Also start the workers in an existing allocation, once that is seen to run."""
        facts = self._facts()
        if facts.is_waiting:
            return _waiting(self._id, facts) if facts.reason != "None" else None
        if facts.is_over or (self._srun and self._srun.poll() is not None):
            raise self._failure_to_start(facts)
        if self._start_step and self._srun is None:
            self._srun = self._start_step(facts)
        return None

    def _failure_to_start(self, facts: Facts) -> RankCrashed:
        output = commands.tail(self._log_file)
        fix = node.explain(output, self._python)
        log = f"The end of its log:\n{output}" if output else f"It wrote nothing to {self._log_file}."
        cause = self._why_ended(facts) or f"Slurm job {self._id} failed"
        return RankCrashed(f"{cause} before its ranks started. {log}\n{fix}".strip())

    def _why_ended(self, facts: Facts) -> str:
        """Return an empty string if nothing tells."""
        evidence = f"{facts.state} {facts.reason}\n{commands.tail(self._log_file)}"
        for pattern, words in _ENDS.items():
            if re.search(pattern, evidence):
                return f"Slurm job {self._id} {words}"
        return ""

    def cause_of_loss(self, host: str) -> str | None:
        """A job that is COMPLETING may not show its final state yet, so wait a little for that."""
        deadline = time.monotonic() + 10
        while not self._end:
            facts = self._refresh()
            self._end = self._why_ended(facts)
            if self._end or facts.state != "COMPLETING" or time.monotonic() > deadline:
                break
            time.sleep(0.5)
        return self._end or None

    def hear_warning(self) -> None:
        if not self._warned:
            self._end = self._why_ended(self._refresh())
            self._warned = True
            _log.debug("Slurm job %s was warned of its end.", self._id)

    def ending(self) -> Ending | None:
        facts = self._facts()
        name = f"job-{self._id}"
        if self._warned:
            reason = self._end or f"Slurm job {self._id} was warned of its end, as before a preemption"
            return Ending(reason, name, imminent=True)
        if facts.state != "RUNNING" or facts.left > _NEAR:
            return None
        imminent = facts.left <= min(_SAVING, facts.limit / 6)
        return Ending(f"Slurm job {self._id} reaches its time limit in {text.duration(facts.left)}", name, imminent)

    def describe(self) -> str:
        facts = self._refresh()
        if facts.is_waiting:
            return _waiting(self._id, facts)
        if facts.state != "RUNNING":
            cause = self._why_ended(facts) or f"Slurm job {self._id} has ended"
            return f"{cause}."
        left = "no time limit" if math.isinf(facts.left) else f"{text.duration(facts.left)} left"
        return f"Slurm job {self._id} has {left}."

    def close(self) -> None:
        if self._srun is not None:
            commands.end(self._srun)


def _waiting(job: str, facts: Facts) -> str:
    if _OVER_A_LIMIT.search(facts.reason):
        return (
            f"Slurm job {job} waits in the queue ({facts.reason}), and never starts if it exceeds that limit alone. "
            "To ask for less, interrupt the cell, and start again with `--slurm mem=16G --slurm cpus-per-task=4`."
        )
    if facts.start[:1].isdigit():
        start = f"It is expected to start at {facts.start[:16].replace('T', ' ')}"
    else:
        start = "Its start is not known yet"
    return f"Slurm job {job} waits in the queue ({facts.reason}). {start}."
