"""A comparison and a profile, each as HTML and as text."""

import math
from collections.abc import Mapping

from .._base import text
from .._output import html_page, palette
from .._output.html_page import bar
from .._output.tables import bundle
from . import compare, folding, profiles

_MOST_ROWS = 200
_RUNNING_STATISTICS = ("running_mean", "running_var", "running_mean']", "running_var']")
_MISSING = compare.Leaf(0, value="missing")


def _facts(leaves: Mapping[int, compare.Leaf]) -> tuple[tuple[tuple[int, ...], object], ...]:
    """The ranks that hold the same, and all about it that parts must share to be folded."""
    groups = text.alike({rank: leaf._replace(device="") for rank, leaf in leaves.items()})
    return tuple(
        (tuple(ranks), (leaf.shape or leaf.value, leaf.dtype, leaf.placements, bool(leaf.nans)))
        for leaf, ranks in groups.items()
    )


def comparison(by_rank: Mapping[int, Mapping[str, compare.Leaf]]) -> dict[str, str]:
    differing = compare.differing(by_rank)
    paths = list(dict.fromkeys(path for leaves in by_rank.values() for path in leaves))
    rows = []
    leaves = {path: {rank: own.get(path, _MISSING) for rank, own in by_rank.items()} for path in paths}
    facts = {path: _facts(leaves[path]) for path in [*differing, *paths]}
    for name, members in folding.fold(facts).items():
        for ranks, _ in facts[members[0]]:
            own = [leaves[path][ranks[0]] for path in members]
            leaf, devices = own[0], ", ".join(dict.fromkeys(leaves[members[0]][rank].device for rank in ranks))
            value = f"{math.hypot(*(float(one.value) for one in own)):.6g}" if leaf.shape else leaf.value
            described = [leaf.shape, leaf.dtype, devices, value, sum(one.nans for one in own) or "", leaf.placements]
            rows.append([name, text.spans(ranks), *described, "differs" if members[0] in differing else ""])
    shards = {len({own[path].shard for own in by_rank.values() if path in own}) for path in paths}
    if differing:
        path, sides = next(iter(differing.items()))
        verdict = f"The ranks differ in {len(differing)} of {text.count(len(paths), 'part')}, first at `{path}`: "
        verdict += " against ".join(map(text.who, sides)) + "."
        if any(part.endswith(_RUNNING_STATISTICS) for part in differing):
            verdict += " Batch-norm statistics normally differ, since each rank sees other batches."
            if all(part.endswith(_RUNNING_STATISTICS) for part in differing):
                verdict += " Nothing else does."
    elif len(by_rank) > 1 and shards == {len(by_rank)}:
        verdict = "Each rank holds its own shards, so there are no replicas to compare."
    else:
        sharded = any(any(leaf.shard) for leaves in by_rank.values() for leaf in leaves.values())
        verdict = f"The replicas agree in {text.count(len(paths), 'part')}."
        verdict += " Shards are not compared with each other." * sharded
    more = [f"{len(rows) - _MOST_ROWS:,} more rows were cut."] * (len(rows) > _MOST_ROWS)
    header = ["part", "ranks", "shape", "dtype", "device", "norm or value", "NaNs", "placements", ""]
    return bundle([verdict, *more], header, rows[:_MOST_ROWS])


def profile(by_rank: Mapping[int, profiles.Profile], trace: str) -> dict[str, str]:
    slowest, longest = profiles.straggler(by_rank), max(one.seconds for one in by_rank.values())
    verdict = "No rank stands out as a straggler." if slowest is None else f"Rank {slowest} is the straggler."
    bars, lines = "", []
    for rank, one in sorted(by_rank.items()):
        figures = f"{one.computing:.3f} s computing, {one.in_collectives:.3f} s in collectives"
        shares = bar(one.computing / longest, palette.colour(rank)) + bar(one.in_collectives / longest, "#b8bcc4")
        chart = f'<div style="display:flex;width:300px;margin-right:10px">{shares}</div>'
        bars += html_page.row([rank], f'<div style="display:flex;align-items:center">{chart}{figures}</div>', 62)
        lines += html_page.labelled([rank], [figures])
    rows = [
        [name, f"{1000 * spent:.2f} ms", f"{calls:.0f}"] for name, spent, calls in profiles.top_operators(by_rank, 8)
    ]
    notes = ["The top operators, for one rank on average:", trace]
    rest = bundle(notes, ["operator", "self time", "calls"], rows)
    html = html_page.standalone(html_page.note(verdict) + bars) + rest["text/html"]
    return {"text/plain": "\n".join([verdict, *lines, rest["text/plain"]]), "text/html": html}
