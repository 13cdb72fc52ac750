"""Requests that only read the ranks' variables. While a background cell runs, they are answered at its next pause."""

from collections.abc import Callable
from typing import Any, TypeVar

from .._base.errors import RankCrashed, RankError, TransferError
from .._output import tables
from .._output.transcript import Transcript
from .._output.widget_mirror import WidgetMirror
from .._pool.pool import Died, successes
from .._protocol import inspections
from .._protocol import messages as m
from .._snapshots import inventory
from .._variables import fetch
from . import background, requests
from .cell_runner import CellRunner
from .requests import CellRequest, Outcome
from .session import FinishedRun, Session

T = TypeVar("T")


def _look(session: Session, paused: Callable[[CellRunner], T], idle: Callable[[], T]) -> T:
    """Call `paused` at the next pause of a background cell. If none runs, or it ends first, call `idle`."""
    if not background.running(session):
        return idle()

    def look(runner: CellRunner, where: str) -> tuple[T, str]:
        return paused(runner), f"Taken while {runner.pool.job.label} runs, {where}."

    inspection = session.inspection(look)
    try:
        background.wait(session, until=inspection)
    finally:
        inspection.cancel()
    if inspection.cancelled():
        return idle()
    try:
        found, note = inspection.result()
    except Died:
        raise RankCrashed("a rank died meanwhile. For the rest, run `%distributed wait`.") from None
    tables.say([note])
    return found


def pull(session: Session, request: CellRequest) -> FinishedRun:
    """Carry out a request that only pulls, and has no code of its own."""

    def paused(runner: CellRunner) -> FinishedRun:
        try:
            pulled = fetch.variables(runner.pool, request.transfers.pull, request.transfers.pull_from)
        except fetch.Missing as missing:
            raise TransferError(f"rank {missing.rank} has no variable `{missing.name}` so far.") from None
        no_output = Transcript(WidgetMirror(lambda *_: None))
        return FinishedRun(Outcome(runner.ledger.source, pulled=pulled), no_output)

    return _look(session, paused, lambda: session.perform(request))


def summaries(session: Session, verb: str, expression: str) -> dict[int, Any]:
    def paused(runner: CellRunner) -> dict[int, Any]:
        answers = runner.pool.ask(dict.fromkeys(runner.pool.alive(), inspections.Summarise(verb, expression)))
        for rank, answer in answers.items():
            if isinstance(answer, m.Failure):
                raise RankError(f"rank {rank} raised {answer.kind}: {answer.message}", rank)
        return successes(answers)

    def idle() -> dict[int, Any]:
        # The expression gets a line of its own, so that a traceback quotes nothing else.
        source = f"get_ipython().summarise({verb!r}, (\n{expression}\n), {expression!r})"
        code = requests.tool(source, verb)
        return session.perform(session.request(code, None, None, keep=True, remember=False)).outcome.values

    return _look(session, paused, idle)


def who(session: Session) -> tuple[list[str], list[list[object]]]:
    return _look(session, lambda runner: inventory.take(runner.pool, runner.ledger, runner.snapshotter), session.who)
