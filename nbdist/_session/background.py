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
from . import tasks
from .cell_runner import CellRunner
from .requests import CellRequest, Outcome
from .session import Run, Session

T = TypeVar("T")
_cells: dict[Future[Any], Session] = {}
_failures: dict[Session, BaseException] = {}  # not raised yet


class Skipped(Explained):
    pass


def submit(
    session: Session,
    request: CellRequest,
    finish: Callable[[Callable[[], Run]], T],
    settings: views.Settings | None = None,
    notes: Iterable[str] = (),
    *,
    cell: bool = False,
) -> Future[T]:
    """Return once the ranks have the notebook's values, or at once if other work comes first.

    `finish` gets a function that waits for the run, and makes the future's value.
    """
    queued, result = session.busy, Future[T]()
    request = replace(request, namespace=replace(request.namespace, quiet=0))
    if queued:  # the caller may change the arguments while this waits
        request = replace(request, packed=tasks.pack(request, IN_MEMORY))
    work = session.work_for(request)

    def begin(runner: CellRunner) -> Outcome:  # on the world's thread, so no queued cell slips past a failure
        if not result.set_running_or_notify_cancel():
            raise interruption("cancelled before it began.")
        if cell and session in _failures:
            raise Skipped("this cell did not run, because an earlier one failed.")
        try:
            return work(runner)
        except Explained as error:  # who interrupts a cell, or stops its ranks, knows that it failed
            if cell:
                _failures[session] = error
            raise

    def settle(outcome: Callable[[], Outcome]) -> None:
        try:
            result.set_result(finish(lambda: Run(outcome(), watched.transcript)))
        except BaseException as error:
            if not result.cancelled():
                result.set_exception(error)

    watched = session.watch(begin, settings, notes, attended=False, label=request.label)
    watched.detach(settle, until_begun=not queued)
    if cell:
        _cells[result] = session
        result.add_done_callback(_cells.pop)
    return result


def wait(session: Session | None = None, until: Future[Any] | None = None) -> None:
    """For one session's cells, or for all, but only until any has failed. An interrupt leaves them running."""
    notice = Notice()
    try:
        while (awaited := running(session)) and not (until and until.done()):
            raise_failure()
            label = next(iter(awaited.values())).ahead() or "a cell"
            pause = "the next optimizer step or `nbdist.report` of " * bool(until)
            notice.say(f"{pause}{label}, which runs in the background")
            futures.wait([*running(), *filter(None, [until])], 0.15, futures.FIRST_COMPLETED)
    except KeyboardInterrupt:
        raise interruption("stopped waiting. To stop the background cell too, run `%distributed interrupt`.") from None
    finally:
        notice.say(None)
    if not (until and until.done()):
        raise_failure()


def running(session: Session | None = None) -> dict[Future[Any], Session]:
    return {future: owner for future, owner in _cells.copy().items() if session in (None, owner) and not future.done()}


def interrupt(session: Session | None = None) -> int:
    cells = running(session)
    for owner in set(cells.values()):
        owner.interrupt()
    return len(cells)


def raise_failure() -> None:
    """Only once the cells behind it have been skipped. Other worlds' cells run on."""
    for session in list(_failures)[:1]:
        futures.wait(running(session))
        raise _failures.pop(session).with_traceback(None)
