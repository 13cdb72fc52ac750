"""The engine under `World` and the magics: one world's ranks, from their start to their end."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from .._base import text
from .._base.errors import BadOption, RankCrashed, RankError
from .._environment.option_checks import rank_list, seconds, whole_number
from .._environment.options import Options
from .._environment.placement import Placement
from .._output import views
from .._output.transcript import Transcript
from .._output.widget_mirror import WidgetMirror
from .._pool.job import Job
from .._protocol import messages as m
from .._protocol.course import Course
from .._snapshots import leftovers
from .._variables import notebook_objects
from .._variables.notebook_objects import Namespace
from .._variables.trail import Trail
from . import resuming, retrying, state, status
from .cell_history import CellHistory
from .cell_runner import CellRunner
from .handover import Takeover
from .requests import CellRequest, Code, Function, Outcome, Values
from .steering import PausedJob
from .waiting import Backlog, Watched
from .world_thread import WorldThread

T = TypeVar("T")
Ranks = int | Iterable[int] | None
Run = Callable[[CellRunner, CellRequest], Outcome]
_CONSULTED = 8  # ranks that the editor asks


class FinishedRun(NamedTuple):
    """A finished run, before the caller has decided what to keep of it."""

    outcome: Outcome
    transcript: Transcript


class Session:
    """Its ranks start with the first work that needs them, and end when it is closed or dropped."""

    def __init__(self, options: Options, asked: Placement, takeover: Takeover | None = None) -> None:
        self.failed_to_start = False
        self.failed_rank: int | None = None
        self.history = CellHistory()
        self.saved_folders: set[str] = set()  # that these ranks were saved to, or loaded from
        self.has_reviewed_leftovers = takeover is not None
        self._cut_short_view: tuple[int, Callable[[], bytes]] | None = None  # a cell, and its job's `backlog`
        self._open(options, asked, takeover)

    def _open(self, options: Options, asked: Placement, takeover: Takeover | None = None) -> None:
        self.asked = asked
        self.size = asked.size
        # The callbacks hold the thread and not the session, so that dropping the session ends its ranks.
        self._widgets = WidgetMirror(lambda rank, comm: thread.tell(rank, m.ToWidget(comm)))
        if takeover is not None and takeover.attachment.view is not None:
            self._widgets.adopt(takeover.attachment.view.widgets)
        self._thread = thread = WorldThread(asked, options, self._widgets, takeover)
        weakref.finalize(self, thread.let_go).atexit = False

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

    @property
    def left_because(self) -> str:
        """Once this process is no longer in charge of a named world, this completes "The world NAME ..."."""
        return self._thread.left_because

    def adjust(self, options: Options) -> None:
        self._thread.adjust(options)

    def start(self, notes: Iterable[str] = ()) -> None:
        self.attend(self.watch(lambda runner: None, None, notes))

    def start_or_close(self, notes: Iterable[str] = ()) -> None:
        try:
            self.start(notes)
        except BaseException:
            self.close()
            raise

    def request(
        self,
        task: Code | Function | Values,
        ranks: Ranks,
        timeout: float | None,
        *,
        retry: int = 0,
        wishes: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> CellRequest:
        """Check the ranks, the timeout and the retries. `more` are fields of `CellRequest`, `RunFlags` or `Transfers`.

        `wishes` are kept with the cell for whoever resumes it or attaches to it.
        """
        limit = None if timeout is None else seconds("the timeout", timeout)
        course = Course(retries=whole_number("the number of retries", retry, 0), wishes=tuple((wishes or {}).items()))
        return CellRequest.from_keywords(task, rank_list(ranks, self.size), timeout=limit, course=course, **more)

    def perform(
        self,
        request: CellRequest,
        settings: views.Settings | None = None,
        notes: Iterable[str] = (),
        backlog: Backlog | None = None,
    ) -> FinishedRun:
        watched = self.watch(self.work_for(request), settings, notes, label=request.label, backlog=backlog)
        return FinishedRun(self.attend(watched), watched.transcript)

    def work_for(self, request: CellRequest, run: Run = retrying.run) -> Callable[[CellRunner], Outcome]:
        """Return the function for the world's thread that runs the request, and keeps the history up to date."""
        notebook_objects.count_run()

        def work(runner: CellRunner) -> Outcome:
            try:
                outcome = run(runner, request)
            except BaseException as error:
                runner = self._thread.runner or runner  # A retry may have started over on new ranks.
                self._note_failure(request, error)
                if runner.cut_short is not None and runner.cut_short.time == request.time:
                    self.keep_view(runner)
                if request.remember and runner.stopped_at is not None:
                    self.history.note_stop(request, runner.stopped_at)
                elif request.remember and runner.had_effect:
                    self.history.note_partial_run(request, error)
                raise
            finally:
                request.namespace.values.clear()  # or an error's traceback would keep the notebook's values alive
                self._drop_undone(runner)
            if request.remember:
                self.history.note_success(request)
            return outcome

        return work

    def _note_failure(self, request: CellRequest, error: BaseException) -> None:
        """Choose the rank on which `%distributed debug` opens."""
        if request.is_tool:
            return
        if isinstance(error, RankError):
            self.failed_rank = error.rank
        elif isinstance(error, KeyboardInterrupt):
            self.failed_rank = getattr(error, "rank", self.failed_rank)

    def _drop_undone(self, runner: CellRunner) -> None:
        """If a crash took all ranks back to a snapshot, drop the cells since then from the history."""
        if steps := runner.recovery.take_undone():
            self.history.undo(steps)
            self.history.forget_undone()

    def with_state(self, work: Callable[..., T], *args: Any, notes: Iterable[str] = ()) -> T:
        """Call one of the functions of `state` on the world's thread."""
        namespace = Namespace.capture()

        def attended(runner: CellRunner) -> T:
            try:
                return work(runner, namespace, *args)
            finally:
                namespace.values.clear()
                self._drop_undone(runner)

        return self.attend(self.watch(attended, None, notes))

    def _refuse_if_busy(self, verb: str) -> None:
        """Refuse an undo or the like while a cell runs, since the user cannot know yet what it would act on."""
        if self.busy:
            raise BadOption(
                f"{self.ahead() or 'a cell'} is still running, so there was no {verb}. "
                "To let it finish first, run %distributed wait"
            )

    def undo(self, steps: int) -> list[str]:
        """Undo the last `steps` cells. Return the lines to show the user."""
        count = whole_number("the number of cells to undo", steps, 1)
        self._refuse_if_busy("undo")

        def work(runner: CellRunner, namespace: Namespace) -> list[str]:
            moved = state.take_back(runner, namespace, count)
            self.history.undo(moved.steps)
            return moved.lines

        return self.with_state(work)

    def redo(self) -> list[str]:
        """Take back the last undo. Return the lines to show the user."""
        self._refuse_if_busy("redo")

        def work(runner: CellRunner, namespace: Namespace) -> list[str]:
            moved = state.redo(runner, namespace)
            self.history.redo()
            return moved.lines

        return self.with_state(work)

    def prepare_resume(self) -> tuple[resuming.Resumption, Backlog | None]:
        """Bring the ranks to where the cell that was cut short goes on. Also return what that cell has shown."""
        self._refuse_if_busy("resume")
        resumption = self.with_state(resuming.prepare)
        if resumption.request is None:
            return resumption, None
        request = replace(resumption.request, namespace=Namespace.capture())
        backlog = None
        if self._cut_short_view is not None and self._cut_short_view[0] == request.course.cell:
            backlog = Backlog(self._cut_short_view[1](), is_known=True)
        return resumption._replace(request=request), backlog

    def keep_view(self, runner: CellRunner) -> None:
        """The present job's view is that of the cell that was cut short, and a resume carries on from it."""
        assert runner.cut_short is not None
        self._cut_short_view = (runner.cut_short.course.cell, runner.pool.job.backlog)

    def reopen(self, options: Options, asked: Placement) -> None:
        """End the ranks. The next work starts others."""
        self.close()
        self._open(options, asked)
        self.failed_to_start = False
        self.history.forget_undone()

    def who(self) -> tuple[list[str], list[list[object]]]:
        return self.with_state(state.who)

    def watch(
        self,
        work: Callable[[CellRunner], T],
        settings: views.Settings | None,
        notes: Iterable[str],
        attended: bool = True,
        label: str = "other work",
        backlog: Backlog | None = None,
        in_pause: Callable[[PausedJob], T] | None = None,
    ) -> Watched[T]:
        """Prepare work for the world's thread, with a view. It is queued once it is attended or detached."""
        if not self.has_reviewed_leftovers:
            self.has_reviewed_leftovers = True
            notes = [*notes, *leftovers.review()]
        settings = settings or views.defaults
        return Watched(self._thread, self._widgets, work, settings, notes, attended, label, backlog, in_pause)

    def attend(self, watched: Watched[T]) -> T:
        """Queue the work, and paint its view until it is done. Return its result."""
        try:
            return watched.attend()
        except (RankCrashed, BadOption):
            if not self._thread.has_run:  # close it, or its options would make every later cell fail too
                self.failed_to_start = True
                self.close()
            raise

    def at_safe_point(self, work: Callable[[CellRunner, str], T]) -> Future[T]:
        """Call `work` where a running cell can be saved, with words that say where.

        The future stays pending while no cell runs, so the caller must cancel it then.
        """
        return self._thread.at_safe_point(work)

    def describe_nodes(self) -> str:
        return self._thread.describe_nodes()

    def ahead(self) -> str | None:
        return self._thread.ahead()

    def interrupt(self) -> None:
        self._thread.interrupt()

    def restart(self) -> None:
        self.history = CellHistory()
        self._thread.abandon()
        self.start()

    def replay(self, chosen: list[CellRequest], announce: Callable[[CellRequest], object]) -> None:
        """Restart the ranks and run these cells again. If one fails, the old history stays, for another try."""
        history = self.history
        self.restart()
        try:
            for request in chosen:
                announce(request)
                self.perform(request.for_replay())
        except BaseException:
            self.history = history
            raise

    def close(self, last_words: str = "") -> None:
        self._thread.close(last_words)

    def detach(self) -> None:
        """Leave a named world running."""
        if self.options.name is None:
            raise BadOption(
                "only a world with a name goes on alone. To give this one's state to such a world, first run "
                "%distributed save DIR"
            )
        if self._thread.queued:
            raise BadOption("some cells wait for their turn, and would be lost. To let them run, run %distributed wait")
        self._thread.let_go()
        self._thread.wait_until_closed()

    def wait_until_closed(self, seconds: float) -> bool:
        return self._thread.wait_until_closed(seconds)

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

    def consult(self, request: m.Control[T], seconds: float, ranks: Iterable[int]) -> list[T]:
        """Ask the first few of these ranks, and return the answers that come in time. Raises if no ranks run."""

        def ask(runner: CellRunner) -> dict[int, T]:
            chosen = sorted(set(ranks).intersection(runner.pool.alive()))[:_CONSULTED]
            return runner.pool.consult(dict.fromkeys(chosen, request), seconds)

        asked = self._thread.aside(ask)
        return list(asked.result(2 * seconds).values())

    @property
    def trail(self) -> Trail:
        runner = self._thread.runner
        return Trail() if runner is None else runner.ledger.trail

    def holds(self, name: str) -> bool:
        """Whether some living rank has assigned the name."""
        runner = self._thread.runner
        return runner is not None and runner.ledger.is_held(name)

    def notes_on_definitions(self, python: str) -> list[str]:
        """Return the notes for a cell that is about to run in the notebook."""
        runner = self._thread.runner
        if runner is None or self.options.advice == "off":
            return []
        return runner.trained_models.on_definitions(python)

    def can_pull(self, name: str) -> bool:
        """False if a snapshot has shown that the ranks' value cannot be pickled."""
        self._settle()
        runner = self._thread.runner
        return runner is not None and name not in runner.ledger.unpicklable

    def take_stale(self, names: Collection[str]) -> set[str]:
        """Those of the notebook's variables that the ranks have a newer value of. Each is given once."""
        runner = self._thread.runner
        if runner is None:
            return set()
        if any(map(runner.ledger.is_ranks_work, names)):
            self._settle()
        return runner.ledger.take_stale(names, notebook_objects.assignments)

    def _settle(self) -> None:
        """Let the snapshot of the last cell finish, if it is a small one."""
        if self._thread.runner is not None and not self.busy and not self.closed:
            self._thread.submit(Job(), CellRunner.settle_snapshot).result()

    def describe(self) -> str:
        where = self.placement
        parts = [text.count(where.size, "rank")]
        if where.reason:  # a cluster's hardware is known only once its nodes have joined
            parts.append(f"on {where.device} with {where.backend} ({where.reason})")
        if where.launcher != "local":
            parts.append(f"through {where.launcher}")
            if where.nodes:
                parts.append(f"on {text.count(where.nodes, 'node')}")
        description = " ".join(parts)
        if where.name is not None:
            description = f"{where.name}, with {description}"
        if self.left_because:
            description += ", detached"
        elif self.closed:
            description += ", closed"
        return description
