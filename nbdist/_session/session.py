"""The engine under `World` and the magics: one world's ranks, from their start to their end."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from .._base import text
from .._base.errors import BadOption, RankCrashed, RankError
from .._environment.option_checks import rank_list, seconds
from .._environment.options import Options
from .._environment.placement import Placement
from .._output import views
from .._output.transcript import Transcript
from .._output.widget_mirror import WidgetMirror
from .._protocol import messages as m
from .._variables import notebook_objects
from .._variables.notebook_objects import Namespace
from . import status
from .cell_runner import CellRunner
from .requests import CellRequest, Code, Function, Outcome, Values
from .waiting import Watched
from .world_thread import WorldThread

T = TypeVar("T")
Ranks = int | Iterable[int] | None
_CONSULTED = 8  # ranks that the editor asks


class Run(NamedTuple):
    """A finished run, before the caller has decided what to keep of it."""

    outcome: Outcome
    transcript: Transcript


class Session:
    """Its ranks start with the first work that needs them, and end when it is closed or dropped."""

    def __init__(self, options: Options, asked: Placement) -> None:
        self.asked, self.size = asked, asked.size
        self.failed_to_start = False
        self.failed_rank: int | None = None
        self.history: list[CellRequest] = []  # the cells that succeeded on these ranks
        self._widgets = WidgetMirror(lambda rank, comm: thread.tell(rank, m.ToWidget(comm)))
        self._thread = thread = WorldThread(asked, options, self._widgets.hear)
        weakref.finalize(self, thread.close_soon).atexit = False

    @property
    def options(self) -> Options:
        return self._thread.options

    @property
    def placement(self) -> Placement:
        """With the hardware that a cluster turned out to have."""
        return self._thread.placement

    @property
    def closed(self) -> bool:
        return self._thread.closed

    @property
    def running(self) -> bool:
        return self._thread.runner is not None and not self.closed

    @property
    def busy(self) -> bool:
        return self._thread.busy

    def adjust(self, options: Options) -> None:
        self._thread.adjust(options)

    def start(self, notes: Iterable[str] = ()) -> None:
        self._attend(self.watch(lambda runner: None, None, notes))

    def start_or_close(self, notes: Iterable[str] = ()) -> None:
        try:
            self.start(notes)
        except BaseException:
            self.close()
            raise

    def request(self, task: Code | Function | Values, ranks: Ranks, timeout: float | None, **more: Any) -> CellRequest:
        limit = None if timeout is None else seconds("the timeout", timeout)
        return CellRequest(task, rank_list(ranks, self.size), timeout=limit, **more)

    def perform(self, request: CellRequest, settings: views.Settings | None = None, notes: Iterable[str] = ()) -> Run:
        watched = self.watch(self.work_for(request), settings, notes)
        return Run(self._attend(watched), watched.transcript)

    def work_for(self, request: CellRequest) -> Callable[[CellRunner], Outcome]:
        notebook_objects.count_run()

        def work(runner: CellRunner) -> Outcome:
            try:
                outcome = runner.run(request)
            except RankError as error:
                self.failed_rank = error.rank
                raise
            finally:
                request.namespace.values.clear()  # an error's traceback holds the request
            if request.remember and isinstance(request.task, Code) and request.task.python.strip():
                self.history.append(
                    replace(request, namespace=Namespace(), keep=False, pull=(), timeout=None, profile=False)
                )
            return outcome

        return work

    def watch(
        self,
        work: Callable[[CellRunner], T],
        settings: views.Settings | None,
        notes: Iterable[str],
        attended: bool = True,
    ) -> Watched[T]:
        return Watched(self._thread, self._widgets, work, settings or views.defaults, notes, attended)

    def _attend(self, watched: Watched[T]) -> T:
        try:
            return watched.attend()
        except (RankCrashed, BadOption):
            if not self._thread.has_run:  # or its options would make every later cell fail too
                self.failed_to_start = True
                self.close()
            raise

    def interrupt(self) -> None:
        self._thread.interrupt()

    def restart(self) -> None:
        self.history = []
        self._thread.abandon()
        self.start()

    def replay(self) -> None:
        history = self.history
        self.restart()
        try:
            for request in history:
                self.perform(replace(request, namespace=Namespace.capture()))
        finally:
            self.history = history  # after a failure, it can be tried again

    def close(self) -> None:
        self._thread.close()

    def status(self) -> tuple[status.RankStatus, ...]:
        return self._ask(status.of)

    def stacks(self) -> str:
        return self._ask(status.stacks)

    def log(self, rank: int) -> str:
        return self._ask(lambda runner: runner.pool.logs.read(rank))

    def _ask(self, question: Callable[[CellRunner], T]) -> T:
        if self._thread.runner is None:
            self.start()
        return self._thread.aside(question).result()

    def consult(self, request: m.Control[T], seconds: float) -> list[T]:
        """The first ranks' answers, of those that come in time. Raises if the ranks are not running."""
        asked = self._thread.aside(
            lambda it: it.pool.consult(dict.fromkeys(it.pool.alive()[:_CONSULTED], request), seconds)
        )
        return list(asked.result(2 * seconds).values())

    def holds(self, name: str) -> bool:
        """Whether some rank has assigned the name, and lives."""
        return (runner := self._thread.runner) is not None and runner.ledger.is_held(name)

    def take_stale(self, names: Iterable[str]) -> set[str]:
        runner = self._thread.runner
        return runner.ledger.take_stale(names, notebook_objects.assignments) if runner and not self.busy else set()

    def describe(self) -> str:
        where = self.placement
        parts = [text.count(where.size, "rank")]
        if where.reason:  # a cluster's hardware is known only once its nodes have joined
            parts.append(f"on {where.device} with {where.backend} ({where.reason})")
        if where.launcher != "local":
            parts += [f"through {where.launcher}", *([f"on {text.count(where.nodes, 'node')}"] if where.nodes else [])]
        return " ".join(parts) + (", closed" if self.closed else "")
