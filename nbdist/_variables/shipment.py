"""Pickles what one or more ranks lack, referring by token to what they have."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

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


@dataclass(frozen=True)
class PackingList:
    """Ranks with equal orders share one pickle and one file."""

    names: frozenset[str]
    unnamed: frozenset[int]
    updates: Updates
    held: frozenset[int]

    def __bool__(self) -> bool:
        return bool(self.names or self.unnamed or self.updates.patched)


class _Shipper(Dumper):
    def __init__(self, scan: Scan, held: frozenset[int]) -> None:
        self._known = {id(value): token for token, value in scan.objects.items() if token in scan.nodes}
        for token in held.intersection(scan.blocks):
            self._known.update(zip(map(id, scan.objects[token].members), count(token << INDEX_BITS)))
        self._known.pop(id(None), None)
        self._held = held
        self.needs: set[int] = set()
        self.arrivals: dict[int, Any] = {}
        super().__init__()

    def persistent_id(self, value: object) -> int | None:
        """A token, or the code of a block's member. This is called for every number and string, too."""
        if (known := self._known.get(id(value))) is None:
            return None
        if (token := known >> INDEX_BITS or known) in self._held:
            self.needs.add(token)
            return known
        self.arrivals[token] = value
        return None


def pack(
    order: PackingList, values: dict[str, Any], scan: Scan, neighbours: set[int], spill: Spill
) -> tuple[m.Stage, set[int]]:
    """Return the request, and the tokens of the objects that are new to these ranks."""
    shipper = _Shipper(scan, order.held)
    # An object's parts are patched before it, for a __setstate__ that looks into them.
    due = [(token, scan.objects[token]) for token in sorted(order.updates.patched, reverse=True)]
    patches = [(token, value, _state(value, token in order.updates.moved)) for token, value in due]
    unnamed = [scan.objects[token] for token in order.unnamed]
    new = order.unnamed.intersection(scan.blocks) - order.held
    shipper.dump_first([scan.objects[token].members for token in new if scan.objects[token].is_self_contained()])
    arrivals = Later(partial(list, shipper.arrivals.items()))
    shipper.dump(({name: values[name] for name in sorted(order.names)}, patches, unnamed, arrivals))
    earlier = {token: scan.objects[token] for token in neighbours & order.held - order.updates.moved}
    large = {
        token: one for token, one in shipper.arrivals.items() if memory.is_array(one) and one.nbytes >= memory.LARGE
    }
    digests = {
        t: scan.digests[id(one)] for t, one in large.items() if id(one) in scan.digests and memory.Layout.of(one).dense
    }
    stage = m.Stage(shipper.pack(spill, earlier), frozenset(shipper.needs | earlier.keys()), digests)
    return stage, set(shipper.arrivals)


def _state(value: Any, moved: bool) -> tuple[Any, ...]:
    if type(value) is Block:
        return (value.contents(),)
    state = object_state.take_apart(value).state
    if not memory.is_array(value):
        return state
    # Another object, or it would be pickled as a reference to itself.
    if moved and memory.is_tensor(value):
        return (object_state.Contents(state[0].array.detach().requires_grad_(value.requires_grad)), *state[1:])
    return (object_state.Contents(memory.compact(state[0].array), memory.Layout.of(value)), *state[1:])


def cannot_pickle(values: Iterable[tuple[str, Any]], error: Exception) -> TransferError:
    if isinstance(error, TransferError):
        return error
    explorer = unpicklable.Explorer(((places.label(name), one) for name, one in values), homeward=False)
    found = unpicklable.locate(explorer.labels, explorer.try_dump)
    if found and found[2].startswith(MadeForOneProcess.__name__):
        line = notebook_code.assignment_of(found[0])
        return TransferError(
            f"`{found[0]}` was made in the notebook, and takes itself for the only process, so it would run "
            "undistributed. The cell did not run.\n"
            + (
                f"Move this line into the cell:\n  {text.shorten(line, 600)}"
                if line
                else "Make it on the ranks instead."
            )
        )
    why = unpicklable.explain(found, text.summary(error), verb="pickled", to="the ranks")
    return TransferError(f"{why}\nTo have each rank make its own, make it in a `%%distributed --everywhere` cell.")


def cannot_unpickle(
    values: Iterable[tuple[str, Any]], error: str, pool: Pool, rank: int, spill: Spill
) -> TransferError:
    """Find the part at fault by having the rank try smaller and smaller ones."""
    explorer = unpicklable.Explorer(((places.label(name), one) for name, one in values), homeward=False)

    def trial(path: tuple[int, ...], start: int, stop: int) -> str | None:
        pool.job.check()
        try:
            parcel = explorer.dump(path, start, stop).pack(spill)
        except Exception:  # a part that its owner leaves out of its pickle
            return None
        answer = pool.ask({rank: m.Try(parcel)}).get(rank)
        parcel.discard()
        return f"{answer.kind}: {answer.message}" if isinstance(answer, m.Failure) else None

    return TransferError(
        unpicklable.explain(unpicklable.locate(explorer.labels, trial), error, verb="unpickled", to=f"rank {rank}")
    )
