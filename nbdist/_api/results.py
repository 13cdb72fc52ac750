"""What a run gives back."""

import copy
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from IPython.lib.pretty import pretty

from .._base import text
from .._output import html_displays, html_page
from .._output.transcript import Transcript
from .._serialize import memory
from .._session.session import FinishedRun

_WAYS = ("mean", "sum", "min", "max", "concat")


@dataclass(frozen=True)
class Output:
    """What one rank wrote. Each display is a dict from MIME type to content."""

    stdout: str = ""
    stderr: str = ""
    displays: tuple[dict[str, Any], ...] = ()


class Results:
    """One value for each rank that ran. `results[r]` is rank r's, and iteration gives them in rank order."""

    __module__ = "nbdist"

    def __init__(self, values: Mapping[int, Any], transcript: Transcript | None = None) -> None:
        self._values = dict(sorted(values.items()))
        self._transcript = transcript
        self.outputs: dict[int, Output] = dict.fromkeys(self._values, Output())
        self.metrics: dict[int, list[dict[str, Any]]] = {rank: [] for rank in self._values}
        if transcript is None:
            return
        for rank, pane in transcript.panes.items():
            if rank in self._values:
                displays = tuple(shown.data for shown in pane.displays if not shown.result)
                self.outputs[rank] = Output(str(pane.streams["stdout"]), str(pane.streams["stderr"]), displays)
                self.metrics[rank] = pane.reports

    def __getitem__(self, rank: int) -> Any:
        if operator.index(rank) not in self._values:
            raise IndexError(f"there is no result from rank {rank}, only from {text.who(self._values)}")
        return self._values[operator.index(rank)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values.values())

    def __len__(self) -> int:
        return len(self._values)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transcript": None}

    def aggregate(self, how: str = "mean") -> Any:
        """Combine the ranks' values by mean, sum, min, max or concat, through nested dicts, lists and tuples."""
        if how not in _WAYS:
            raise ValueError(f"how must be one of {', '.join(_WAYS)}, not {how!r}")
        return _combine(list(self), how, "the result")

    def widget(self) -> Any:
        """The run's output as an ipywidgets view with a tab for each rank. For a silent run, the values."""
        from .._output import widget_view  # ipywidgets is slow to import

        return widget_view.of_run(self._transcript, self._described())

    def _described(self) -> dict[int, str]:
        return {rank: text.shorten(pretty(value), 4000) for rank, value in self._values.items()}

    def __repr__(self) -> str:
        groups = text.alike(self._described()).items()
        return "\n".join(line for value, ranks in groups for line in html_page.labelled(ranks, value.split("\n")))

    def _repr_html_(self) -> str:
        groups = text.alike(self._described()).items()
        return html_page.standalone(
            "".join(html_page.row(ranks, html_displays.pre(value), 76) for value, ranks in groups)
        )


def results_of(run: FinishedRun) -> Results:
    return Results(run.outcome.values, run.transcript)


def _combine(values: Sequence[Any], how: str, where: str) -> Any:
    """Combine one value from each rank, through any containers. `where` names the value in an error."""
    first = values[0]
    if all(isinstance(value, Mapping) for value in values):
        return _combine_mappings(values, how, where)
    if how == "concat" and all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    if all(isinstance(value, list | tuple) for value in values):
        return _combine_sequences(values, how, where)
    pandas = sys.modules.get("pandas")
    if how == "concat" and pandas and isinstance(first, pandas.DataFrame | pandas.Series):
        return pandas.concat(values)
    if any(memory.is_tensor(value) or type(value).__module__ == "numpy" for value in values):
        return _combine_arrays(values, how, where)
    if how == "concat":
        return list(values)
    are_labels = all(isinstance(value, str | None) for value in values)
    if are_labels and len(set(values)) == 1:
        return first
    return _combine_numbers(values, how, where)


def _combine_mappings(values: Sequence[Any], how: str, where: str) -> Any:
    first = values[0]
    unshared = {key for value in values for key in value.keys() ^ first.keys()}
    if unshared:
        raise ValueError(f"{where} has the keys {sorted(map(repr, unshared))} on only some ranks")
    combined = copy.copy(first) if isinstance(first, dict) else {}  # A copy keeps the class of a dict's subclass.
    for key in first:
        combined[key] = _combine([value[key] for value in values], how, f"{where}[{key!r}]")
    return combined


def _combine_sequences(values: Sequence[Any], how: str, where: str) -> Any:
    lengths = {len(value) for value in values}
    if len(lengths) > 1:
        raise ValueError(f"{where} has different lengths on the ranks: {sorted(lengths)}")
    items = [_combine(column, how, f"{where}[{index}]") for index, column in enumerate(zip(*values, strict=True))]
    first = values[0]
    if hasattr(first, "_make"):  # It is a named tuple.
        return first._make(items)
    return items if isinstance(first, list) else tuple(items)


def _combine_numbers(values: Sequence[Any], how: str, where: str) -> Any:
    if not all(isinstance(value, Number) for value in values):
        kinds = sorted({type(value).__name__ for value in values})
        raise ValueError(f"cannot take the {how} of {where}, which holds {' and '.join(kinds)}")
    if how == "sum":
        return sum(values)
    if how == "mean":
        return sum(values) / len(values)
    extreme = min(values) if how == "min" else max(values)
    # A NaN on any rank must show, but `min` and `max` keep only one that comes first.
    return next((value for value in values if value != value), extreme)


def _combine_arrays(values: Sequence[Any], how: str, where: str) -> Any:
    tensors = any(map(memory.is_tensor, values))
    library: Any = sys.modules["torch" if tensors else "numpy"]
    try:
        arrays = [library.as_tensor(value).detach() if tensors else library.asarray(value) for value in values]
        if how == "concat":
            return library.concatenate([library.atleast_1d(array) for array in arrays])
        stacked = library.stack(arrays)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot take the {how} of {where}: {error}") from None
    if how == "mean" and tensors:
        is_inexact = stacked.is_floating_point() or stacked.is_complex()
        if not is_inexact:  # torch takes no mean of integers.
            stacked = stacked.double()
    function_name = {"min": "amin", "max": "amax"}.get(how, how)
    return getattr(library, function_name)(stacked, 0)
