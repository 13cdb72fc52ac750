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
    if isinstance(entry, Line):
        return id(entry) if entry.rewritten else (entry.stream, entry.text, entry.dropped)  # each rank keeps its bar
    if isinstance(entry, Shown):
        # Next to a richer form, the plain one often holds nothing but an address.
        kinds = [kind for kind in entry.data if kind != "text/plain"] or list(entry.data)
        return tuple((kind, item if isinstance(item := entry.data[kind], str) else repr(item)) for kind in kinds)
    return entry


def rows(outputs: Mapping[int, Sequence[Entry]]) -> list[Row]:
    """Each rank's entries keep their order, so hiding the rows without a rank gives exactly that rank's output."""
    keys = {rank: [_key(entry) for entry in entries] for rank, entries in outputs.items() if entries}
    result: list[Row] = []
    starts = dict.fromkeys(keys, 0)
    for stops in [*_anchors(keys, outputs), {rank: len(own) for rank, own in keys.items()}]:
        # Between anchors, every rank's first paragraph comes before any rank's second, so bars stand together.
        between = {rank: _paragraphs(outputs[rank], starts[rank], stop) for rank, stop in stops.items()}
        for level in range(max(map(len, between.values()), default=0)):
            spans = {rank: own[level] for rank, own in between.items() if level < len(own)}
            groups = text.alike({rank: tuple(keys[rank][span]) for rank, span in spans.items()}).values()
            paragraphs = [Row(tuple(ranks), list(outputs[ranks[0]][spans[ranks[0]]])) for ranks in groups]
            for paragraph in _by_arrival(paragraphs):
                _add(result, paragraph.ranks, paragraph.entries)
        for first in list(keys)[:1]:
            _add(result, tuple(keys), outputs[first][stops[first] : stops[first] + 1])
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
    """Alternately a run of lines, which may be empty, and one bar or display."""
    spans = []
    for index in range(start, stop):
        if isinstance(entry := entries[index], Shown) or (isinstance(entry, Line) and entry.rewritten):
            spans += [slice(start, index), slice(index, index + 1)]
            start = index + 1
    return [*spans, slice(start, stop)]


def _anchors(keys: Mapping[int, list[Hashable]], outputs: Mapping[int, Sequence[Entry]]) -> list[dict[int, int]]:
    """The entries that every rank has, in an order on which all agree, as each rank's index of them."""
    places: dict[int, dict[tuple[Hashable, int], int]] = {}
    for rank, own in keys.items():
        seen: Counter[Hashable] = Counter()
        places[rank] = {}
        for index, (key, entry) in enumerate(zip(own, outputs[rank], strict=True)):
            seen[key] += 1
            if not isinstance(entry, Line) or entry.text.strip():
                places[rank][key, seen[key]] = index
    anchors: list[dict[int, int]] = []
    for candidate in next(iter(places.values()), ()):
        if all(own.get(candidate, -1) > (anchors[-1][rank] if anchors else -1) for rank, own in places.items()):
            anchors.append({rank: own[candidate] for rank, own in places.items()})
    return anchors


def _add(result: list[Row], ranks: tuple[int, ...], entries: Sequence[Entry]) -> None:
    for entry in entries:
        last = result[-1] if result else None
        if last and last.ranks == ranks and not isinstance(entry, Shown) and not isinstance(last.entries[0], Shown):
            last.entries.append(entry)
        else:
            result.append(Row(ranks, [entry]))
