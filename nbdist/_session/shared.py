"""The sessions that the magics and `launch` share, found again by their shape."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from .._base import text
from .._environment import process_state
from .._environment.options import Effect, Options
from .._environment.placement import Placement
from .placing import check_fit, place
from .session import Session

_sessions: list[Session] = []
_current: Session | None = None
_previous: Session | None = None  # current again if its successor cannot start


class Choice(NamedTuple):
    """A world that need not exist yet, so that a bad cell can be refused before anything starts or changes."""

    options: Options
    placement: Placement
    session: Session | None


def all_open() -> list[Session]:
    _sessions[:] = [session for session in _sessions if not session.closed]
    return list(_sessions)


def current() -> Session | None:
    session = _previous if _current and _current.failed_to_start else _current
    return session if session in all_open() else None


def choose(given: Mapping[str, Any]) -> Choice:
    base = current()
    options = (base.options if base else Options()).updated(given)
    shape = options.those_that(Effect.CHOOSES)
    found = next((one for one in (base, *all_open()) if one and one.options.those_that(Effect.CHOOSES) == shape), None)
    where = found.asked if found else place(options)
    found = found or next((one for one in all_open() if one.asked == where), None)
    options = found.options.updated(given) if found else replace(options, n=where.size)
    check_fit(options, where)
    return Choice(options, where, found)


def obtain(choice: Choice, *, make_current: bool) -> tuple[Session, list[str]]:
    """The chosen session, whose ranks start with its first run, and what to tell the user."""
    global _current, _previous
    session, notes = choice.session, []
    if session is None:
        if sizes := [str(other.size) for other in all_open() if other.running]:
            held = "The world of {} still holds its" if len(sizes) == 1 else "The worlds of {} still hold their"
            then = "variables and memory; `%distributed stop --all` ends every world."
            notes.append(f"This is a new world. {held.format(' and '.join(sizes))} {then}")
        _sessions.append(session := Session(choice.options, choice.placement))
    else:
        old, new = (process_state.read_at_import(options.env) for options in (session.options, choice.options))
        if late := [name for name, _ in new.items() - old.items() if name != "OMP_NUM_THREADS"]:
            notes.append(
                f"torch may have read {text.names(late)} as it loaded. To be sure, use `%distributed restart`."
            )
        if session.running and session.options.those_that(Effect.AT_START) != choice.options.those_that(
            Effect.AT_START
        ):
            notes.append("The join file, the host and the elastic settings change at `%distributed restart`.")
        session.adjust(choice.options)
    if make_current and session is not _current:
        _current, _previous = session, current()
    return session, notes


@contextmanager
def borrowed(choice: Choice) -> Iterator[Session]:
    """The chosen session, with its own options back afterwards."""
    before = choice.session and choice.session.options
    session, _ = obtain(choice, make_current=False)
    try:
        yield session
    finally:
        session.adjust(before or session.options)
