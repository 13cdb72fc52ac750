"""A rank's part in a map."""

import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from .._base.errors import TransferError
from .._protocol.channel import Caller
from .._protocol.pieces import NextPiece, Result
from .._protocol.spill import Spill
from .._serialize import memory, pickling
from .._variables import rank_fetch
from .._variables.blocks import ATOMS

_LONG_TEXT = 1000


def serve(function: Callable[[Any], Any], caller: Caller, spill: Spill, device: str) -> None:
    """Apply the function to one piece after another. Asking for the next piece hands in the results of the last."""
    start: int | None = None
    results: list[Result] = []
    seconds = 0.0
    try:
        while True:
            piece = caller.ask(NextPiece(start, results, seconds))
            if piece.parcel is None:
                return
            results = []
            start = piece.start
            began = time.monotonic()
            units, sizes = pickling.Loader(piece.parcel, device=device).load()
            for index, unit in enumerate(units):
                result = function(unit)
                if sizes is not None:
                    _check_batch(result, sizes[index])
                results.append(_frozen(result, spill))
            seconds = time.monotonic() - began
    except KeyboardInterrupt:
        caller.ask(NextPiece(start, results, last=True))
        raise
    except BaseException:
        caller.ask(NextPiece(start, results, last=True, failed=True))
        raise


def _frozen(result: Any, spill: Spill) -> Result:
    """Pickle the result now, since the next call may write to a buffer that it shares."""
    is_long_text = isinstance(result, str | bytes) and len(result) > _LONG_TEXT
    if type(result) in ATOMS and not is_long_text:
        return cast(Result, result)
    value = rank_fetch.pack({"result": result}, spill)
    if value.error:
        raise TransferError(value.error)
    return value


def _check_batch(result: Any, size: int) -> None:
    """Raise unless the result of a batch has one entry for each of its `size` items."""
    length = _row_count(result)
    if length is None:
        got = f"one {type(result).__name__}. Return a list, an array, a tensor or a pandas DataFrame"
    elif length != size:
        got = f"{length} results"
    elif size > 1 and _is_tuple_of_columns(result, size):
        got = "a tuple of columns. For a tuple for each item, return list(zip(*columns))"
    elif isinstance(result, tuple) and hasattr(result, "__match_args__"):
        got = f"the fields of one {type(result).__name__}. Return a list"
    else:
        return
    raise ValueError(f"with batch_size, fn must return a result for each item. For {size} items it returned {got}")


def _is_tuple_of_columns(result: Any, rows: int) -> bool:
    return isinstance(result, tuple) and all(_row_count(part) == rows for part in result)


def _row_count(result: Any) -> int | None:
    """Return its length if iterating over it gives rows, in their order, and otherwise None."""
    if isinstance(result, str | bytes) or getattr(result, "shape", None) == ():
        return None
    if isinstance(result, Sequence) or memory.is_array(result) or hasattr(result, "iloc"):
        return len(result)
    # A table that is not pandas' may give its columns, and a mapping its keys.
    is_keyed = hasattr(result, "keys") or hasattr(result, "columns")
    if hasattr(result, "__len__") and hasattr(result, "__getitem__") and not is_keyed:
        return len(result)
    return None
