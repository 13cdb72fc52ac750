"""Questions that can be answered while the ranks are busy."""

from dataclasses import dataclass

from .._base import text
from .._faults import crashes, error_messages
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
    """Ask each rank how it is. One that does not answer, as when it holds the GIL, is measured from outside."""
    pool = runner.pool
    vitals = pool.consult_all(m.Pulse(), 0.5)
    silent = {rank: m.Gauge(pool.processes[rank].pid) for rank in pool.alive() if rank not in vitals}
    gauged = pool.consult(silent, 1)
    found = []
    for rank, process in pool.processes.items():
        presumed = m.Vitals(busy=True, threads=runner.startup.threads(rank), cpu=0.0, memory=0, gpu_memory=None)
        own = vitals.get(rank, presumed)
        cpu, memory = gauged.get(rank, (own.cpu, own.memory))
        if process.died is not None:
            state = "dead"
        elif own.busy:
            state = "busy"
        else:
            state = "idle"
        status = RankStatus(
            rank=rank,
            state=state,
            pid=process.pid,
            host=process.host,
            device=runner.startup.seats[rank].device,
            threads=own.threads,
            cpu=cpu,
            memory=memory,
            gpu_memory=own.gpu_memory,
        )
        found.append(status)
    return tuple(found)


def table(ranks: tuple[RankStatus, ...]) -> tuple[list[str], list[list[object]]]:
    rows: list[list[object]] = []
    for status in ranks:
        cpu = f"{status.cpu:.0f}%"
        sizes = ["-" if size is None else text.size(size) for size in (status.memory, status.gpu_memory)]
        rows.append([status.rank, status.state, status.pid, status.host, status.device, status.threads, cpu, *sizes])
    return ["rank", "state", "pid", "host", "device", "threads", "CPU", "memory", "GPU memory"], rows


def stacks(runner: CellRunner) -> str:
    """Describe where each rank is. One that does not answer is made to dump its stack."""
    pool = runner.pool
    found = {rank: reply.stack for rank, reply in pool.consult_all(m.Probe(), 0.5).items()}
    found |= crashes.dumped_stacks(pool, [rank for rank in pool.alive() if rank not in found])
    lines = error_messages.positions(found, whole=True)
    idle = [rank for rank, stack in found.items() if not stack]
    if idle:
        lines.append(f"{text.who(idle)}: idle")
    if dead := pool.dead(pool.processes):
        lines.append(f"{text.who(dead)}: dead")
    return "\n".join(lines)
