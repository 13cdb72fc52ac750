"""Folds the names of parts that differ only in a number: `layers.0-11.weight`."""

import re
from collections.abc import Hashable, Iterator, Mapping

from .._base import text

_NUMBER = re.compile(r"(?:^|(?<=[.\[]))(\d+)(?=[.\]]|$)")


def fold(facts: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Map each folded name to the names that it stands for. Only names with equal facts are folded.

    A name is split into pieces, of which every second one is a number. The numbers are folded one position at a time,
    from the last to the first.
    """
    rows = [(tuple(_NUMBER.split(name)), [name]) for name in facts]
    most_pieces = max((len(pieces) for pieces, _ in rows), default=0)
    for place in reversed(range(1, most_pieces, 2)):
        groups: dict[Hashable, list[tuple[tuple[str, ...], list[str]]]] = {}
        for pieces, names in rows:
            key = (pieces[:place], pieces[place + 1 :], len(pieces), facts[names[0]])
            groups.setdefault(key, []).append((pieces, names))
        rows = []
        for group in groups.values():
            pieces = group[0][0]
            if len(group) > 1:
                numbers = text.spans(int(member[place]) for member, _ in group).replace(" ", "")
                pieces = (*pieces[:place], numbers, *pieces[place + 1 :])
            rows.append((pieces, [name for _, names in group for name in names]))
    return {"".join(pieces): names for pieces, names in rows}


def tree(names: list[str], depth: int = 0, above: str = "") -> Iterator[tuple[int, str, str | None]]:
    """Lay out dotted names as a tree, with a heading for the prefix that three or more of them share.

    Yield each line's depth, its text, and the whole name, which is None for a heading.
    """
    branches: dict[str, list[str]] = {}
    for name in names:
        branches.setdefault(name.partition(".")[0], []).append(name)
    for branch in branches.values():
        columns = zip(*(name.split(".")[:-1] for name in branch), strict=False)
        heading = ""
        for column in columns:
            if len(set(column)) > 1:
                break
            heading += f"{column[0]}."
        if len(branch) <= 2 or not heading:
            yield from ((depth, name, above + name) for name in branch)
        else:
            yield depth, heading[:-1], None
            yield from tree([name.removeprefix(heading) for name in branch], depth + 1, above + heading)
