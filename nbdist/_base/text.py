"""Phrases that messages and views share."""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

_log = logging.getLogger(__name__)

T = TypeVar("T", bound=Hashable)


def spans(ranks: Iterable[int]) -> str:
    """[0, 2, 3, 4] gives "0, 2-4"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def who(ranks: Iterable[int]) -> str:
    """As in "rank 1" and "ranks 0, 2-4"."""
    listed = set(ranks)
    noun = "rank" if len(listed) == 1 else "ranks"
    return f"{noun} {spans(listed)}"


def count(number: int, noun: str) -> str:
    """As in "1 step" and "2,000 steps"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def alike(values: Mapping[int, T]) -> dict[T, list[int]]:
    """Group ranks by their value, in rank order."""
    groups: dict[T, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(values[rank], []).append(rank)
    return groups


def names(items: Iterable[str], limit: int = 8) -> str:
    listed = sorted(items)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(f"`{name}`" for name in listed[:limit]) + more


def joined(phrases: Sequence[str]) -> str:
    """As in "a, b and c"."""
    if len(phrases) == 1:
        return phrases[0]
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def duration(seconds: float) -> str:
    """As in "2.5 s", "40 s" and "1 h 5 min"."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def last_frame(line: str) -> str:
    """Of a line in which a bar has drawn itself over and over, return what it drew last."""
    return line.rstrip("\r").rpartition("\r")[2]


def shorten(text: str, limit: int) -> str:
    """Keep the head and the tail, and say how much lay between."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit:,} characters cut ...] {text[-(limit // 2) :]}"


def summary(error: BaseException) -> str:
    """As in "KeyError: 'x'"."""
    try:
        message = str(error)
    except Exception:
        _log.debug("A %s could not be turned into text.", type(error).__name__, exc_info=True)
        message = "<str() failed>"
    return f"{type(error).__name__}: {encodable(message)}" if message else type(error).__name__


def encodable(text: str) -> str:
    """Jupyter cannot send a lone surrogate, so it is spelt out."""
    return text.encode(errors="backslashreplace").decode()
