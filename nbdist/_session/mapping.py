"""Runs one function over many items. A rank that is free takes the next piece."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from .._base import text
from .._base.errors import RankCrashed, RankError, TransferError, interruption
from .._environment.option_checks import whole_number
from .._output import views
from .._protocol import messages as m
from .._protocol import progress
from .._protocol.pieces import NextPiece, Piece, Result
from .._protocol.spill import Parcel
from .._serialize import pickling
from .._variables import fetch, notebook_objects
from . import map_items, requests
from .cell_runner import CellRunner
from .map_items import Items
from .requests import CellRequest
from .session import Session

_log = logging.getLogger(__name__)

_PIECE_SECONDS = 0.02  # a piece grows until it takes this long, so that cheap items share a round trip


class _Assignment(NamedTuple):
    """The piece that a rank is working on."""

    span: range
    parcel: Parcel


class Mapper:
    """One map. The ranks run one long call, in which each asks for a piece, hands in its results, and asks again.

    A piece is a span of units. A unit is one item, or one batch if there is a `batch_size`.
    """

    def __init__(self, fn: Callable[[Any], Any], items: Iterable[Any], batch_size: int | None) -> None:
        task = requests.function(fn, (), None)
        self._batch = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._items = Items(items)
        self._unit = self._batch or 1  # the items in a unit
        self._task = replace(task, args=tuple(self._items.definitions()), mapped=True)
        units = (len(self._items) + self._unit - 1) // self._unit
        self._left = deque([range(units)])  # the spans that no rank has taken
        self._held: dict[int, _Assignment] = {}  # by rank
        self._retried: set[int] = set()  # the units during which a rank has crashed
        self._finished: dict[int, list[Any]] = {}  # by the index of the first item
        self._count = 0  # of the finished items
        self._piece_size = 1  # in units
        self._failed: dict[int, range] = {}  # by rank
        self._error: Exception | None = None  # raised in the notebook, while it served a rank

    def run(self, session: Session, notes: Iterable[str] = ()) -> list[Any]:
        if not len(self._items):
            return []
        request = session.request(self._task, None, None, remember=False)
        notebook_objects.count_run()
        try:
            watched = session.watch(lambda runner: self._work(runner, request), views.defaults, notes, label="a map")
            session.attend(watched)
        except (RankError, TransferError, KeyboardInterrupt) as error:
            raise self._explained(error) from error.__cause__
        return [result for start in sorted(self._finished) for result in self._finished[start]]

    def _work(self, runner: CellRunner, request: CellRequest) -> None:
        """Run the call until no piece is left. After a crash, run it again for the pieces that were lost."""
        pool = runner.pool
        pool.listen(NextPiece, lambda rank, number, report: pool.reply(rank, number, self._serve(runner, rank, report)))
        try:
            while any(self._left) and self._error is None:
                try:
                    runner.run(request)
                except RankCrashed as crash:
                    lost = {rank: held.span for rank, held in self._held.items()}
                    if not self._can_retry(runner, lost):
                        self._failed = self._failed or lost
                        raise
                    self._put_back(runner, list(lost.values()), crash)
                    # A new rank may lack what the function needs, so the others go on alone if there are any.
                    survivors = tuple(rank for rank in request.ranks if rank not in lost)
                    if survivors:
                        request = replace(request, ranks=survivors)
                finally:
                    while self._held:
                        _, held = self._held.popitem()
                        held.parcel.discard()
        finally:
            pool.listen(NextPiece, lambda *_: None)
        if self._error is not None:
            raise TransferError(str(self._error))

    def _can_retry(self, runner: CellRunner, lost: dict[int, range]) -> bool:
        """A unit gets only one more try, since it may be what crashes the ranks."""
        if self._failed or not lost or not runner.recovery.is_usable:
            return False
        return all(self._retried.isdisjoint(span) for span in lost.values())

    def _put_back(self, runner: CellRunner, spans: list[range], crash: RankCrashed) -> None:
        cause = str(crash).partition("\n")[0]
        for span in spans:
            runner.pool.job.note(f"{self._name(span).capitalize()} ran again, since {cause}")
            self._retried.update(span)
            self._left.appendleft(span)

    def _serve(self, runner: CellRunner, rank: int, report: NextPiece) -> Piece:
        """Take a rank's results, and return its next piece. This never raises, or the rank would wait forever."""
        try:
            if rank in self._held and self._held[rank].span.start == report.start:
                self._take(rank, report)
            runner.pool.job.sink(None, progress.Progress(self._count, len(self._items)))
            while self._left and not self._left[0]:
                self._left.popleft()
            is_stopping = self._failed or self._error or runner.pool.job.interrupts
            if report.last or not self._left or is_stopping:
                return Piece(go=False)
            span = self._next_span(len(runner.pool.processes))
            parcel = pickling.dumps(self._units(span), runner.startup.spill())
            self._held[rank] = _Assignment(span, parcel)
            return Piece(go=True, parcel=parcel, start=span.start)
        except Exception as error:
            _log.debug("Rank %s could not be given its next piece of a map.", rank, exc_info=True)
            self._error = self._error or error
            return Piece(go=False)

    def _next_span(self, ranks: int) -> range:
        """Cut the next piece off what is left. Pieces shrink towards the end, so that the ranks finish together."""
        left = self._left[0]
        size = max(1, min(self._piece_size, len(left) // (2 * ranks)))
        self._left[0] = left[size:]
        return left[:size]

    def _units(self, span: range) -> tuple[list[Any], list[int] | None]:
        """Return a span's items, or else its batches with the length of each."""
        if self._batch is None:
            return self._items.singles(span.start, span.stop), None
        bounds = [(index * self._batch, min((index + 1) * self._batch, len(self._items))) for index in span]
        return [self._items.batch(*pair) for pair in bounds], [stop - start for start, stop in bounds]

    def _take(self, rank: int, report: NextPiece) -> None:
        span, parcel = self._held.pop(rank)
        parcel.discard()
        results = [_opened(rank, result) for result in report.results]
        if report.failed:
            self._failed[rank] = span[len(results) :][:1]  # the first unit that has no result
        if self._batch is not None:
            results = [result for batch in results for result in map_items.rows(batch)]
        self._finished[span.start * self._unit] = results
        self._count += len(results)
        fitting = int(len(span) * _PIECE_SECONDS / max(report.seconds, 1e-6))
        self._piece_size = max(1, min(4 * len(span), fitting))

    def _name(self, span: range) -> str:
        first = span.start * self._unit
        stop = min(span.stop * self._unit, len(self._items))
        if stop - first == 1:
            return f"item {first}"
        return f"items {first} to {stop - 1}"

    def _explained(self, error: Any) -> Any:
        """Add to the error which item failed, and the results that were finished by then."""
        if not self._failed and not self._count:
            error.item = None
            error.results = {}
            return error
        span = self._failed.get(getattr(error, "rank", -1)) or next(iter(self._failed.values()), None)
        results: dict[int, Any] = {}
        for start in sorted(self._finished):
            results.update(enumerate(self._finished[start], start))

        message = str(error)
        if span:
            message = f"map failed on {self._describe(span)}: {message}"
        message += f"\nThe error's `results` holds, by index, the {text.count(self._count, 'finished result')}."
        if results and (name := _keep_in_notebook(results)):
            message += f" To see them, run: {name}"

        if isinstance(error, KeyboardInterrupt):
            error = interruption(message)
        error.args = (message,)
        error.item = span.start * self._unit if span else None
        error.results = results
        return error

    def _describe(self, span: range) -> str:
        if self._batch is not None or len(span) > 1:
            return self._name(span)
        (item,) = self._items.singles(span.start, span.stop)
        on_one_line = " ".join(repr(item).split())
        return f"{self._name(span)} ({text.shorten(on_one_line, 100)})"


def _opened(rank: int, result: Result) -> Any:
    if isinstance(result, m.Value):
        return fetch.results({rank: result})[rank]
    return result


def _keep_in_notebook(results: dict[int, Any]) -> str | None:
    """Python keeps only the latest error, so the results get a variable of their own. Returns its name."""
    shell = get_ipython()
    if shell is None:
        return None
    name = "map_results"
    number = 1
    while name in shell.user_ns:
        number += 1
        name = f"map_results_{number}"
    shell.user_ns[name] = results
    return name
