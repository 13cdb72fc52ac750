"""A comparison and a profile, each as HTML and as text."""

from collections.abc import Mapping

from .._base import text
from .._output import html_page, palette
from .._output.tables import bar, bundle
from . import compare, profiles

_MOST_ROWS = 200


def comparison(by_rank: Mapping[int, Mapping[str, compare.Leaf]]) -> dict[str, str]:
    differing = compare.differing(by_rank)
    paths = list(dict.fromkeys(path for leaves in by_rank.values() for path in leaves))
    rows = []
    for path in [*differing, *(path for path in paths if path not in differing)]:
        leaves = {rank: own.get(path, compare.Leaf(0, value="missing")) for rank, own in by_rank.items()}
        for leaf, ranks in text.alike({rank: leaf._replace(device="") for rank, leaf in leaves.items()}).items():
            devices = ", ".join(dict.fromkeys(leaves[rank].device for rank in ranks))
            facts = [leaf.shape, leaf.dtype, devices, leaf.value, leaf.nans or "", leaf.placements]
            rows.append([path, text.spans(ranks), *facts, "differs" if path in differing else ""])
    shards = {len({own[path].shard for own in by_rank.values() if path in own}) for path in paths}
    if differing:
        path, sides = next(iter(differing.items()))
        verdict = f"The ranks differ in {len(differing)} of {text.count(len(paths), 'part')}, first at `{path}`: "
        verdict += " against ".join(map(text.who, sides)) + "."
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
