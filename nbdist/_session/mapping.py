"""Runs one function over many items. A rank that is free takes the next piece."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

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

_PIECE_SECONDS = 0.02  # a piece grows until it takes this long, so that cheap items share a round trip


class Mapper:
    """Its spans count units, each of which is an item or a batch."""

    def __init__(self, fn: Callable[[Any], Any], items: Iterable[Any], batch_size: int | None) -> None:
        task = requests.function(fn, (), None)
        self._batch = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._items, self._unit = Items(items), self._batch or 1
        self._task = replace(task, args=tuple(self._items.definitions()), mapped=True)
        self._left = deque([range(-(-len(self._items) // self._unit))])
        self._held: dict[int, tuple[range, Parcel]] = {}
        self._retried: set[int] = set()
        self._finished: dict[int, list[Any]] = {}  # by the index of the first item
        self._count, self._appetite = 0, 1
        self._failed: dict[int, range] = {}
        self._error: Exception | None = None  # in the notebook

    def run(self, session: Session, notes: Iterable[str] = ()) -> list[Any]:
        if not len(self._items):
            return []
        request = session.request(self._task, None, None, remember=False)
        notebook_objects.count_run()
        try:
            session.attend(
                session.watch(lambda runner: self._work(runner, request), views.defaults, notes, label="a map")
            )
        except (RankError, TransferError, KeyboardInterrupt) as error:
            raise self._explained(error) from error.__cause__
        return [result for start in sorted(self._finished) for result in self._finished[start]]

    def _work(self, runner: CellRunner, request: CellRequest) -> None:
        pool = runner.pool
        pool.listen(NextPiece, lambda rank, number, report: pool.reply(rank, number, self._serve(runner, rank, report)))
        try:
            while any(self._left) and self._error is None:
                try:
                    runner.run(request)
                except RankCrashed as crash:
                    lost = {rank: span for rank, (span, _) in self._held.items()}
                    if (
                        self._failed
                        or not (lost and runner.recovery.is_usable)
                        or any(self._retried & set(one) for one in lost.values())
                    ):
                        self._failed = self._failed or lost
                        raise
                    cause = str(crash).partition("\n")[0]
                    pool.job.note(
                        *(f"{self._name(span).capitalize()} ran again, since {cause}" for span in lost.values())
                    )
                    self._retried.update(*lost.values())
                    self._left.extendleft(lost.values())
                    # A new rank may have lost what the function needs.
                    request = replace(request, ranks=tuple(r for r in request.ranks if r not in lost) or request.ranks)
                finally:
                    while self._held:
                        self._held.popitem()[1][1].discard()
        finally:
            pool.listen(NextPiece, lambda *_: None)
        if self._error is not None:
            raise TransferError(str(self._error))

    def _serve(self, runner: CellRunner, rank: int, report: NextPiece) -> Piece:
        try:
            if rank in self._held and self._held[rank][0].start == report.start:
                self._take(rank, report)
            runner.pool.job.sink(None, progress.Progress(self._count, len(self._items)))
            while self._left and not self._left[0]:
                self._left.popleft()
            if report.last or not self._left or self._failed or self._error or runner.pool.job.interrupts:
                return Piece(go=False)
            size = max(1, min(self._appetite, len(self._left[0]) // (2 * len(runner.pool.processes))))
            span, self._left[0] = self._left[0][:size], self._left[0][size:]
            self._held[rank] = span, pickling.dumps(self._units(span), runner.startup.spill())
            return Piece(True, self._held[rank][1], span.start)
        except Exception as error:  # which must not leave the ranks waiting
            self._error = self._error or error
            return Piece(go=False)

    def _units(self, span: range) -> tuple[list[Any], list[int] | None]:
        if self._batch is None:
            return self._items.singles(span.start, span.stop), None
        bounds = [(index * self._batch, min((index + 1) * self._batch, len(self._items))) for index in span]
        return [self._items.batch(*pair) for pair in bounds], [stop - start for start, stop in bounds]

    def _take(self, rank: int, report: NextPiece) -> None:
        span, parcel = self._held.pop(rank)
        parcel.discard()
        results = [_opened(rank, result) for result in report.results]
        if report.failed:
            self._failed[rank] = span[len(results) :][:1]
        if self._batch is not None:
            results = [result for batch in results for result in map_items.rows(batch)]
        self._finished[span.start * self._unit] = results
        self._count += len(results)
        self._appetite = max(1, min(4 * len(span), int(len(span) * _PIECE_SECONDS / max(report.seconds, 1e-6))))

    def _name(self, span: range) -> str:
        first, stop = span.start * self._unit, min(span.stop * self._unit, len(self._items))
        return f"item {first}" if stop - first == 1 else f"items {first} to {stop - 1}"

    def _explained(self, error: Any) -> Any:
        if not self._failed and not self._count:
            error.item, error.results = None, {}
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
