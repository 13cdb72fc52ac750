"""`nbdist.report`."""

import warnings
from typing import Any

from .._protocol import output, pauses


def report(**values: Any) -> None:
    """On a rank, add these values to the cell's live chart and to `results.metrics`.

    `step` gives the position on the x axis. Tensors and arrays are kept as numbers or lists.
    """
    plain = {name: _plain(name, value) for name, value in values.items()}
    if output.emit is None:
        warnings.warn("nbdist.report has no effect outside a rank", stacklevel=2)
    else:
        output.emit(output.Report(plain))
    if pauses.reach is not None:
        pauses.reach(pauses.REPORT)


def _plain(name: str, value: Any) -> Any:
    if hasattr(value, "tolist"):
        has_one_element = all(length == 1 for length in getattr(value, "shape", (0,)))
        value = value.item() if has_one_element else value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(name, item) for key, item in value.items()}
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is not None:
        raise TypeError(
            f"report takes numbers, strings, tensors, and lists or dicts of them; {name} is a {type(value).__name__}"
        )
    return None
