"""The messages of a map: a rank that is free hands in its results, and gets the next piece."""

from collections.abc import Sequence

from . import messages as m
from .spill import Parcel

# A number or a short text travels as it is.
Result = m.Value | complex | str | bytes | None


class Piece(m.Verdict):
    """Without `go`, nothing is left."""

    parcel: Parcel | None = None  # a list of items, or of batches
    start: int = 0  # the number of the first of them


class NextPiece(m.Request[Piece]):
    """A rank that is interrupted may hand in a piece for a second time."""

    start: int | None = None  # of the last piece, if there was one
    results: Sequence[Result] = ()  # one for each item or batch of it, as far as the rank got
    seconds: float = 0
    last: bool = False  # the rank wants no more
    failed: bool = False  # on the next item or batch
