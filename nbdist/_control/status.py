"""Questions that can be answered while the ranks are busy."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import psutil

from .._wire import messages as m
from .._wire import text
from . import reports, watch
from .runner import Runner


@dataclass(frozen=True)
class RankStatus:
    rank: int
    state: str  # idle, busy or dead
    pid: int
    host: str
    device: str
    threads: int
    cpu: float  # percent of one core, since the last call or the rank's start
    memory: int  # resident bytes, those shared with other ranks included
    gpu_memory: int | None  # bytes that torch has reserved


def of(runner: Runner) -> tuple[RankStatus, ...]:
    crew = runner.crew
    vitals: dict[int, m.Vitals] = crew.consult(crew.alive(), m.Pulse(), 0.5)
    found = []
    for rank, member in crew.members.items():
        own = vitals.get(rank, m.Vitals(True, runner.threads, 0.0, 0, None))
        cpu, memory = own.cpu, own.memory
        if rank not in vitals and member.died is None:  # it holds the GIL
            with suppress(psutil.Error):
                process = psutil.Process(member.pid)
                cpu, memory = process.cpu_percent(0.02), process.memory_info().rss
        state = "dead" if member.died is not None else "busy" if own.busy else "idle"
        device = runner.placement.device_of(rank)
        found.append(RankStatus(rank, state, member.pid, member.host, device, own.threads, cpu, memory, own.gpu_memory))
    return tuple(found)


def stacks(runner: Runner) -> str:
    crew = runner.crew
    found = {rank: one.stack for rank, one in crew.consult(crew.alive(), m.Probe(), 0.5).items()}
    found |= watch.silent_stacks(crew, [rank for rank in crew.alive() if rank not in found])
    lines = reports.positions(found, whole=True)
    for state, ranks in (("idle", [rank for rank, stack in found.items() if not stack]), ("dead", crew.dead())):
        lines += [f"{text.who(ranks)}: {state}"] * bool(ranks)
    return "\n".join(lines)
