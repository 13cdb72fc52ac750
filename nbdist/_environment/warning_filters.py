"""The filters of `warnings`, in a form that needs no import of their categories."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

Filter = tuple[str, str, str, str, int]
_followed: list[Filter] = []
_first: list[Any] = []
_MUTE = re.compile("(?#nbdist)")


def _name(category: type) -> str:
    return vars(category).get("stands_for") or f"{category.__module__}.{category.__qualname__}"


class _ByName(type):
    def __subclasscheck__(cls, other: type) -> bool:
        return _name(cls) in map(_name, other.__mro__)


@cache
def _category(name: str) -> type:
    return _ByName(name.rpartition(".")[2], (Warning,), {"stands_for": name})


def _described(action: str, message: Any, category: Any, module: Any, line: int) -> Filter:
    whole = f"{re.escape(module)}$" if isinstance(module, str) else getattr(module, "pattern", "")
    return action, getattr(message, "pattern", ""), _name(category), whole, line


def read() -> tuple[Filter, ...]:
    return tuple([_described(*one) for one in warnings.filters if one[1] is not _MUTE])


def write(_: object, __: str, filters: tuple[Filter, ...]) -> None:
    """The rank's own come first, as they would if it had added them last. Those that it began with come last."""
    if not _followed:
        _first[:] = warnings.filters
    now = list(warnings.filters)
    own = [one for one in now if one not in _first and _described(*one) not in _followed]
    theirs = [
        (action, re.compile(text, re.I), _category(kind), re.compile(where), line)
        for action, text, kind, where, line in filters
    ]
    warnings.resetwarnings()  # which also makes `warnings` forget what it has shown
    warnings.filters.extend([*own, *theirs, *_first])  # type: ignore[attr-defined]
    _followed[:] = filters


@contextmanager
def muted() -> Iterator[None]:
    """For nbdist's own work, which must not fail where the user has made errors of warnings.

    Unlike `catch_warnings`, it keeps the filters that a library adds meanwhile, as it is imported.
    """
    filters: Any = warnings.filters
    filters.insert(0, mute := ("ignore", _MUTE, Warning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(mute)
