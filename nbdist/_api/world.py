"""A set of ranks that keep their variables between runs."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from .._base import text
from .._base.errors import BadOption, RankCrashed, RankError, interruption
from .._environment import placement
from .._environment.options import Options, rank_list, seconds
from .._output import html_page, views
from .._output.transcript import Transcript
from .._output.widget_mirror import WidgetMirror
from .._pool.job import Code, Function, Job, Outcome, Request, Values
from .._protocol.output import Comm
from .._protocol.spill import Spill
from .._session import status, tasks, waiting
from .._session.cell_runner import CellRunner
from .._session.requests import check_names, code, function, place
from .._session.world_thread import WorldThread
from .._tools.prompts import Prompter
from .._variables import notebook_objects
from .._variables.notebook_objects import Namespace
from .results import Results

T = TypeVar("T")
Ranks = int | Iterable[int] | None
_open: weakref.WeakSet[WorldThread] = weakref.WeakSet()


@dataclass
class Run:
    """A finished run, before the caller has decided what to keep of it."""

    outcome: Outcome
    transcript: Transcript

    def results(self) -> Results:
        return Results(self.outcome.values, self.transcript)


@dataclass
class _Stage:
    """One job and its audience."""

    job: Job
    transcript: Transcript
    view: views.View
    prompter: Prompter
    interrupt: Callable[[], None]

    def follow(self, future: Future[Any], shows_error: bool = False) -> None:
        def attend() -> None:
            self.view.paint(urgent=bool(self.job.prompts))
            self.prompter.serve(self.interrupt)

        waiting.wait(future, attend)
        if shows_error and (error := future.exception()) is not None:
            self.transcript.error = text.summary(error)
        self.transcript.end()
        self.view.finish()


class World:
    """`n` ranks with a ready process group. Use it in a `with` block, or call `close`.

    The options are those of `%%distributed`, with underscores for hyphens. Code on the ranks sees the variables
    of the caller's `__main__` that it reads.
    """

    __module__ = "nbdist"

    def __init__(self, n: int | None = None, **options: Any) -> None:
        checked = Options().updated({"n": n, **options})
        self._attach(checked, place(checked))
        self._start()

    @classmethod
    def _unstarted(cls, options: Options, where: placement.Placement) -> World:
        world = cls.__new__(cls)
        world._attach(options, where)
        return world

    def _attach(self, options: Options, where: placement.Placement) -> None:
        def to_rank(rank: int, message: Comm) -> None:
            if not driver.closed:
                driver.aside(lambda runner: runner.pool.tell(rank, message))

        self._widgets = WidgetMirror(to_rank)
        self._driver = driver = WorldThread(where, options, self._widgets.hear)
        self._size = where.size
        self._failed_rank: int | None = None
        self._history: list[Request] = []
        _open.add(driver)
        weakref.finalize(self, driver.close_soon).atexit = False

    def _start(self, notes: Iterable[str] = ()) -> None:
        try:
            self._do(lambda runner: None, notes=notes)
        except BaseException:
            self.close()
            raise

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        ranks: Ranks = None,
        timeout: float | None = None,
    ) -> Results:
        """Call `fn(*args, **kwargs)` on the ranks. The arguments are copies."""
        return self._perform(self._request(function(fn, args, kwargs), ranks, timeout, keep=True)).results()

    def submit(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        ranks: Ranks = None,
        timeout: float | None = None,
    ) -> Future[Results]:
        """Like `run`, but return a future. Calls run one after another."""
        request = self._request(function(fn, args, kwargs), ranks, timeout, keep=True)
        return self._in_background(request, convert=Run.results)

    def execute(self, source: str, *, ranks: Ranks = None, timeout: float | None = None) -> Results:
        """Run `source` as an IPython cell on the ranks, and return its last expression."""
        return self._perform(
            self._request(code(source, "<execute>", display=False), ranks, timeout, keep=True)
        ).results()

    def push(self, /, **values: Any) -> None:
        """Assign these values to these names on every rank."""
        check_names(values, sending=True)
        notebook = Namespace.capture().values
        # The notebook's own variable stays linked to it, as with --push.
        linked = tuple(name for name, value in values.items() if name in notebook and notebook[name] is value)
        copies = {name: value for name, value in values.items() if name not in linked}
        self._perform(self._request(Values(dict.fromkeys(range(self._size), copies)), None, None, push=linked))

    def scatter(self, name: str, values: Iterable[Any]) -> None:
        """Assign the r-th of `values` to `name` on rank r."""
        check_names([name], sending=True)
        if len(values := list(values)) != self._size:
            raise BadOption(f"scatter needs one value for each of the {self._size} ranks, not {len(values)}")
        self._perform(self._request(Values({rank: {name: value} for rank, value in enumerate(values)}), None, None))

    def pull(self, name: str, ranks: Ranks = None) -> Results:
        """Return copies of a variable of the ranks'. Nothing in the notebook is assigned."""
        check_names([name], sending=False)
        request = self._request(code("", "<pull>", display=False), ranks, None, pull=(name,))
        outcome = self._perform(replace(request, pull_from=request.ranks)).outcome
        results = Results({rank: values[name] for rank, values in outcome.pulled.items()})
        for value in (results, *results):
            notebook_objects.note_snapshot(name, value, outcome.source, atoms=False)
        return results

    def interrupt(self) -> None:
        """Stop what is running, from another thread. If that is ignored, a second call kills the rank."""
        self._driver.interrupt()

    def restart(self) -> None:
        """Replace the ranks with new ones, which have no variables."""
        self._history = []
        self._driver.abandon()
        self._do(lambda runner: None)

    def close(self) -> None:
        """End the ranks, and remove their temp files."""
        self._driver.close()

    def status(self) -> tuple[status.RankStatus, ...]:
        """Each rank's state, pid, host, device, threads, CPU use and memory. It answers while they are busy."""
        return self._aside(status.of)

    def __enter__(self) -> World:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a World stays in the process that made it")

    def __repr__(self) -> str:
        return f"<World: {self._describe()}>"

    def _repr_html_(self) -> str:
        rows = html_page.table(*self._table()) if self._driver.runner and not self._driver.closed else ""
        return html_page.standalone(html_page.note(self._describe()) + rows)

    def _describe(self) -> str:
        where = self._driver.settled
        parts = [text.count(where.size, "rank")]
        if where.reason:  # a cluster's hardware is known only once its nodes have joined
            parts.append(f"on {where.device} with {where.backend} ({where.reason})")
        if where.launcher != "local":
            parts.append(
                f"through {where.launcher}" + (f" on {text.count(where.nodes, 'node')}" if where.nodes else "")
            )
        return " ".join(parts) + (", closed" if self._driver.closed else "")

    def _table(self) -> tuple[list[str], list[list[object]]]:
        header = ["rank", "state", "pid", "host", "device", "threads", "CPU", "memory", "GPU memory"]
        return header, [
            [
                *(one.rank, one.state, one.pid, one.host, one.device, one.threads),
                *(
                    f"{one.cpu:.0f}%",
                    text.size(one.memory),
                    "-" if one.gpu_memory is None else text.size(one.gpu_memory),
                ),
            ]
            for one in self.status()
        ]

    def _aside(self, work: Callable[[CellRunner], T]) -> T:
        if self._driver.runner is None:
            self._do(lambda runner: None)
        return self._driver.aside(work).result()

    def _request(self, task: Code | Function | Values, ranks: Ranks, timeout: float | None, **more: Any) -> Request:
        limit = None if timeout is None else seconds("the timeout", timeout)
        return Request(task, rank_list(ranks, self._size), Namespace.capture(), timeout=limit, **more)

    def _work(self, request: Request, remember: bool = True) -> Callable[[CellRunner], Outcome]:
        notebook_objects.count_run()

        def work(runner: CellRunner) -> Outcome:
            try:
                outcome = runner.run(request)
            except RankError as error:
                self._failed_rank = error.rank
                raise
            if remember and isinstance(request.task, Code) and request.task.python.strip():
                bare = {"keep": False, "pull": (), "timeout": None, "profile": False}
                self._history.append(replace(request, namespace=Namespace.empty(), **bare))  # type: ignore[arg-type]
            return outcome

        return work

    def _perform(
        self, request: Request, settings: views.Settings | None = None, notes: Iterable[str] = (), remember: bool = True
    ) -> Run:
        return Run(*self._do(self._work(request, remember), settings, notes))

    def _stage(self, settings: views.Settings | None, notes: Iterable[str], attended: bool) -> _Stage:
        settings = settings or views.defaults
        transcript = Transcript(self._widgets, settings.show)
        transcript.notes += notes
        job = Job(transcript)

        def reply(rank: int, number: int, answer: object) -> None:
            self._driver.aside(lambda runner: runner.pool.tell(rank, answer, number=number))

        view = views.create(transcript, settings.view, at_once=not attended)
        return _Stage(
            job, transcript, view, Prompter(job, reply, attended=attended), partial(self._driver.interrupt, job)
        )

    def _do(
        self, work: Callable[[CellRunner], T], settings: views.Settings | None = None, notes: Iterable[str] = ()
    ) -> tuple[T, Transcript]:
        stage = self._stage(settings, notes, attended=True)
        with waiting.passing_interrupts(stage.interrupt) as interrupts:
            stage.follow(future := self._driver.submit(stage.job, work))
        try:
            value = future.result()
        except (RankCrashed, BadOption):
            if not self._driver.has_run:  # or its options would make every later cell fail too
                self._driver.failed_to_start = True
                self.close()
            raise
        finally:
            del future, work  # a traceback holds this frame
        if interrupts:
            raise interruption("the ranks had already finished. All variables are intact.")
        return value, stage.transcript

    def _in_background(
        self,
        request: Request,
        settings: views.Settings | None = None,
        notes: Iterable[str] = (),
        *,
        guard: Callable[[Callable[[], Outcome]], Outcome] = lambda work: work(),
        finish: Callable[[Run | None], object] = lambda run: None,
        convert: Callable[[Run], Any] = lambda run: run,
    ) -> Future[Any]:
        """Return once the ranks have the notebook's values, or at once if other work comes first."""
        queued, result = self._driver.busy, Future[Any]()
        request = replace(request, namespace=replace(request.namespace, quiet=False))
        if queued:  # the caller may change the arguments while this waits
            request = replace(request, packed=tasks.pack(request, Spill("", None, sys.maxsize)))
        work, stage = self._work(request), self._stage(settings, notes, attended=False)

        def begin(runner: CellRunner) -> Outcome:
            if not result.set_running_or_notify_cancel():
                raise interruption("cancelled before it began.")
            return guard(partial(work, runner))

        def follow() -> None:
            try:
                stage.follow(future, shows_error=True)
                try:
                    run = Run(future.result(), stage.transcript)
                except BaseException:
                    finish(None)
                    raise
                finish(run)
                result.set_result(convert(run))
            except BaseException as error:
                if not result.cancelled():
                    result.set_exception(error)

        with waiting.passing_interrupts(stage.interrupt):
            future = self._driver.submit(stage.job, begin)
            future.add_done_callback(lambda _: stage.job.begun.set())
            threading.Thread(target=follow, name="nbdist-view", daemon=True).start()
            if not queued:
                stage.job.begun.wait()
        return result

    def _replay(self) -> None:
        history = self._history
        self.restart()
        try:
            for request in history:
                self._perform(replace(request, namespace=Namespace.capture()))
        finally:
            self._history = history  # after a failure, it can be tried again


@atexit.register
def _close_all() -> None:
    drivers = list(_open)
    for driver in drivers:
        driver.close_soon()
    for driver in drivers:
        driver.close()


os.register_at_fork(after_in_child=_open.clear)
