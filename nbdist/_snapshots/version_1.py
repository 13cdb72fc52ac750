"""The index of a saved folder of version 1, which holds one pickle for each variable. `rank_loading` reads those."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._base import text
from .._base.errors import BadOption
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Place
from .._protocol.traffic import GroupSpec
from . import restoring

OTHER_PROCESS = "<another process>"  # for an added rank: the generators that differ between the two are seeded anew
_WEIGHTS = "weights"  # the record holds parameters
_SHARDED = "sharded"  # its value is a DTensor, or a model, optimizer or scheduler of DTensors
_PLACED = "placed"  # it holds something that fits only this rank, in a world of this size


class View(NamedTuple):
    """Where a tensor lies. Offset and strides count its elements."""

    owner: str  # the record that has the region, or "" for the same
    region: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class PickledVariable(NamedTuple):
    """One variable. What it shares with an older one is a reference into that one's pickle."""

    pickle: s.Region
    regions: tuple[s.Region, ...]
    shards: tuple[View, ...]  # its DTensors' local parts
    needs: dict[str, bool]  # the records that it refers to, and whether to more than their value itself
    traits: frozenset[str]
    replica: tuple[int, ...]  # the ranks on which DDP kept it alike


class Saved(NamedTuple):
    ranks: list[dict[str, PickledVariable]]
    copies: frozenset[str]  # the names whose values were the notebook's
    groups: tuple[GroupSpec, ...]
    places: dict[int, Place]
    files: dict[str, str]
    python: str
    torch: str

    def models(self) -> set[str]:
        found: set[str] = set()
        for records in self.ranks:
            found |= {name for name, record in records.items() if _WEIGHTS in record.traits}
        return found


def decode(state: Mapping[str, Any], groups: tuple[GroupSpec, ...], places: dict[int, Place]) -> Saved:
    ranks = [{name: _decode_record(fields) for name, fields in records.items()} for records in state["ranks"]]
    return Saved(ranks, frozenset(state["copies"]), groups, places, state["files"], state["python"], state["torch"])


def _decode_record(fields: Mapping[str, Any]) -> PickledVariable:
    regions = []
    for size, chunks, on_device in fields["regions"]:
        regions.append(s.Region(size, tuple(int(chunk, 16) for chunk in chunks), on_device))
    shards = []
    for owner, region, offset, shape, strides in fields["shards"]:
        shards.append(View(owner, region, offset, tuple(shape), tuple(strides)))
    traits = frozenset(fields["traits"])
    return PickledVariable(
        regions[0], tuple(regions[1:]), tuple(shards), fields["needs"], traits, tuple(fields["replica"])
    )


def carried(saved: Saved) -> set[str]:
    """The variables that fit another number of ranks. Raises BadOption if weights would be lost."""
    ranks = saved.ranks
    first = ranks[0]
    names = {name for records in ranks for name in records} - {s.PROCESS}
    placed = restoring.with_holders((name for name, record in first.items() if _PLACED in record.traits), first)
    trained = set()
    alike = set()
    for name in names.intersection(*ranks) - placed:
        own = [records[name] for records in ranks]
        if _is_trained_together(own):
            trained.add(name)
        elif len({(record.pickle, _unsharded(record)) for record in own}) == 1:
            alike.add(name)
    # A model takes along whatever it holds. Anything else comes only if all that it holds does.
    untrained = {name: record for name, record in first.items() if name not in trained}
    found = trained | (alike - restoring.with_holders(names - trained - alike, untrained))
    if weights := saved.models() - saved.copies - restoring.with_needs(found, first):
        raise BadOption(
            f"the weights in {text.names(weights)} fit only {text.count(len(ranks), 'rank')}. Nothing was changed. "
            "Load the folder onto that many and save it again. Then `load --into` can put it onto any number"
        )
    return found


def _is_trained_together(own: Sequence[PickledVariable]) -> bool:
    if len(own[0].replica) == len(own):
        return True
    return _SHARDED in own[0].traits and len({len(record.shards) for record in own}) == 1


def _unsharded(record: PickledVariable) -> tuple[s.Region, ...]:
    shards = {view.region for view in record.shards if not view.owner}
    return tuple(region for number, region in enumerate(record.regions) if number not in shards)
