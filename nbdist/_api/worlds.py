"""The worlds that the magics and `launch` share, found again by their shape."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec, overload

from .._base import text
from .._environment import process_state
from .._environment.options import Options
from .._environment.placement import Placement
from .._session.requests import check_fit, function, place
from .results import Results
from .world import World

P = ParamSpec("P")

_worlds: list[World] = []
_current: World | None = None
_previous: World | None = None  # current again if its successor cannot start


class Choice(NamedTuple):
    """A world that need not exist yet, so that a bad cell can be refused before anything starts or changes."""

    options: Options
    placement: Placement
    world: World | None


def all_open() -> list[World]:
    _worlds[:] = [world for world in _worlds if not world._driver.closed]
    return list(_worlds)


def peek() -> World | None:
    failed_to_start = _current is not None and _current._driver.failed_to_start
    return next((world for world in all_open() if world is (_previous if failed_to_start else _current)), None)


def choose(given: Mapping[str, Any]) -> Choice:
    base = peek()
    options = (base._driver.options if base else Options()).updated(given)
    world = next((one for one in (base, *all_open()) if one and one._driver.options.shape() == options.shape()), None)
    where = world._driver.placement if world else place(options)
    world = world or next((one for one in all_open() if one._driver.placement == where), None)
    options = world._driver.options.updated(given) if world else replace(options, n=where.size)
    check_fit(options, where)
    return Choice(options, where, world)


def obtain(choice: Choice, *, make_current: bool) -> tuple[World, list[str]]:
    """The chosen world, whose ranks start with its first run, and what to tell the user."""
    global _current, _previous
    world, notes = choice.world, []
    if world is None:
        if others := [other._size for other in all_open() if other._driver.runner]:
            sizes = " and ".join(map(str, others))
            held = (
                f"The world of {sizes} still holds its"
                if len(others) == 1
                else f"The worlds of {sizes} still hold their"
            )
            notes.append(
                f"This is a new world. {held} variables and memory; `%distributed stop --all` ends every world."
            )
        _worlds.append(world := World._unstarted(choice.options, choice.placement))
    else:
        old, new = (process_state.read_at_import(options.env) for options in (world._driver.options, choice.options))
        if late := [name for name, _ in new.items() - old.items() if name != "OMP_NUM_THREADS"]:
            notes.append(
                f"torch may have read {text.names(late)} as it loaded. To be sure, use `%distributed restart`."
            )
        if world._driver.runner and world._driver.options.terms() != choice.options.terms():
            notes.append("The join file, the host and the elastic settings change at `%distributed restart`.")
        world._driver.options = choice.options
    if make_current and world is not _current:
        _current, _previous = world, peek()
    return world, notes


@contextmanager
def borrowed(choice: Choice) -> Iterator[World]:
    """The chosen world, with its own settings back afterwards."""
    before = choice.world and choice.world._driver.options
    world, _ = obtain(choice, make_current=False)
    try:
        yield world
    finally:
        world._driver.options = before or world._driver.options


def current() -> World:
    """The world that `%%distributed` uses. If there is none, the default one is started."""
    if (world := peek()) is None:
        world, notes = obtain(choose({}), make_current=True)
        world._start(notes)
    return world


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    n: int | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Results:
    """Call `fn(*args, **kwargs)` on `n` ranks. Their world stays warm, and is shared with the magics."""
    task = function(fn, args, kwargs)
    world, notes = obtain(choose({"n": n, **options}), make_current=False)
    return world._perform(world._request(task, None, timeout, keep=True), notes=notes).results()


@overload
def distributed(fn: Callable[P, Any], /) -> Callable[P, Results]: ...
@overload
def distributed(*, n: int | None = None, **options: Any) -> Callable[[Callable[P, Any]], Callable[P, Results]]: ...
def distributed(fn: Any = None, /, **options: Any) -> Any:
    """Decorate a function so that calling it launches it, with these options."""
    Options().updated({name: value for name, value in options.items() if name != "timeout"})

    def decorate(fn: Callable[P, Any]) -> Callable[P, Results]:
        if not callable(fn):
            raise TypeError(f"@distributed takes its options by name, as in @distributed(n={fn!r})")
        signature = inspect.signature(fn)

        @functools.wraps(fn)
        def launcher(*args: P.args, **kwargs: P.kwargs) -> Results:
            signature.bind(*args, **kwargs)
            return launch(fn, args, kwargs, **options)

        return launcher

    return decorate if fn is None else decorate(fn)
