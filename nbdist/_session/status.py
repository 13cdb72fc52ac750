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
    pool = runner.pool
    vitals = pool.consult_all(m.Pulse(), 0.5)
    silent = {rank: m.Gauge(pool.processes[rank].pid) for rank in pool.alive() if rank not in vitals}  # hold the GIL
    gauged = pool.consult(silent, 1)
    found = []
    for rank, process in pool.processes.items():
        own = vitals.get(rank, m.Vitals(True, runner.startup.threads(rank), 0.0, 0, None))
        cpu, memory = gauged.get(rank, (own.cpu, own.memory))
        state = "dead" if process.died is not None else "busy" if own.busy else "idle"
        device = runner.startup.seats[rank].device
        found.append(
            RankStatus(rank, state, process.pid, process.host, device, own.threads, cpu, memory, own.gpu_memory)
        )
    return tuple(found)


def table(ranks: tuple[RankStatus, ...]) -> tuple[list[str], list[list[object]]]:
    rows: list[list[object]] = []
    for one in ranks:
        sizes = ["-" if size is None else text.size(size) for size in (one.memory, one.gpu_memory)]
        rows.append([one.rank, one.state, one.pid, one.host, one.device, one.threads, f"{one.cpu:.0f}%", *sizes])
    return ["rank", "state", "pid", "host", "device", "threads", "CPU", "memory", "GPU memory"], rows


def stacks(runner: CellRunner) -> str:
    pool = runner.pool
    found = {rank: one.stack for rank, one in pool.consult_all(m.Probe(), 0.5).items()}
    found |= crashes.dumped_stacks(pool, [rank for rank in pool.alive() if rank not in found])
    lines = error_messages.positions(found, whole=True)
    for state, ranks in (
        ("idle", [rank for rank, stack in found.items() if not stack]),
        ("dead", pool.dead(pool.processes)),
    ):
        lines += [f"{text.who(ranks)}: {state}"] * bool(ranks)
    return "\n".join(lines)
