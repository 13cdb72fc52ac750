"""The engine under `World` and the magics: one world's ranks, from their start to their end."""

import os
import shlex
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from .._base import text
from .._base.errors import BadOption, Explained, RankCrashed, RankError
from .._environment import option_checks
from .._environment.option_checks import rank_list, seconds, whole_number
from .._environment.options import Options
from .._environment.placement import Placement
from .._output import views
from .._output.transcript import Transcript
from .._output.widget_mirror import WidgetMirror
from .._protocol import messages as m
from .._snapshots import folder as folders
from .._snapshots import restoring, saving
from .._tools.export import LeftOut
from .._variables import notebook_objects
from .._variables.notebook_objects import Namespace
from . import state, status
from .cell_runner import CellRunner
from .meeting import Visit
from .placing import place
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
        self.failed_to_start = False
        self.failed_rank: int | None = None
        self.history: list[CellRequest] = []  # the cells that succeeded on these ranks
        self.left_out: list[LeftOut] = []
        self._open(options, asked)

    def _open(self, options: Options, asked: Placement) -> None:
        self.asked, self.size = asked, asked.size
        self._widgets = WidgetMirror(lambda rank, comm: thread.tell(rank, m.ToWidget(comm)))
        self._thread = thread = WorldThread(asked, options, self._widgets.take)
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
        self.attend(self.watch(lambda runner: None, None, notes))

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
        watched = self.watch(self.work_for(request), settings, notes, label=request.label)
        return Run(self.attend(watched), watched.transcript)

    def work_for(self, request: CellRequest) -> Callable[[CellRunner], Outcome]:
        notebook_objects.count_run()

        def work(runner: CellRunner) -> Outcome:
            try:
                outcome = runner.run(request)
            except BaseException as error:
                self.failed_rank = error.rank if isinstance(error, RankError) else self.failed_rank
                if request.remember and runner.had_effect:
                    how = "was interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                    self.left_out.append(LeftOut(request.label, request.time, f"{how} after it had run in part"))
                raise
            finally:
                request.namespace.values.clear()  # an error's traceback holds the request
                self._drop_undone(runner)
            if request.remember and isinstance(request.task, Code) and request.task.python.strip():
                self.history.append(
                    replace(request, namespace=Namespace(), keep=False, pull=(), timeout=None, profile=False)
                )
            elif request.remember and not isinstance(request.task, Code):
                self.left_out.append(LeftOut(request.label, request.time, "came through the Python API"))
            return outcome

        return work

    def _drop_undone(self, runner: CellRunner) -> None:
        if runner.undone:
            since, runner.undone = min(step.time for step in runner.undone), []
            self.history = [request for request in self.history if request.time < since]
            self.left_out = [one for one in self.left_out if one.time < since]

    def _with_state(self, work: Callable[..., T], *args: Any, notes: Iterable[str] = ()) -> T:
        namespace = Namespace.capture()

        def attended(runner: CellRunner) -> T:
            try:
                return work(runner, namespace, *args)
            finally:
                namespace.values.clear()
                self._drop_undone(runner)

        return self.attend(self.watch(attended, None, notes))

    def undo(self, steps: int) -> list[str]:
        """Like the next four, it returns what to tell the user."""
        return self._with_state(state.take_back, whole_number("the number of cells to undo", steps, 1))

    def save(self, folder: str | os.PathLike[str], force: bool) -> list[str]:
        folders.check_target(path := option_checks.path("the folder", folder), force)
        saved, _, notes = self._with_state(state.save, path)
        names = restoring.public(name for records in saved.ranks for name in records)
        size = text.size(sum(os.path.getsize(os.path.join(path, name)) for name in saved.files))
        return [
            f"Saved {text.count(len(names), 'variable')} of {text.count(self.size, 'rank')} to {path} ({size}).",
            *notes,
        ]

    def load(self, path: str, saved: folders.Saved, notes: Iterable[str] = ()) -> list[str]:
        loading = saving.Loading(path, saved, self.size)
        lines = self._with_state(state.load, loading, f"the load of {path}", notes=notes)
        self.left_out.append(LeftOut(f"the load of {path}", time.monotonic(), "is no cell"))
        return [f"Loaded {path} onto {text.count(self.size, 'rank')}.", *lines]

    def resize(self, size: int) -> list[str]:
        """The old ranks end before the new ones start, since the same GPUs may have to hold both."""
        old = self.options, self.asked
        asked = place(options := self.options.updated({"n": size}))
        if size == self.size:
            return [f"The world has {text.count(size, 'rank')} already."]
        path = tempfile.mkdtemp(prefix="saved-by-nbdist-")
        try:
            (saved, links, notes), ledger = self._with_state(
                lambda it, *args: (state.save(it, *args), it.ledger), path, size
            )
        except BaseException:
            shutil.rmtree(path)
            raise

        def load(runner: CellRunner, namespace: Namespace) -> list[str]:
            runner.ledger.go_on_from(ledger)
            return state.load(runner, namespace, saving.Loading(path, saved, size, links), None)

        self.close()
        self._open(options, asked)
        try:
            lines = self._with_state(load)
        except (Explained, BadOption, KeyboardInterrupt) as error:
            if not self.running:
                self.close()
                self._open(*old)
                self.failed_to_start = False
            raise RankCrashed(
                f"{error}\nThe state is safe. To go on, run `%distributed load {shlex.quote(path)}`."
            ) from None
        shutil.rmtree(path)
        whole = tuple(range(old[1].size))
        self.history = [
            replace(one, ranks=tuple(range(size)) if one.ranks == whole else tuple(r for r in one.ranks if r < size))
            for one in self.history
            if min(one.ranks) < size
        ]
        return [f"Resized to {self.describe()}.", *lines, *notes]

    def who(self) -> tuple[list[str], list[list[object]]]:
        return self._with_state(state.who)

    def watch(
        self,
        work: Callable[[CellRunner], T],
        settings: views.Settings | None,
        notes: Iterable[str],
        attended: bool = True,
        label: str = "other work",
    ) -> Watched[T]:
        return Watched(self._thread, self._widgets, work, settings or views.defaults, notes, attended, label)

    def attend(self, watched: Watched[T]) -> T:
        try:
            return watched.attend()
        except (RankCrashed, BadOption):
            if not self._thread.has_run:  # or its options would make every later cell fail too
                self.failed_to_start = True
                self.close()
            raise

    def visit(self, look: Callable[[CellRunner, str], T]) -> Future[T]:
        """Call `look` once the ranks of a running cell all pause. It is told where. Cancel it if none runs."""

        def with_runner(where: str) -> T:
            assert self._thread.runner is not None
            return look(self._thread.runner, where)

        self._thread.visit(Visit(with_runner, future := Future[T]()))
        return future

    def describe_nodes(self) -> str:
        return self._thread.describe_nodes()

    def ahead(self) -> str | None:
        return self._thread.ahead()

    def interrupt(self) -> None:
        self._thread.interrupt()

    def restart(self) -> None:
        self.history, self.left_out = [], []
        self._thread.abandon()
        self.start()

    def replay(self, chosen: list[CellRequest], announce: Callable[[CellRequest], object]) -> None:
        history, left_out = self.history, self.left_out
        self.restart()
        try:
            for request in chosen:
                announce(request)
                self.perform(replace(request, namespace=Namespace.capture()))
        except BaseException:
            self.history, self.left_out = history, left_out  # so that it can be tried again
            raise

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

    def consult(self, request: m.Control[T], seconds: float, ranks: Iterable[int]) -> list[T]:
        """The first ranks' answers, of those that come in time. Raises if the ranks are not running."""

        def ask(runner: CellRunner) -> dict[int, T]:
            chosen = sorted(set(ranks).intersection(runner.pool.alive()))[:_CONSULTED]
            return runner.pool.consult(dict.fromkeys(chosen, request), seconds)

        asked = self._thread.aside(ask)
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
