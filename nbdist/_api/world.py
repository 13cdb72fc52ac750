"""A set of ranks that keep their variables between runs."""

from __future__ import annotations

import atexit
import keyword
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from .._control import isolation, objects, placement, status
from .._control.driver import Driver
from .._control.job import Code, Function, Job, Outcome, Request, Values
from .._control.ledger import RANK_NAMES
from .._control.objects import Namespace
from .._control.options import Options, rank_list, seconds
from .._control.runner import Runner
from .._launchers import warm
from .._view import page, views
from .._view.transcript import Transcript
from .._view.widgets import Widgets
from .._wire import numa, reads, text
from .._wire.errors import BadOption, interruption
from .._wire.output import Comm
from . import waiting
from .results import Results

T = TypeVar("T")
Ranks = int | Iterable[int] | None
_open: weakref.WeakSet[Driver] = weakref.WeakSet()


@dataclass
class Run:
    """A finished run, before the caller has decided what to keep of it."""

    outcome: Outcome
    transcript: Transcript

    def results(self) -> Results:
        return Results(self.outcome.values, self.transcript)


def place(options: Options) -> placement.Placement:
    found = warm.get(options.env).ready()
    visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    where = placement.place(options, found, visible)
    if where.numa is not None:
        numa.library()
        if where.numa != "auto" and where.numa not in numa.nodes():
            raise BadOption(
                f"NUMA node {where.numa} has no CPU that may be used; these have: {text.spans(numa.nodes())}"
            )
    check_isolation(options, where)
    return where


def check_isolation(options: Options, where: placement.Placement) -> None:
    if options.isolation != "off":
        if where.device != "cuda":
            raise BadOption("isolation watches GPUs, and these ranks use none")
        isolation.lister()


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
                driver.aside(lambda runner: runner.crew.tell(rank, message))

        self._widgets = Widgets(to_rank)
        self._driver = driver = Driver(where, options, self._widgets.hear)
        self._size = where.size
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
            objects.note_snapshot(name, value, outcome.source, atoms=False)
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
        rows = page.table(*self._table()) if self._driver.runner and not self._driver.closed else ""
        return page.standalone(page.note(self._describe()) + rows)

    def _describe(self) -> str:
        where = self._driver.placement
        closed = ", closed" if self._driver.closed else ""
        return f"{text.count(where.size, 'rank')} on {where.device} with {where.backend} ({where.reason}){closed}"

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

    def _aside(self, work: Callable[[Runner], T]) -> T:
        if self._driver.runner is None:
            self._do(lambda runner: None)
        return self._driver.aside(work).result()

    def _request(self, task: Code | Function | Values, ranks: Ranks, timeout: float | None, **more: Any) -> Request:
        limit = None if timeout is None else seconds("the timeout", timeout)
        return Request(task, rank_list(ranks, self._size), Namespace.capture(), timeout=limit, **more)

    def _perform(self, request: Request, settings: views.Settings | None = None, notes: Iterable[str] = ()) -> Run:
        objects.count_run()
        run = Run(*self._do(lambda runner: runner.run(request), settings, notes))
        if isinstance(request.task, Code) and request.task.python.strip():
            self._history.append(replace(request, namespace=Namespace.empty(), keep=False, pull=(), timeout=None))
        return run

    def _do(
        self, work: Callable[[Runner], T], settings: views.Settings | None = None, notes: Iterable[str] = ()
    ) -> tuple[T, Transcript]:
        settings = settings or views.defaults
        transcript = Transcript(self._widgets, settings.show)
        transcript.notes += notes
        view, job = views.create(transcript, settings.view), Job(transcript)
        with waiting.passing_interrupts(lambda: self._driver.interrupt(job)) as interrupts:
            future = self._driver.submit(job, work)
            waiting.wait(future, view.paint)
            transcript.end()
            view.finish()
        try:
            value = future.result()
        finally:
            del future, work  # a traceback holds this frame
        if interrupts:
            raise interruption("the ranks had already finished. All variables are intact.")
        return value, transcript

    def _replay(self) -> None:
        history = self._history
        self.restart()
        try:
            for request in history:
                self._perform(replace(request, namespace=Namespace.capture()))
        finally:
            self._history = history  # after a failure, it can be tried again


def function(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Function:
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}; for one argument, write args=(x,)")
    return Function(fn, tuple(args), dict(kwargs or {}))


def code(source: str, label: str, *, display: bool, skipped: int = 0) -> Code:
    """Raises SyntaxError. `skipped` lines of the cell come before `source`."""
    source = source.replace("\r\n", "\n")
    try:
        python = reads.to_python("\n" * skipped + source)
        return Code(python, label, reads.of_cell(python), display)
    except SyntaxError as error:
        lines = ("\n" * skipped + source).split("\n")
        error.filename, error.text = label, error.text or lines[min(error.lineno or 1, len(lines)) - 1]
        raise error.with_traceback(None) from None


def check_names(names: Iterable[str], *, sending: bool) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise BadOption(f"{name!r} is not a variable name")
        if sending and name in RANK_NAMES:
            raise BadOption(f"`{name}` is each rank's own, and cannot be sent")


@atexit.register
def _close_all() -> None:
    drivers = list(_open)
    for driver in drivers:
        driver.close_soon()
    for driver in drivers:
        driver.close()


os.register_at_fork(after_in_child=_open.clear)
