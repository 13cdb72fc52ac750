"""The sessions that the magics and `launch` share. One is found again by its shape: the options that choose a world."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from .._base import text
from .._base.errors import BadOption
from .._environment import process_state
from .._environment.options import Effect, Options
from .._environment.placement import Placement
from .placing import check_fit, place
from .session import Session
from .world_thread import way_back

_sessions: list[Session] = []
_current: Session | None = None
_previous: Session | None = None  # it becomes current again if its successor cannot start


class Choice(NamedTuple):
    """A world that need not exist yet, so that a bad cell can be refused before anything starts or changes."""

    options: Options
    placement: Placement
    session: Session | None


def all_open() -> list[Session]:
    _sessions[:] = [session for session in _sessions if not session.closed]
    return list(_sessions)


def current() -> Session | None:
    session = _current
    if session is not None and session.failed_to_start:
        session = _previous
    return session if session in all_open() else None


def named(name: str | None) -> Session | None:
    if name is None:
        return None
    return next((session for session in all_open() if session.options.name == name), None)


def refuse_if_left(given: Mapping[str, Any]) -> None:
    """A cell that was meant for a named world must not run, unnoticed, on new ranks with the notebook's values."""
    left = _current
    if left is None or not left.left_because:
        return
    name = left.options.name
    options = left.options.updated(given)
    if options.those_that(Effect.CHOOSES) == left.options.those_that(Effect.CHOOSES):
        raise BadOption(
            f"the world {name} {left.left_because}. For new ranks, run %distributed start. {way_back(name)}"
        )


def why_none() -> str:
    if _current is not None and _current.left_because:
        return f"The world {_current.options.name} {_current.left_because}."
    return "There is no current world."


def forget_left() -> None:
    """The user has asked for other ranks than those of a world that this process has left."""
    global _current
    if _current is not None and _current.left_because:
        _current = None


def switch_to(session: Session) -> None:
    global _current, _previous
    if session not in _sessions:
        _sessions.append(session)
    if session is not _current:
        _previous = current()
        _current = session


def choose(given: Mapping[str, Any]) -> Choice:
    """Find the world that these options mean. Those that are not given are the current world's."""
    refuse_if_left(given)
    base = named(given.get("name")) or current()
    options = (base.options if base else Options()).updated(given)
    found = _with_shape(options, preferred=base)
    if found is not None:
        where = found.asked
    else:
        # Other options may still come to the same placement, such as `auto` and the device that it picks.
        where = place(options)
        found = next((session for session in all_open() if session.asked == where), None)
    if found is not None:
        options = found.options.for_same_world(given)
    else:
        options = replace(options, n=where.size)
    check_fit(options, where)
    return Choice(options, where, found)


def _with_shape(options: Options, preferred: Session | None) -> Session | None:
    shape = options.those_that(Effect.CHOOSES)
    for session in (preferred, *all_open()):
        if session is not None and session.options.those_that(Effect.CHOOSES) == shape:
            return session
    return None


def obtain(choice: Choice, *, make_current: bool) -> tuple[Session, list[str]]:
    """Return the chosen session, whose ranks start with its first run, and what to tell the user."""
    session = choice.session
    if session is None:
        notes = _notes_on_other_worlds()
        session = Session(choice.options, choice.placement)
        _sessions.append(session)
    else:
        notes = _notes_on_late_options(session, choice.options)
        session.adjust(choice.options)
    if make_current:
        switch_to(session)
    return session, notes


def _notes_on_other_worlds() -> list[str]:
    sizes = [str(other.size) for other in all_open() if other.running]
    if not sizes:
        return []
    if len(sizes) == 1:
        held = f"The world of {sizes[0]} still holds its"
    else:
        held = f"The worlds of {' and '.join(sizes)} still hold their"
    return [f"This is a new world. {held} variables and memory; `%distributed stop --all` ends every world."]


def _notes_on_late_options(session: Session, options: Options) -> list[str]:
    """Name the changed options that take effect only when ranks start."""
    notes = []
    old = process_state.read_at_import(session.options.env)
    new = process_state.read_at_import(options.env)
    late = [name for name, _ in new.items() - old.items() if name != "OMP_NUM_THREADS"]
    if late:
        notes.append(f"torch may have read {text.names(late)} as it loaded. To be sure, use `%distributed restart`.")
    if session.running and session.options.those_that(Effect.AT_START) != options.those_that(Effect.AT_START):
        notes.append("The join file, the host and the elastic settings change at `%distributed restart`.")
    return notes


@contextmanager
def borrowed(choice: Choice) -> Iterator[Session]:
    """Use the chosen session with the chosen options, and give it its own options back afterwards."""
    before = choice.session and choice.session.options
    session, _ = obtain(choice, make_current=False)
    try:
        yield session
    finally:
        session.adjust(before or session.options)
