"""`nbdist.snapshot`."""

from .._protocol import snapshots


def snapshot() -> None:
    """On all ranks, inside a long cell: mark a point that `undo` and a crash go back to. Elsewhere it does nothing."""
    if snapshots.mark is not None:
        snapshots.mark()
