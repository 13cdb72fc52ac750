"""Finds an operation that a cell has left unmatched, which would pair with one of the next cell's."""

from collections.abc import Iterable
from dataclasses import replace

from .._collectives.groups import Groups
from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol.traffic import Mismatch
from . import deadlocks, error_messages
from .cell_record import CellRecord


def find(pool: Pool, groups: Groups, record: CellRecord) -> Mismatch | None:
    """Call this once the cell is over. A mismatch also marks the record, so that the groups are made again."""
    if record.stuck:
        return None
    if groups.with_threads():  # Those may have issued more since their ranks finished.
        for rank, activity in pool.consult_all(m.Probe(), 1).items():
            groups.note_traffic(rank, activity.traffic)
    traffic = dict(groups.traffic)
    mismatch = deadlocks.out_of_step(traffic)
    if mismatch is None:
        return None
    if pool.dead() and None in mismatch.calls.values():  # A dead rank's counts are old.
        return None
    late = may_yet_match(mismatch, groups.with_threads())
    if late and not record.failures:
        pool.job.note(error_messages.left_to_threads(mismatch, late))
        return None
    record.severed = True
    if not record.failures:
        # The mismatch will be the error, so it is worth asking where each call was made.
        for rank, activity in pool.consult_all(m.Probe(traces=True), 1).items():
            traffic[rank] = replace(traffic[rank], recent=activity.traffic.recent)
    return deadlocks.out_of_step(traffic) or mismatch


def may_yet_match(mismatch: Mismatch, with_threads: Iterable[int]) -> set[int]:
    """Return those of the ranks with background threads on which a thread could still make the missing call."""
    calls_made = {str(call) for call in mismatch.calls.values() if call}
    if len(calls_made) != 1:  # Calls that differ stay wrong, whatever comes later.
        return set()
    is_receive_from_any = len(mismatch.calls) == 1
    late = {rank for rank in with_threads if not mismatch.calls.get(rank)}
    if is_receive_from_any:
        return late
    return late & mismatch.calls.keys()
