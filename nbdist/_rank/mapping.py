"""A rank's part in a map."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from .._base.errors import TransferError
from .._protocol import messages as m
from .._protocol.channel import Caller
from .._protocol.pieces import NextPiece
from .._protocol.spill import Spill
from .._serialize import pickling
from .._variables import rank_fetch


def serve(function: Callable[[Any], Any], caller: Caller, spill: Spill, device: str) -> None:
    report = NextPiece()
    while (parcel := caller.ask(report).parcel) is not None:
        began, results = time.monotonic(), []
        try:
            units, sizes = pickling.Loader(parcel, device=device).load()
            if sizes is None:
                for unit in units:
                    results.append(function(unit))
            else:
                for unit, size in zip(units, sizes, strict=True):
                    results.append(_checked(function(unit), size))
            if (value := _pack(results, spill)).error:
                raise TransferError(value.error)
        except Exception:
            caller.ask(NextPiece(_sendable(results, spill), failed=True))
            raise
        report = NextPiece(value, time.monotonic() - began)


def _checked(result: Any, size: int) -> Any:
    listed = (
        hasattr(result, "__len__")
        and getattr(result, "shape", None) != ()
        and not isinstance(result, Mapping | str | bytes)
    )
    if not listed or len(result) != size:
        got = f"{len(result)} results" if listed else f"one {type(result).__name__}"
        raise ValueError(f"with batch_size, fn must return a result for each item. For {size} items it returned {got}")
    return result


def _pack(results: list[Any], spill: Spill) -> m.Value:
    return rank_fetch.pack({"result": results}, spill)


def _sendable(results: list[Any], spill: Spill) -> m.Value:
    """Those before the first that cannot be pickled."""
    if not (value := _pack(results, spill)).error:
        return value
    count = 0
    while count < len(results) - 1 and not (trial := _pack([results[count]], spill)).error:
        trial.discard()
        count += 1
    return _pack(results[:count], spill)
