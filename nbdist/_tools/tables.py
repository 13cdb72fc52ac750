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
    """Group the ranks that hold the same leaf, each group with the facts that parts must share to be folded."""
    groups = text.alike({rank: leaf._replace(device="") for rank, leaf in leaves.items()})
    return tuple(
        (tuple(ranks), (leaf.shape or leaf.value, leaf.dtype, leaf.placements, bool(leaf.nans)))
        for leaf, ranks in groups.items()
    )


def comparison(by_rank: Mapping[int, Mapping[str, compare.Leaf]]) -> dict[str, str]:
    """Return the MIME bundle for `%distributed compare`. The parts that differ come first."""
    differing = compare.differing(by_rank)
    paths = list(dict.fromkeys(path for leaves in by_rank.values() for path in leaves))
    leaves = {path: {rank: own.get(path, _MISSING) for rank, own in by_rank.items()} for path in paths}
    facts = {path: _facts(leaves[path]) for path in [*differing, *paths]}
    rows = []
    for name, members in folding.fold(facts).items():
        first = members[0]
        remark = "differs" if first in differing else ""
        for ranks, _ in facts[first]:
            folded = [leaves[path][ranks[0]] for path in members]
            devices = ", ".join(dict.fromkeys(leaves[first][rank].device for rank in ranks))
            rows.append([name, text.spans(ranks), *_columns(folded, devices), remark])

    notes = [_difference(differing, paths) if differing else _agreement(by_rank, paths)]
    if len(rows) > _MOST_ROWS:
        notes.append(f"{len(rows) - _MOST_ROWS:,} more rows were cut.")
    header = ["part", "ranks", "shape", "dtype", "device", "norm or value", "NaNs", "placements", ""]
    return bundle(notes, header, rows[:_MOST_ROWS])


def _columns(folded: list[compare.Leaf], devices: str) -> list[object]:
    """Describe the leaves that share a row. Their norms combine into the norm of them all."""
    first = folded[0]
    value = first.value
    if first.shape:
        value = f"{math.hypot(*(float(leaf.value) for leaf in folded)):.6g}"
    nans = sum(leaf.nans for leaf in folded)
    return [first.shape, first.dtype, devices, value, nans or "", first.placements]


def _difference(differing: Mapping[str, list[list[int]]], paths: list[str]) -> str:
    path, sides = next(iter(differing.items()))
    verdict = f"The ranks differ in {len(differing)} of {text.count(len(paths), 'part')}, first at `{path}`: "
    verdict += " against ".join(map(text.who, sides)) + "."
    if any(part.endswith(_RUNNING_STATISTICS) for part in differing):
        verdict += " Batch-norm statistics normally differ, since each rank sees other batches."
        if all(part.endswith(_RUNNING_STATISTICS) for part in differing):
            verdict += " Nothing else does."
    return verdict


def _agreement(by_rank: Mapping[int, Mapping[str, compare.Leaf]], paths: list[str]) -> str:
    shard_counts = set()
    for path in paths:
        shards = {leaves[path].shard for leaves in by_rank.values() if path in leaves}
        shard_counts.add(len(shards))
    if len(by_rank) > 1 and shard_counts == {len(by_rank)}:
        return "Each rank holds its own shards, so there are no replicas to compare."
    verdict = f"The replicas agree in {text.count(len(paths), 'part')}."
    if any(any(leaf.shard) for leaves in by_rank.values() for leaf in leaves.values()):
        verdict += " Shards are not compared with each other."
    return verdict


def profile(by_rank: Mapping[int, profiles.Profile], trace: str) -> dict[str, str]:
    """Return the MIME bundle for `--profile`. `trace` is the sentence that tells where the trace was written."""
    slowest = profiles.straggler(by_rank)
    longest = max(times.seconds for times in by_rank.values())
    verdict = "No rank stands out as a straggler." if slowest is None else f"Rank {slowest} is the straggler."
    bars = ""
    lines = []
    for rank, times in sorted(by_rank.items()):
        figures = f"{times.computing:.3f} s computing, {times.in_collectives:.3f} s in collectives"
        shares = bar(times.computing / longest, palette.colour(rank)) + bar(times.in_collectives / longest, "#b8bcc4")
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
