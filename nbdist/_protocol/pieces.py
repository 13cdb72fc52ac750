"""The messages of a map: a rank that is free hands in its results, and gets the next piece."""

from . import messages as m
from .spill import Parcel


class Piece(m.Verdict):
    """Without `go`, nothing is left."""

    parcel: Parcel | None = None  # a list of items, or of batches


class NextPiece(m.Request[Piece]):
    results: m.Value | None = None  # one for each item or batch of the last piece, as far as it got
    seconds: float = 0
    failed: bool = False  # on the next one, so it wants no more
