"""Finds an operation that a cell has left unmatched, which would pair with one of the next cell's."""

from dataclasses import replace

from .._collectives.groups import Groups
from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol.traffic import Mismatch
from . import deadlocks, error_messages
from .cell_record import CellRecord


def find(pool: Pool, groups: Groups, record: CellRecord) -> Mismatch | None:
    if record.stuck:
        return None
    for rank, activity in pool.consult_all(m.Probe(), 1).items() if groups.with_threads() else ():
        groups.note_traffic(rank, activity.traffic)
    traffic = dict(groups.traffic)
    if (mismatch := deadlocks.out_of_step(traffic)) is None:
        return None
    if pool.dead() and None in mismatch.calls.values():  # a dead rank's counts are old
        return None
    calls = {str(call) for call in mismatch.calls.values() if call}
    behind = mismatch.calls.keys() if len(mismatch.calls) > 1 else traffic.keys()
    late = {rank for rank in groups.with_threads() if rank in behind and not mismatch.calls.get(rank)}
    if late and len(calls) == 1 and not record.failures:
        pool.job.note(error_messages.left_to_threads(mismatch, late))
        return None
    record.severed = True
    detailed = pool.consult_all(m.Probe(traces=True), 1) if not record.failures else {}
    traffic |= {rank: replace(traffic[rank], recent=one.traffic.recent) for rank, one in detailed.items()}
    return deadlocks.out_of_step(traffic) or mismatch
