"""Work that is done at a running cell's next pause: `--now`, `compare`, `show`, `who` and a pull."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from .._output import views
from .._snapshots import inventory
from . import background, requests
from .cell_runner import CellRunner
from .requests import CellRequest, Outcome
from .session import FinishedRun, Session
from .steering import PausedJob
from .waiting import Watched

T = TypeVar("T")


def perform(
    session: Session, request: CellRequest, settings: views.Settings | None = None, notes: Iterable[str] = ()
) -> FinishedRun:
    """Run the request in a pause of the running cell. If none runs, or it ends first, it is a cell like any other."""
    watched = watch(session, request, settings, notes)
    return FinishedRun(_attend(session, watched), watched.transcript)


def watch(
    session: Session, request: CellRequest, settings: views.Settings | None, notes: Iterable[str] = ()
) -> Watched[Outcome]:
    request = replace(request, namespace=replace(request.namespace, quiet=0))
    ahead = session.ahead()
    ordinary = session.work_for(request)

    def in_pause(job: PausedJob) -> Outcome:
        try:
            return job.run(request)
        finally:
            request.namespace.values.clear()  # or an error's traceback would keep the notebook's values alive
            session.history.left_out += job.left_out

    def afterwards(runner: CellRunner) -> Outcome:
        if ahead is not None and not request.only_looks:
            runner.pool.job.note(f"{ahead} ended before it came to a pause, so this cell runs after it.")
        return ordinary(runner)

    return session.watch(_unless_failed(session, afterwards), settings, notes, label=request.label, in_pause=in_pause)


def look(session: Session, request: CellRequest) -> FinishedRun:
    """Carry out a request that only reads. It waits for a call of `submit`, but not for a background cell."""
    if background.running(session):
        return perform(session, request)
    return session.perform(request)


def summaries(session: Session, verb: str, expression: str) -> dict[int, Any]:
    # The expression gets a line of its own, so that a traceback quotes nothing else.
    source = f"get_ipython().summarise({verb!r}, (\n{expression}\n), {expression!r})"
    code = requests.tool(source, verb)
    return look(session, session.request(code, None, None, keep=True, remember=False)).outcome.values


def who(session: Session) -> tuple[list[str], list[list[object]]]:
    def in_pause(job: PausedJob) -> tuple[list[str], list[list[object]]]:
        runner = job.runner
        notes, rows = inventory.take(runner.pool, runner.ledger, runner.snapshotter)
        return [f"Taken {job.where}.", *notes], rows

    found = None
    if background.running(session):
        found = _attend(session, session.watch(_unless_failed(session, lambda _: None), None, (), in_pause=in_pause))
    return found or session.who()


def _unless_failed(session: Session, work: Callable[[CellRunner], T]) -> Callable[[CellRunner], T]:
    def guarded(runner: CellRunner) -> T:
        background.skip_after_failure(session)
        return work(runner)

    return guarded


def _attend(session: Session, watched: Watched[T]) -> T:
    """If the cell that was to pause has failed, raise its error."""
    try:
        return session.attend(watched)
    except background.Skipped as error:
        skipped = error
    background.raise_failure()
    raise skipped
