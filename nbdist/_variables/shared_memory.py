"""Finds the notebook's arrays that share memory, as a slice does with its base. Arrays are given by their tokens."""

from collections.abc import Iterable

from .._serialize import memory
from .notebook_objects import known_objects


def overlapping(tokens: Iterable[int], candidates: Iterable[int]) -> set[int]:
    """Return those of the `candidates` that are arrays in the same memory as one of the `tokens`."""
    candidate_arrays = _arrays_among(candidates)
    if not candidate_arrays:
        return set()
    arrays = _arrays_among(tokens)
    if not arrays:
        return set()
    indices = memory.clustered_with(list(map(_layout, candidate_arrays)), list(map(_layout, arrays)))
    return {candidate_arrays[index] for index in indices}


def outgrown(new: Iterable[int], sent: set[int]) -> set[int]:
    """Return those of the arrays `sent` earlier that must be sent again, to share memory with the `new` ones.

    If a slice was sent first and its base comes now, the slice must move into the base's memory on the rank. A tensor
    can do that, but a NumPy array cannot.
    """
    layouts = {token: _layout(token) for token in sent}
    immovable = [token for token in sent if not memory.is_tensor(known_objects.get(token))]
    if not immovable:
        return set()
    found: set[int] = set()
    for layout in map(_layout, new):
        if not any(_can_lend(earlier, layout) for earlier in layouts.values()):
            found.update(token for token in immovable if layouts[token].overlaps(layout))
    return found


def _can_lend(lender: memory.Layout, borrower: memory.Layout) -> bool:
    """Whether the rank's copy of the lender has all the memory that the borrower needs."""
    start, end = borrower.extent
    return lender.dense and lender.extent[0] <= start and end <= lender.extent[1]


def _arrays_among(tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if memory.is_array(known_objects.get(token))]


def _layout(token: int) -> memory.Layout:
    return memory.Layout.of(known_objects.get(token))
