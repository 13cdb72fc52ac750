"""Folds the names of parts that differ only in a number: `layers.0-11.weight`."""

import re
from collections.abc import Hashable, Iterator, Mapping

from .._base import text

_NUMBER = re.compile(r"(?:^|(?<=[.\[]))(\d+)(?=[.\]]|$)")


def fold(facts: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """From each folded name to the names that it stands for. Only those with equal facts are folded."""
    rows = [(tuple(_NUMBER.split(name)), [name]) for name in facts]
    for place in reversed(range(1, max((len(pieces) for pieces, _ in rows), default=0), 2)):
        groups: dict[Hashable, list[tuple[tuple[str, ...], list[str]]]] = {}
        for pieces, names in rows:
            key = (pieces[:place], pieces[place + 1 :], len(pieces), facts[names[0]])
            groups.setdefault(key, []).append((pieces, names))
        rows = []
        for group in groups.values():
            pieces = group[0][0]
            if len(group) > 1:
                numbers = text.spans(int(one[place]) for one, _ in group).replace(" ", "")
                pieces = (*pieces[:place], numbers, *pieces[place + 1 :])
            rows.append((pieces, [name for _, names in group for name in names]))
    return {"".join(pieces): names for pieces, names in rows}


def tree(names: list[str], depth: int = 0, above: str = "") -> Iterator[tuple[int, str, str | None]]:
    """Each line's depth, its words, and its whole name unless it is a heading. Short branches take no heading."""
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
