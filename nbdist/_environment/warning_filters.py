"""The filters of `warnings`, in a form that needs no import of their categories."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

Filter = tuple[str, str, str, str, int]  # action, message, category, module and line
_followed: list[Filter] = []  # on a rank, the filters that it last got from the notebook
_first: list[Any] = []  # on a rank, the filters that it had before it got any
_MUTE = re.compile("(?#nbdist)")  # It matches every message, and marks the filter that `muted` adds.


def _name(category: type) -> str:
    return vars(category).get("stands_for") or f"{category.__module__}.{category.__qualname__}"


class _ByName(type):
    """The metaclass of stand-ins for categories. A stand-in matches by name, so the real class is never imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _name(cls) in map(_name, other.__mro__)


@cache
def _category(name: str) -> type:
    return _ByName(name.rpartition(".")[2], (Warning,), {"stands_for": name})


def _described(action: str, message: Any, category: Any, module: Any, line: int) -> Filter:
    whole = f"{re.escape(module)}$" if isinstance(module, str) else getattr(module, "pattern", "")
    return action, getattr(message, "pattern", ""), _name(category), whole, line


def read() -> tuple[Filter, ...]:
    return tuple([_described(*entry) for entry in warnings.filters if entry[1] is not _MUTE])


def write(_: object, __: str, filters: tuple[Filter, ...]) -> None:
    """Install the notebook's filters behind those that the rank has added, and ahead of those that it began with."""
    if not _followed:
        _first[:] = warnings.filters
    added = [entry for entry in list(warnings.filters) if entry not in _first]
    own = [entry for entry in added if _described(*entry) not in _followed]
    theirs = [
        (action, re.compile(text, re.I), _category(kind), re.compile(where), line)
        for action, text, kind, where, line in filters
    ]
    warnings.resetwarnings()  # This also makes `warnings` forget what it has shown.
    warnings.filters.extend([*own, *theirs, *_first])  # type: ignore[attr-defined]
    _followed[:] = filters


@contextmanager
def muted() -> Iterator[None]:
    """Ignore warnings during nbdist's own work, which must not fail where the user has made errors of them.

    Unlike `catch_warnings`, it keeps the filters that a library adds meanwhile, as it is imported.
    """
    filters: Any = warnings.filters
    mute = ("ignore", _MUTE, Warning, None, 0)
    filters.insert(0, mute)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(mute)
