"""Folds the ranks' outputs into one list, in which what they all showed stands once."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from .._base import text
from .screen import Entry, Gap, Line, Shown

LONG = 21  # The log's box shows this many lines.
_MOMENT = 2.0  # Lines that arrive within these seconds stay together by rank.


class Row(NamedTuple):
    ranks: tuple[int, ...]
    entries: list[Entry]  # some lines, or one display


def _key(entry: Entry) -> Hashable:
    """Return what must be equal for two ranks' entries to be shown as one."""
    if isinstance(entry, Line):
        if entry.rewritten:  # Each rank keeps its own progress bar.
            return id(entry)
        return entry.stream, entry.text, entry.dropped
    if isinstance(entry, Shown):
        forms = dict(entry.data)
        if len(forms) > 1:  # Next to a richer form, the plain one often holds nothing but an address.
            forms.pop("text/plain", None)
        return tuple((kind, form if isinstance(form, str) else repr(form)) for kind, form in forms.items())
    return entry


def rows(outputs: Mapping[int, Sequence[Entry]]) -> list[Row]:
    """Merge the outputs, like a diff of many files.

    Entries that all ranks have are anchors, and stand once. What lies between two anchors is merged paragraph by
    paragraph. Each rank's entries keep their order, so hiding the rows without a rank gives exactly that rank's output.
    """
    keys = {rank: list(map(_key, entries)) for rank, entries in outputs.items() if entries}
    if not keys:
        return []
    all_ranks = tuple(keys)
    first = all_ranks[0]
    ends = {rank: len(own) for rank, own in keys.items()}
    result: list[Row] = []
    starts = dict.fromkeys(keys, 0)
    for stops in [*_anchors(keys, outputs), ends]:
        # Between anchors, every rank's first paragraph comes before any rank's second, so bars stand together.
        between = {rank: _paragraphs(outputs[rank], starts[rank], stop) for rank, stop in stops.items()}
        for level in range(max(map(len, between.values()))):
            spans = {rank: own[level] for rank, own in between.items() if level < len(own)}
            groups = text.alike({rank: tuple(keys[rank][span]) for rank, span in spans.items()}).values()
            paragraphs = [Row(tuple(ranks), list(outputs[ranks[0]][spans[ranks[0]]])) for ranks in groups]
            for paragraph in _by_arrival(paragraphs):
                _add(result, paragraph.ranks, paragraph.entries)
        anchor = outputs[first][stops[first] : stops[first] + 1]  # This is empty at the end.
        _add(result, all_ranks, anchor)
        starts = {rank: stop + 1 for rank, stop in stops.items()}
    return result


def _by_arrival(paragraphs: list[Row]) -> list[Row]:
    """Interleave the ranks' paragraphs if they are long, so that the end of the log is its newest part.

    Rank after rank, the box would end with the last rank's lines, however old, and the cell would look hung.
    """
    if sum(len(paragraph.entries) for paragraph in paragraphs) <= LONG:
        return paragraphs
    pieces: dict[tuple[int, tuple[int, ...]], list[Entry]] = {}
    for ranks, entries in paragraphs:
        moment = 0
        for entry in entries:
            if not isinstance(entry, Gap):
                moment = max(moment, int(entry.arrived / _MOMENT))
            pieces.setdefault((moment, ranks), []).append(entry)
    return [Row(ranks, pieces[moment, ranks]) for moment, ranks in sorted(pieces)]


def _paragraphs(entries: Sequence[Entry], start: int, stop: int) -> list[slice]:
    """Split the entries into paragraphs, which are by turns a run of lines (maybe empty) and one bar or display."""
    spans = []
    for index in range(start, stop):
        entry = entries[index]
        if isinstance(entry, Shown) or (isinstance(entry, Line) and entry.rewritten):
            spans += [slice(start, index), slice(index, index + 1)]
            start = index + 1
    return [*spans, slice(start, stop)]


def _anchors(keys: Mapping[int, list[Hashable]], outputs: Mapping[int, Sequence[Entry]]) -> list[dict[int, int]]:
    """Find the entries that every rank has, in an order on which all agree. Return each rank's index of each.

    An entry that repeats is matched by its count, so the second on one rank pairs with the second on the others. Blank
    lines are no anchors.
    """
    places: dict[int, dict[tuple[Hashable, int], int]] = {}
    for rank, own in keys.items():
        seen: Counter[Hashable] = Counter()
        places[rank] = {}
        for index, (key, entry) in enumerate(zip(own, outputs[rank], strict=True)):
            seen[key] += 1
            if not isinstance(entry, Line) or entry.text.strip():
                places[rank][key, seen[key]] = index
    anchors: list[dict[int, int]] = []
    previous = dict.fromkeys(places, -1)
    for candidate in next(iter(places.values()), ()):
        if all(own.get(candidate, -1) > previous[rank] for rank, own in places.items()):
            previous = {rank: own[candidate] for rank, own in places.items()}
            anchors.append(previous)
    return anchors


def _add(result: list[Row], ranks: tuple[int, ...], entries: Sequence[Entry]) -> None:
    """Append entries. Lines of the same ranks share a row, and each display gets its own."""
    for entry in entries:
        follows_same_ranks = result and result[-1].ranks == ranks
        if follows_same_ranks and not isinstance(entry, Shown) and not isinstance(result[-1].entries[0], Shown):
            result[-1].entries.append(entry)
        else:
            result.append(Row(ranks, [entry]))
