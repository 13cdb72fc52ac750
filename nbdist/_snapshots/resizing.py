"""Which of the ranks' variables fit a world of another size."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .._base import text
from .._base.errors import BadOption
from .._protocol import snapshots as s
from . import restoring


class Fit(NamedTuple):
    carried: set[str]
    lost: frozenset[str]


def fit(ranks: Sequence[Mapping[str, s.Record]], copies: Collection[str]) -> Fit:
    """Raises BadOption if weights would be lost."""
    first, names = ranks[0], {name for records in ranks for name in records} - {s.PROCESS}
    placed = {name for name, record in first.items() if s.PLACED in record.traits}
    trained, alike = set(), set()
    for name in names.intersection(*ranks) - restoring.with_holders(placed, first):
        own = [records[name] for records in ranks]
        same_pickle = all(one.pickle == own[0].pickle for one in own)
        if len(own[0].replica) == len(ranks) or (
            s.SHARDED in own[0].traits and len({len(one.shards) for one in own}) == 1
        ):
            trained.add(name)
        elif same_pickle and len({_unsharded(one) for one in own}) == 1:
            alike.add(name)
    # A model takes along whatever it holds. Anything else comes only if all that it holds does.
    carried = trained | alike - restoring.with_holders(
        names - trained - alike, {n: first[n] for n in first if n not in trained}
    )
    lost = names - carried - set(copies)
    weights = {name for records in ranks for name in lost & records.keys() if s.WEIGHTS in records[name].traits}
    if weights := weights - restoring.with_needs(carried, first):
        raise BadOption(
            f"the weights in {text.names(weights)} fit only {text.count(len(ranks), 'rank')}: they differ by rank, are "
            "on a mesh or group that is not the whole world, or are held together with something that is one rank's. "
            "Nothing was changed. To keep them, pull them to the notebook; then `del` them on the ranks"
        )
    return Fit(carried, restoring.public(lost))


def _unsharded(record: s.Record) -> tuple[s.Region, ...]:
    shards = {view.region for view in record.shards if not view.owner}
    return tuple(region for number, region in enumerate(record.regions) if number not in shards)
