"""Questions that can be answered while the ranks are busy."""

from __future__ import annotations

from dataclasses import dataclass

from .._base import text
from .._faults import error_messages, watch
from .._protocol import messages as m
from .cell_runner import CellRunner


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


def of(runner: CellRunner) -> tuple[RankStatus, ...]:
    pool = runner.pool
    vitals: dict[int, m.Vitals] = pool.consult(pool.alive(), m.Pulse(), 0.5)
    silent = {rank: m.Gauge(pool.members[rank].pid) for rank in pool.alive() if rank not in vitals}  # hold the GIL
    gauged = pool.consult_each(silent, 1, m.KEEPER)
    found = []
    for rank, member in pool.members.items():
        own = vitals.get(rank, m.Vitals(True, runner.startup.threads(rank), 0.0, 0, None))
        cpu, memory = gauged.get(rank, (own.cpu, own.memory))
        state = "dead" if member.died is not None else "busy" if own.busy else "idle"
        device = runner.startup.seats[rank].device
        found.append(RankStatus(rank, state, member.pid, member.host, device, own.threads, cpu, memory, own.gpu_memory))
    return tuple(found)


def stacks(runner: CellRunner) -> str:
    pool = runner.pool
    found = {rank: one.stack for rank, one in pool.consult(pool.alive(), m.Probe(), 0.5).items()}
    found |= watch.silent_stacks(pool, [rank for rank in pool.alive() if rank not in found])
    lines = error_messages.positions(found, whole=True)
    for state, ranks in (
        ("idle", [rank for rank, stack in found.items() if not stack]),
        ("dead", pool.dead(pool.members)),
    ):
        lines += [f"{text.who(ranks)}: {state}"] * bool(ranks)
    return "\n".join(lines)
