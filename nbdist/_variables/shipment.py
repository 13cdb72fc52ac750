"""Pickles what one or more ranks lack, referring by token to what they have."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from .._base import text
from .._base.errors import TransferError
from .._compat.recipes import MadeForOneProcess
from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol.spill import Spill
from .._serialize import memory, unpicklable
from .._serialize.pickling import Dumper, Later
from . import notebook_code, object_state, places
from .blocks import Block
from .changes import Updates
from .scan import Scan
from .tokens import INDEX_BITS

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackingList:
    """What a shipment is to hold. Ranks with equal lists share one pickle and one file."""

    names: frozenset[str]  # the variables to assign
    unnamed: frozenset[int]  # the definitions and blocks that are needed apart from any variable
    updates: Updates
    held: frozenset[int]  # the objects that the rank has, which the pickle only refers to

    def __bool__(self) -> bool:
        return bool(self.names or self.unnamed or self.updates.patched)


class PackedShipment(NamedTuple):
    request: m.Stage
    arrivals: set[int]  # the objects that are new to the ranks

    @property
    def size(self) -> int:
        return sum(self.request.parcel.sizes)


class _Shipper(Dumper):
    """Writes a reference for each object that the rank holds, and notes the tracked objects that it writes whole."""

    def __init__(self, scan: Scan, held: frozenset[int]) -> None:
        self._codes = {id(value): token for token, value in scan.objects.items() if token in scan.nodes}
        for token in held.intersection(scan.blocks):
            self._codes.update(zip(map(id, scan.objects[token].members), count(token << INDEX_BITS)))
        self._codes.pop(id(None), None)  # None marks the gaps in a block.
        self._held = held
        self.needs: set[int] = set()  # the held objects that the pickle refers to
        self.arrivals: dict[int, Any] = {}
        super().__init__()

    def persistent_id(self, value: object) -> int | None:
        """Return a token, or the code of a block's member. Pickle calls this even for numbers, so it must be quick."""
        code = self._codes.get(id(value))
        if code is None:
            return None
        token = code >> INDEX_BITS or code  # A member counts as its block.
        if token in self._held:
            self.needs.add(token)
            return code
        self.arrivals[token] = value
        return None


def pack(
    packing: PackingList, values: dict[str, Any], scan: Scan, neighbours: set[int], spill: Spill
) -> PackedShipment:
    """Pickle a shipment, in the form that `rank_variables.Variables._commit` takes apart."""
    shipper = _Shipper(scan, packing.held)
    patches = []
    # An object's parts have later tokens. They are patched before it, for a __setstate__ that looks into them.
    for token in sorted(packing.updates.patched, reverse=True):
        target = scan.objects[token]
        patches.append((token, target, _state(target, moved=token in packing.updates.moved)))
    unnamed = [scan.objects[token] for token in packing.unnamed]
    new_blocks = [scan.objects[token] for token in packing.unnamed.intersection(scan.blocks) - packing.held]
    shipper.dump_first([block.members for block in new_blocks if block.is_self_contained()])
    variables = {name: values[name] for name in sorted(packing.names)}
    # Which objects arrive is known only once all the rest has been pickled.
    arrivals = Later(partial(list, shipper.arrivals.items()))
    shipper.dump((variables, patches, unnamed, arrivals))

    earlier = {token: scan.objects[token] for token in neighbours & (packing.held - packing.updates.moved)}
    digests = _large_array_digests(shipper.arrivals, scan)
    parcel = shipper.pack(spill, earlier)
    request = m.Stage(parcel=parcel, needs=frozenset(shipper.needs | earlier.keys()), digests=digests)
    return PackedShipment(request, arrivals=set(shipper.arrivals))


def _large_array_digests(arrivals: dict[int, Any], scan: Scan) -> dict[int, int]:
    """These go along, so that a rank need not read a large array merely to hash it."""
    digests = {}
    for token, value in arrivals.items():
        is_large = memory.is_array(value) and value.nbytes >= memory.LARGE
        if is_large and id(value) in scan.digests and memory.Layout.of(value).dense:
            digests[token] = scan.digests[id(value)]
    return digests


def _state(value: Any, moved: bool) -> tuple[Any, ...]:
    """Return what `object_state.set_state` needs to patch the twin of this object."""
    if type(value) is Block:
        return (value.contents(),)
    state = object_state.take_apart(value).state
    if not memory.is_array(value):
        return state
    # The elements travel in another array object, since this one would be pickled as a reference to its twin.
    elements = state[0].array
    if moved and memory.is_tensor(value):
        contents = object_state.Contents(elements.detach().requires_grad_(value.requires_grad))
    else:
        contents = object_state.Contents(memory.compact(elements), memory.Layout.of(value))
    return (contents, *state[1:])


def _explorer(values: Iterable[tuple[str, Any]]) -> unpicklable.Explorer:
    return unpicklable.Explorer([(places.label(name), value) for name, value in values], homeward=False)


def cannot_pickle(values: Iterable[tuple[str, Any]], error: Exception) -> TransferError:
    """Return an error that names the part of these values that pickling failed on."""
    if isinstance(error, TransferError):
        return error
    explorer = _explorer(values)
    culprit = unpicklable.locate(explorer.labels, explorer.try_dump)
    if culprit is not None and culprit.error.startswith(MadeForOneProcess.__name__):
        line = notebook_code.assignment_of(culprit.variable)
        if line:
            advice = f"Move this line into the cell:\n  {text.shorten(line, 600)}"
        else:
            advice = "Make it on the ranks instead."
        return TransferError(
            f"`{culprit.variable}` was made in the notebook, and takes itself for the only process, so it would run "
            f"undistributed. The cell did not run.\n{advice}"
        )
    why = unpicklable.explain(culprit, text.summary(error), verb="pickled", to="the ranks")
    return TransferError(f"{why}\nTo have each rank make its own, make it in a `%%distributed --everywhere` cell.")


def cannot_unpickle(
    values: Iterable[tuple[str, Any]], error: str, pool: Pool, rank: int, spill: Spill
) -> TransferError:
    """Find the part at fault by having the rank try smaller and smaller ones."""
    explorer = _explorer(values)

    def trial(path: tuple[int, ...], start: int, stop: int) -> str | None:
        pool.job.check()
        try:
            parcel = explorer.dump(path, start, stop).pack(spill)
        except Exception:
            _log.debug("A part cannot be pickled alone, so its owner must leave it out.", exc_info=True)
            return None
        answer = pool.ask({rank: m.Try(parcel)}).get(rank)
        parcel.discard()
        return f"{answer.kind}: {answer.message}" if isinstance(answer, m.Failure) else None

    culprit = unpicklable.locate(explorer.labels, trial)
    return TransferError(unpicklable.explain(culprit, error, verb="unpickled", to=f"rank {rank}"))
