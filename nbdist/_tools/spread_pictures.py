"""`%distributed show`: how a value is spread over the ranks, as a picture and as text."""

import math
from collections.abc import Mapping
from html import escape
from itertools import product

from .._base import text
from .._base.errors import BadOption
from .._compat.torch_values import Stretches
from .._output import html_displays, html_page, palette
from .._output.html_page import bar
from .._output.tables import bundle
from . import folding
from .spread import Holding, Piece

_MOST_ROWS = 200
_WIDTH, _LEFT, _TOP = 520, 52, 34
_SIZES = {"parameters": "", "gradients": "99", "optimizer state": "44"}  # and their opacity
_HATCHING = (
    '<pattern id="partial" width="8" height="8" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    '<rect width="2.5" height="8" fill="white" opacity=".45"/></pattern>'
)


def picture(name: str, by_rank: Mapping[int, Holding]) -> dict[str, str]:
    if not any(one.pieces or one.sizes for one in by_rank.values()):
        kind = next(iter(by_rank.values())).kind
        raise BadOption(
            f"show draws a tensor, a model or an optimizer, and this is of type {kind}. Try %distributed compare {name}"
        )
    if any(one.sizes for one in by_rank.values()):
        return _model(name, by_rank)
    return _tensor(name, {rank: one.pieces[name] for rank, one in by_rank.items() if one.pieces})


def _shape(shape: tuple[int, ...]) -> str:
    return " \u00d7 ".join(map(str, shape)) or "scalar"


def _index(piece: Piece) -> str:
    if piece.held is None or (0 in piece.local_shape and 0 not in piece.shape):
        return "nothing"
    ranges = [
        ":" if own == ((0, length),) else " and ".join(f"{start}:{stop}" for start, stop in own)
        for own, length in zip(piece.held, piece.shape, strict=True)
    ]
    return text.shorten(f"[{', '.join(ranges)}]", 80)


def _tensor(name: str, pieces: Mapping[int, Piece]) -> dict[str, str]:
    kinds = text.alike({rank: f"{_shape(one.shape)} {one.dtype}, {one.placement}" for rank, one in pieces.items()})
    heading = f"`{name}`: " + "; ".join(words + f" on {text.who(on)}" * (len(kinds) > 1) for words, on in kinds.items())
    if _copies_differ(pieces):
        return _unlike_copies(name, heading, pieces)
    facts = {rank: (one.seat, _index(one), _shape(one.local_shape)) for rank, one in pieces.items()}
    rows = [[text.spans(ranks), *row] for row, ranks in text.alike(facts).items()]
    shown = bundle([heading], ["ranks", "place in the mesh", "holds", "shape there"], rows[:_MOST_ROWS])
    held = {rank: one for rank, one in pieces.items() if one.held is not None and 0 not in one.local_shape}
    if len({one.shape for one in held.values()}) == 1:
        table = html_page.table(["ranks", "place in the mesh", "holds", "shape there"], rows[:_MOST_ROWS])
        shown["text/html"] = html_page.standalone(html_page.note(heading) + _rectangle(held, heading) + table)
    return shown


def _copies_differ(pieces: Mapping[int, Piece]) -> bool:
    """Whether ranks that hold the same part have other values in it. Those of a partial value are meant to."""
    whole = [piece for piece in pieces.values() if piece.held is not None and not piece.partial]
    return len({(piece.held, piece.digest) for piece in whole}) > len({piece.held for piece in whole})


def _unlike_copies(name: str, heading: str, pieces: Mapping[int, Piece]) -> dict[str, str]:
    """There is no one tensor to draw."""
    groups = text.alike({rank: (_index(piece), piece.digest) for rank, piece in pieces.items()})
    rows = [
        [text.spans(ranks), index, f"version {number}"] for number, ((index, _), ranks) in enumerate(groups.items(), 1)
    ]
    remark = f"Its values differ by rank, so it is no replica. To see how, run: %distributed compare {name}"
    return bundle([heading, remark], ["ranks", "holds", "values"], rows[:_MOST_ROWS])


def _rectangle(pieces: Mapping[int, Piece], description: str) -> str:
    """Of the two dimensions that say most: those that are split, and then the first."""
    shape = next(iter(pieces.values())).shape
    whole = [len({one.held[dim] for one in pieces.values() if one.held}) == 1 for dim in range(len(shape))]
    down, across = [None, None, *sorted(sorted(range(len(shape)), key=whole.__getitem__)[:2])][-2:]
    rows, columns = (1 if dim is None else shape[dim] for dim in (down, across))

    def stretches(piece: Piece, dim: int | None) -> Stretches:
        return ((0, 1),) if dim is None or piece.held is None else piece.held[dim]

    cells = text.alike({rank: (stretches(one, down), stretches(one, across)) for rank, one in pieces.items()})
    tops, lefts = (
        {0, size, *(at for cell in cells for own in cell[side] for at in own)}
        for side, size in enumerate((rows, columns))
    )
    height = min(400, max(70, 42 * (len(tops) - 1), min(200, round(_WIDTH * rows / columns))))
    parts, tall, wide = [_HATCHING], height / rows, _WIDTH / columns
    for cell, ranks in cells.items():
        for (top, bottom), (left, right) in product(*cell):
            box = (_LEFT + left * wide, _TOP + top * tall, (right - left) * wide, (bottom - top) * tall)
            parts.append(_shard(box, ranks, pieces))
    for at in sorted(tops)[:: math.ceil(len(tops) / 20)] if down is not None else ():
        parts.append(f'<text x="{_LEFT - 5}" y="{_TOP + at * tall + 4:.0f}" text-anchor="end">{at}</text>')
    for at in sorted(lefts)[:: math.ceil(len(lefts) / 12)] if across is not None else ():
        parts.append(f'<text x="{_LEFT + at * wide:.0f}" y="{_TOP - 5}" text-anchor="middle">{at}</text>')
    axes = [f"dim {dim} {arrow}" for dim, arrow in ((down, "↓"), (across, "→")) if dim is not None]
    parts.append(f'<text x="{_LEFT}" y="11">{"&#8195;".join(axes)}</text>')
    return html_displays.drawing("".join(parts), _LEFT + _WIDTH + 24, _TOP + height + 10, description)


def _shard(box: tuple[float, float, float, float], ranks: list[int], pieces: Mapping[int, Piece]) -> str:
    """Ranks that hold the same part share it as slanting stripes, which no cut could be taken for."""
    x, y, width, height = box
    place = f'x="{x + 1:.1f}" y="{y + 1:.1f}" width="{max(1, width - 2):.1f}" height="{max(1, height - 2):.1f}" rx="3"'
    stripes = "".join(
        f'<rect x="{14 * index}" width="14.5" height="9" fill="{palette.colour(rank)}"/>'
        for index, rank in enumerate(ranks)
    )
    size = f'width="{14 * len(ranks)}" height="8" patternUnits="userSpaceOnUse" patternTransform="rotate(-45)"'
    fill = f"url(#r{ranks[0]})" if len(ranks) > 1 else palette.colour(ranks[0])
    parts = [
        f'<pattern id="r{ranks[0]}" {size}>{stripes}</pattern>' * (len(ranks) > 1),
        f'<rect {place} fill="{fill}"/>',
    ]
    if partial := pieces[ranks[0]].partial:
        parts.append(f'<rect {place} fill="url(#partial)"/>')
    seats = [pieces[rank].seat.split(", ") for rank in ranks]
    shared = [one for one in seats[0] if not one.isdigit() and one and all(one in seat for seat in seats)]
    detail = ", ".join(shared + ["partial"] * partial)
    choices = [" · ".join(filter(None, [text.who(ranks), detail])), text.who(ranks), text.spans(ranks)]
    if height >= 14 and (words := next((one for one in choices if 6.4 * len(one) + 10 < width), None)):
        centre, middle, length = round(x + width / 2), round(y + height / 2), round(6.4 * len(words) + 8)
        pill = f'x="{centre - length / 2}" y="{middle - 8}" width="{length}" height="16" rx="8"'
        parts.append(f'<rect {pill} fill="#000" opacity=".55"/>')
        parts.append(f'<text x="{centre}" y="{middle + 4}" text-anchor="middle" fill="white">{escape(words)}</text>')
    return "".join(parts)


def _model(name: str, by_rank: Mapping[int, Holding]) -> dict[str, str]:
    facts: dict[str, tuple[str, ...]] = {}
    count = 0
    for path in dict.fromkeys(path for one in by_rank.values() for path in one.pieces):
        pieces = {rank: one.pieces[path] for rank, one in by_rank.items() if path in one.pieces}
        first = next(iter(pieces.values()))
        only = f", only on {text.who(pieces)}" * (len(pieces) < len(by_rank))
        shapes = " or ".join(dict.fromkeys(_shape(one.shape) for one in pieces.values()))
        local = " or ".join(dict.fromkeys(_shape(one.local_shape) for one in pieces.values()))
        facts[path], count = (shapes, first.dtype, first.placement + only, local), count + math.prod(first.shape)
    folded = folding.fold(facts)
    rows = [
        ["\u2003" * depth + words, *(facts[folded[whole][0]] if whole else [""] * 4)]
        for depth, words, whole in folding.tree(list(folded))
    ]
    heading = f"`{name}`: {next(iter(by_rank.values())).kind}, with {text.count(count, 'parameter')}."
    more = [f"{len(rows) - _MOST_ROWS:,} more rows were cut."] * (len(rows) > _MOST_ROWS)
    shown = bundle([heading, *more], ["parameter", "shape", "dtype", "placement", "on a rank"], rows[:_MOST_ROWS])
    sizes = {rank: one.sizes for rank, one in by_rank.items() if one.sizes}
    most, bars = max(1, *map(sum, sizes.values())), ""
    for rank, own in sizes.items():
        shares = "".join(
            bar(size / most, palette.colour(rank) + alpha) for size, alpha in zip(own, _SIZES.values(), strict=True)
        )
        drawn = f'<div style="display:flex;flex:none;width:240px;margin-right:10px">{shares}</div>'
        bars += html_page.row([rank], f'<div style="display:flex;align-items:center">{drawn}{_sizes(own)}</div>', 62)
    lines = [line for own, ranks in text.alike(sizes).items() for line in html_page.labelled(ranks, [_sizes(own)])]
    return {
        "text/plain": "\n".join([shown["text/plain"], *lines]),
        "text/html": shown["text/html"] + html_page.standalone(bars),
    }


def _sizes(sizes: tuple[int, ...]) -> str:
    return ", ".join(f"{text.size(size)} {what}" for size, what in zip(sizes, _SIZES, strict=True))
