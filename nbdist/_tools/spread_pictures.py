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
from .spread import Holding, TensorShare

_MOST_ROWS = 200
# The rectangle's width and its margins, in pixels.
_WIDTH = 520
_LEFT = 52
_TOP = 34
_CHARACTER_WIDTH = 6.4
# The entries of `Holding.sizes`, each with the alpha digits of its bar's colour.
_SIZES = {"parameters": "", "gradients": "99", "optimizer state": "44"}
_HATCHING = (
    '<pattern id="partial" width="8" height="8" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    '<rect width="2.5" height="8" fill="white" opacity=".45"/></pattern>'
)


def picture(name: str, by_rank: Mapping[int, Holding]) -> dict[str, str]:
    """Return the MIME bundle to display."""
    if any(holding.sizes for holding in by_rank.values()):
        return _model(name, by_rank)
    pieces = {rank: holding.pieces[name] for rank, holding in by_rank.items() if holding.pieces}
    if not pieces:
        kind = next(iter(by_rank.values())).kind
        raise BadOption(
            f"show draws a tensor, a model or an optimizer, and this is of type {kind}. Try %distributed compare {name}"
        )
    return _tensor(name, pieces)


def _shape(shape: tuple[int, ...]) -> str:
    return " \u00d7 ".join(map(str, shape)) or "scalar"


def _index(piece: TensorShare) -> str:
    """Describe the part that a rank holds as an index into the whole, such as `[0:4, :]`."""
    if piece.held is None or (0 in piece.local_shape and 0 not in piece.shape):
        return "nothing"
    ranges = []
    for stretches, length in zip(piece.held, piece.shape, strict=True):
        if stretches == ((0, length),):
            ranges.append(":")
        else:
            ranges.append(" and ".join(f"{start}:{stop}" for start, stop in stretches))
    return text.shorten(f"[{', '.join(ranges)}]", 80)


def _tensor(name: str, pieces: Mapping[int, TensorShare]) -> dict[str, str]:
    heading = _tensor_heading(name, pieces)
    if _copies_differ(pieces):
        return _unlike_copies(name, heading, pieces)
    facts = {rank: (piece.coordinate, _index(piece), _shape(piece.local_shape)) for rank, piece in pieces.items()}
    header = ["ranks", "place in the mesh", "holds", "shape there"]
    rows = [[text.spans(ranks), *row] for row, ranks in text.alike(facts).items()][:_MOST_ROWS]
    shown = bundle([heading], header, rows)
    held = {rank: piece for rank, piece in pieces.items() if _has_elements(piece)}
    if len({piece.shape for piece in held.values()}) == 1:
        table = html_page.table(header, rows)
        shown["text/html"] = html_page.standalone(html_page.note(heading) + _rectangle(held, heading) + table)
    return shown


def _has_elements(piece: TensorShare) -> bool:
    return piece.held is not None and 0 not in piece.local_shape


def _tensor_heading(name: str, pieces: Mapping[int, TensorShare]) -> str:
    by_rank = {rank: f"{_shape(piece.shape)} {piece.dtype}, {piece.placement}" for rank, piece in pieces.items()}
    kinds = text.alike(by_rank)
    if len(kinds) == 1:
        return f"`{name}`: {next(iter(kinds))}"
    return f"`{name}`: " + "; ".join(f"{kind} on {text.who(ranks)}" for kind, ranks in kinds.items())


def _copies_differ(pieces: Mapping[int, TensorShare]) -> bool:
    """Whether ranks that hold the same part have other values in it. Those of a partial value are meant to."""
    digests: dict[object, int | None] = {}
    for piece in pieces.values():
        if piece.held is None or piece.partial:
            continue
        if digests.setdefault(piece.held, piece.digest) != piece.digest:
            return True
    return False


def _unlike_copies(name: str, heading: str, pieces: Mapping[int, TensorShare]) -> dict[str, str]:
    """List which ranks have which version of the values, since there is no single tensor to draw."""
    groups = text.alike({rank: (_index(piece), piece.digest) for rank, piece in pieces.items()})
    rows = [
        [text.spans(ranks), index, f"version {number}"] for number, ((index, _), ranks) in enumerate(groups.items(), 1)
    ]
    remark = f"Its values differ by rank, so it is no replica. To see how, run: %distributed compare {name}"
    return bundle([heading, remark], ["ranks", "holds", "values"], rows[:_MOST_ROWS])


def _rectangle(pieces: Mapping[int, TensorShare], description: str) -> str:
    """Draw two dimensions of the tensor as a rectangle, in which each part has the colour of the ranks that hold it."""
    shape = next(iter(pieces.values())).shape
    down, across = _dimensions_to_draw(shape, pieces)
    rows = 1 if down is None else shape[down]
    columns = 1 if across is None else shape[across]

    shards = text.alike({rank: (_stretches(piece, down), _stretches(piece, across)) for rank, piece in pieces.items()})
    row_edges = {0, rows}
    column_edges = {0, columns}
    for row_stretches, column_stretches in shards:
        row_edges.update(*row_stretches)
        column_edges.update(*column_stretches)

    height = min(400, max(70, 42 * (len(row_edges) - 1), min(200, round(_WIDTH * rows / columns))))
    row_height = height / rows
    column_width = _WIDTH / columns
    parts = [_HATCHING]
    for shard, ranks in shards.items():
        for (top, bottom), (left, right) in product(*shard):
            x = _LEFT + left * column_width
            y = _TOP + top * row_height
            parts.append(_shard((x, y, (right - left) * column_width, (bottom - top) * row_height), ranks, pieces))

    axes = []
    if down is not None:
        axes.append(f"dim {down} ↓")
        for at in _ticks(row_edges, most=20):
            parts.append(f'<text x="{_LEFT - 5}" y="{_TOP + at * row_height + 4:.0f}" text-anchor="end">{at}</text>')
    if across is not None:
        axes.append(f"dim {across} →")
        for at in _ticks(column_edges, most=12):
            parts.append(f'<text x="{_LEFT + at * column_width:.0f}" y="{_TOP - 5}" text-anchor="middle">{at}</text>')
    parts.append(f'<text x="{_LEFT}" y="11">{"&#8195;".join(axes)}</text>')
    return html_displays.drawing("".join(parts), _LEFT + _WIDTH + 24, _TOP + height + 10, description)


def _dimensions_to_draw(shape: tuple[int, ...], pieces: Mapping[int, TensorShare]) -> tuple[int | None, int | None]:
    """Choose the dimensions that run down and across: those that are split, and then the first ones."""
    if not shape:
        return None, None
    if len(shape) == 1:
        return None, 0

    def is_whole(dim: int) -> bool:
        return len({piece.held[dim] for piece in pieces.values() if piece.held}) == 1

    split_first = sorted(range(len(shape)), key=is_whole)
    down, across = sorted(split_first[:2])
    return down, across


def _stretches(piece: TensorShare, dim: int | None) -> Stretches:
    if dim is None or piece.held is None:
        return ((0, 1),)
    return piece.held[dim]


def _ticks(edges: set[int], most: int) -> list[int]:
    return sorted(edges)[:: math.ceil(len(edges) / most)]


def _shard(box: tuple[float, float, float, float], ranks: list[int], pieces: Mapping[int, TensorShare]) -> str:
    """Draw one part. Ranks that hold the same part share it as stripes, which slant so as not to look like a split."""
    x, y, width, height = box
    place = f'x="{x + 1:.1f}" y="{y + 1:.1f}" width="{max(1, width - 2):.1f}" height="{max(1, height - 2):.1f}" rx="3"'
    if len(ranks) > 1:
        parts = [_stripes(ranks), f'<rect {place} fill="url(#r{ranks[0]})"/>']
    else:
        parts = [f'<rect {place} fill="{palette.colour(ranks[0])}"/>']
    if pieces[ranks[0]].partial:
        parts.append(f'<rect {place} fill="url(#partial)"/>')

    label = _shard_label(ranks, pieces, width)
    if label and height >= 14:
        centre = round(x + width / 2)
        middle = round(y + height / 2)
        length = round(_CHARACTER_WIDTH * len(label) + 8)
        pill = f'x="{centre - length / 2}" y="{middle - 8}" width="{length}" height="16" rx="8"'
        parts.append(f'<rect {pill} fill="#000" opacity=".55"/>')
        parts.append(f'<text x="{centre}" y="{middle + 4}" text-anchor="middle" fill="white">{escape(label)}</text>')
    return "".join(parts)


def _stripes(ranks: list[int]) -> str:
    stripes = "".join(
        f'<rect x="{14 * index}" width="14.5" height="9" fill="{palette.colour(rank)}"/>'
        for index, rank in enumerate(ranks)
    )
    size = f'width="{14 * len(ranks)}" height="8" patternUnits="userSpaceOnUse" patternTransform="rotate(-45)"'
    return f'<pattern id="r{ranks[0]}" {size}>{stripes}</pattern>'


def _shard_label(ranks: list[int], pieces: Mapping[int, TensorShare], width: float) -> str:
    """Return the fullest label that fits: the ranks, and then the named mesh coordinates that they all share."""
    coordinates = [pieces[rank].coordinate.split(", ") for rank in ranks]
    details = []
    for entry in coordinates[0]:
        is_named = entry != "" and not entry.isdigit()
        if is_named and all(entry in coordinate for coordinate in coordinates):
            details.append(entry)
    if pieces[ranks[0]].partial:
        details.append("partial")

    labels = [text.who(ranks), text.spans(ranks)]
    if details:
        labels.insert(0, f"{text.who(ranks)} · {', '.join(details)}")
    for label in labels:
        if _CHARACTER_WIDTH * len(label) + 10 < width:
            return label
    return ""


def _model(name: str, by_rank: Mapping[int, Holding]) -> dict[str, str]:
    """Show a table of the parameters, and below it how much memory they take on each rank."""
    facts: dict[str, tuple[str, ...]] = {}
    count = 0
    for path in dict.fromkeys(path for holding in by_rank.values() for path in holding.pieces):
        pieces = {rank: holding.pieces[path] for rank, holding in by_rank.items() if path in holding.pieces}
        first = next(iter(pieces.values()))
        placement = first.placement
        if len(pieces) < len(by_rank):
            placement += f", only on {text.who(pieces)}"
        shapes = " or ".join(dict.fromkeys(_shape(piece.shape) for piece in pieces.values()))
        local_shapes = " or ".join(dict.fromkeys(_shape(piece.local_shape) for piece in pieces.values()))
        facts[path] = (shapes, first.dtype, placement, local_shapes)
        count += math.prod(first.shape)

    folded = folding.fold(facts)
    rows = []
    for depth, words, whole_name in folding.tree(list(folded)):
        cells = facts[folded[whole_name][0]] if whole_name else ("",) * 4
        rows.append(["\u2003" * depth + words, *cells])
    notes = [f"`{name}`: {next(iter(by_rank.values())).kind}, with {text.count(count, 'parameter')}."]
    if len(rows) > _MOST_ROWS:
        notes.append(f"{len(rows) - _MOST_ROWS:,} more rows were cut.")
    shown = bundle(notes, ["parameter", "shape", "dtype", "placement", "on a rank"], rows[:_MOST_ROWS])

    sizes = {rank: holding.sizes for rank, holding in by_rank.items() if holding.sizes}
    lines = [line for own, ranks in text.alike(sizes).items() for line in html_page.labelled(ranks, [_sizes(own)])]
    return {
        "text/plain": "\n".join([shown["text/plain"], *lines]),
        "text/html": shown["text/html"] + html_page.standalone(_memory_bars(sizes)),
    }


def _memory_bars(sizes: Mapping[int, tuple[int, ...]]) -> str:
    most = max(1, *map(sum, sizes.values()))
    bars = ""
    for rank, own in sizes.items():
        shares = "".join(
            bar(size / most, palette.colour(rank) + alpha) for size, alpha in zip(own, _SIZES.values(), strict=True)
        )
        drawn = f'<div style="display:flex;flex:none;width:240px;margin-right:10px">{shares}</div>'
        bars += html_page.row([rank], f'<div style="display:flex;align-items:center">{drawn}{_sizes(own)}</div>', 62)
    return bars


def _sizes(sizes: tuple[int, ...]) -> str:
    return ", ".join(f"{text.size(size)} {what}" for size, what in zip(sizes, _SIZES, strict=True))
