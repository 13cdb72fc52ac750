"""Runs that go on while the caller does: `World.submit`, and `--background` cells. A later cell raises their error."""

from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from .._base.errors import Explained, interruption
from .._output import views
from .._output.notice import Notice
from .._protocol.spill import IN_MEMORY
from . import retrying, tasks
from .cell_runner import CellRunner
from .requests import CellRequest, Outcome
from .session import FinishedRun, Run, Session
from .waiting import Backlog

T = TypeVar("T")
_cells: dict[Future[Any], Session] = {}  # the background cells that are queued or running
_failures: dict[Session, BaseException] = {}  # the errors of background cells that no later cell has raised yet


class Skipped(Explained):
    """A background cell did not run, because one before it failed."""


def submit(
    session: Session,
    request: CellRequest,
    finish: Callable[[Callable[[], FinishedRun]], T],
    settings: views.Settings | None = None,
    notes: Iterable[str] = (),
    *,
    cell: bool = False,
    backlog: Backlog | None = None,
    run: Run = retrying.run,
) -> Future[T]:
    """Queue a request, and return once the ranks have the notebook's values, or at once if other work comes first.

    `finish` is called on another thread. It gets a function that waits for the run, and returns the future's value.
    `cell` is True for a `--background` cell, whose failure skips the cells behind it and is raised by a later one.
    """
    queued = session.busy
    result = Future[T]()
    request = replace(request, namespace=replace(request.namespace, quiet=0))
    if queued:  # the caller may change the arguments while this waits
        request = replace(request, packed=tasks.pack(request, IN_MEMORY))
    work = session.work_for(request, run)

    def begin(runner: CellRunner) -> Outcome:
        """This runs on the world's thread, so that no queued cell can start before a failure is noted."""
        if not result.set_running_or_notify_cancel():
            raise interruption("cancelled before it began.")
        if cell:
            skip_after_failure(session)
        try:
            return work(runner)
        except Explained as error:  # an interrupt or a stop is not noted, since the user knows of it
            if cell:
                _failures[session] = error
            raise

    def settle(outcome: Callable[[], Outcome]) -> None:
        try:
            result.set_result(finish(lambda: FinishedRun(outcome(), watched.transcript)))
        except BaseException as error:
            if not result.cancelled():
                result.set_exception(error)

    watched = session.watch(begin, settings, notes, attended=False, label=request.label, backlog=backlog)
    watched.detach(settle, until_begun=not queued)
    if cell:
        _cells[result] = session
        result.add_done_callback(_cells.pop)
    return result


def skip_after_failure(session: Session) -> None:
    """Call this on the world's thread, as a cell's turn comes."""
    if session in _failures:
        raise Skipped("this cell did not run, because an earlier one failed.")


def wait(session: Session | None = None, advice: str = "") -> None:
    """Wait for one session's background cells, or for all, and raise the error of any that fails.

    An interrupt ends the wait, and leaves the cells running. `advice` is shown meanwhile.
    """
    notice = Notice()
    try:
        while awaited := running(session):
            raise_failure()
            label = next(iter(awaited.values())).ahead() or "a cell"
            notice.say(f"{label}, which runs in the background", advice)
            futures.wait(list(running()), 0.15, futures.FIRST_COMPLETED)
    except KeyboardInterrupt:
        raise interruption("stopped waiting. To stop the background cell too, run `%distributed interrupt`.") from None
    finally:
        notice.say(None)
    raise_failure()


def running(session: Session | None = None) -> dict[Future[Any], Session]:
    """Return the unfinished background cells of one session, or of all."""
    unfinished = {}
    for future, owner in _cells.copy().items():  # a copy, since other threads remove the finished ones
        if session in (None, owner) and not future.done():
            unfinished[future] = owner
    return unfinished


def interrupt(session: Session | None = None) -> int:
    cells = running(session)
    for owner in set(cells.values()):
        owner.interrupt()
    return len(cells)


def raise_failure() -> None:
    """Raise the error of a background cell that has failed, once the cells behind it in its world have been skipped."""
    failed = list(_failures)
    if failed:
        session = failed[0]
        futures.wait(running(session))
        raise _failures.pop(session).with_traceback(None)
