"""Fetches what the caller has asked for from a cell that succeeded: its results, its profiles and what it pulls."""

import logging

from .._base.errors import TransferError
from .._faults.cell_record import CellRecord
from .._pool.pool import Pool
from .._protocol.spill import Parcel
from .._serialize import pickling
from .._tools.profiles import Profile
from .._variables import fetch
from .._variables.ledger import Ledger
from .notes import Notes
from .requests import CellRequest, Outcome

_log = logging.getLogger(__name__)


def collect(pool: Pool, ledger: Ledger, notes: Notes, request: CellRequest, record: CellRecord) -> Outcome:
    """Raises Died."""
    values = {rank: finished.value for rank, finished in record.finished.items() if finished.value}
    outcome = Outcome(ledger.source, fetch.results(values))
    for rank, finished in record.finished.items():
        if finished.profile:
            outcome.profiles[rank] = _profile(finished.profile, pool.launcher.skew(rank))
    pull = request.transfers.pull
    if pull:
        _log.debug("Pulling %s values from ranks %s.", len(pull), request.transfers.pull_from)
        try:
            outcome.pulled = fetch.variables(pool, pull, request.transfers.pull_from)
        except fetch.Missing as missing:
            hint = ledger.explain_missing(missing.rank, missing.name, request.namespace)
            raise TransferError(f"rank {missing.rank} has no variable `{missing.name}`. {hint or ''}".strip()) from None
        notes.on_pulled(request)
    for name in set(pull) & set(request.gives):
        ledger.disown(name)
        ledger.stale.note_pull(name)
    return outcome


def _profile(parcel: Parcel, skew: float) -> Profile:
    """Open a rank's profile, and shift its times from its node's clock to the notebook's."""
    profile: Profile = pickling.take(parcel)
    return profile._replace(origin=profile.origin - round(skew * 1e9))
