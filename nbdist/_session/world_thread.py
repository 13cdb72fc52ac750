"""A world's own thread. It does all the work, so the caller's Ctrl-C never lands in the middle of any."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from .._base import errors, text
from .._environment.options import Options
from .._environment.placement import Placement
from .._launch.launcher import Wakeup
from .._launch.selection import LauncherSource
from .._pool.job import Job
from .._pool.pool import Pool, Widgets
from .._protocol import messages as m
from .cell_runner import CellRunner
from .pause_coordinator import Inspection

T = TypeVar("T")
_Work = tuple[Job, Callable[[CellRunner], Any] | None, Future[Any]]
_EXIT_GRACE = 2.0  # for the ranks' atexit handlers
_open: weakref.WeakSet[WorldThread] = weakref.WeakSet()


class WorldThread:
    def __init__(self, placement: Placement, options: Options, widgets: Widgets) -> None:
        self._asked = self.placement = placement
        self.options = options
        self.widgets = widgets
        self.runner: CellRunner | None = None
        self.job = Job()  # whatever the ranks show goes to this
        self.has_run = False
        self.wakeup, self._launchers = Wakeup(), LauncherSource(placement)
        self._lock = threading.RLock()  # a signal handler takes it too
        self._queue: deque[_Work] = deque()
        self._asides: deque[tuple[Callable[[CellRunner], Any], Future[Any]]] = deque()
        self.inspections: deque[Inspection] = deque()  # they wait for a pause in a running cell
        self._current: _Work | None = None
        self._doomed: Job | None = None
        self._closing, self._end = False, "was closed"
        self._thread = threading.Thread(target=self._serve, name="nbdist-world", daemon=True)
        self._thread.start()
        _open.add(self)

    @property
    def closed(self) -> bool:
        return self._closing

    @property
    def busy(self) -> bool:
        return self._current is not None or bool(self._queue)

    def describe_nodes(self) -> str:
        return self._launchers.describe()

    def ahead(self) -> str | None:
        """What the ranks are busy with."""
        return current[0].label if (current := self._current) else None

    def inspection(self, inspection: Inspection) -> None:
        with self._lock:
            self.inspections.append(inspection)
            if not self._closing:
                self.wakeup.ring()

    def adjust(self, options: Options) -> None:
        """From the next piece of work on."""
        self.options = options

    def submit(self, job: Job, work: Callable[[CellRunner], T] | None) -> Future[T]:
        """Queue work, for which the ranks are started if need be. None ends the ranks instead."""
        return self._enqueue(self._queue, job, work)

    def aside(self, work: Callable[[CellRunner], T]) -> Future[T]:
        """Ask the control threads something, even while a cell runs."""
        return self._enqueue(self._asides, work)

    def tell(self, rank: int, request: m.Request[Any]) -> None:
        with suppress(RuntimeError):  # the world is closed
            self.aside(lambda runner: runner.pool.tell(rank, request))

    def reply(self, rank: int, number: int, answer: m.Answer) -> None:
        self.aside(lambda runner: runner.pool.reply(rank, number, answer))

    def _enqueue(self, queue: deque[Any], *entry: object) -> Future[Any]:
        with self._lock:
            if self._closing:
                raise RuntimeError("this world is closed")
            queue.append((*entry, future := Future[Any]()))
            self.wakeup.ring()
        return future

    def interrupt(self, job: Job | None = None) -> None:
        """One job, or the running one and all that wait."""
        with self._lock:
            for one in [job] if job else [work[0] for work in (self._current, *self._queue) if work]:
                one.interrupt()
            self.wakeup.ring()

    def abandon(self) -> None:
        """End the ranks, even in the middle of a cell. The next work starts new ones."""
        with self._lock:
            self._doomed = self._current[0] if self._current else None
            for queued, _, _ in self._queue:
                queued.interrupt()
        self.submit(Job(), None)

    def close_soon(self) -> None:
        with self._lock:
            self._closing = True
            self.wakeup.ring()

    def close(self) -> None:
        self.close_soon()
        self._thread.join()

    def _serve(self) -> None:
        """However this ends, nobody is left waiting."""
        try:
            while self._step():
                pass
        except BaseException as error:
            self._end = f"was closed after an error in nbdist ({text.summary(error)})"
            print(f"The world {self._end}.", traceback.format_exc(), sep="\n", file=sys.stderr)
        with ExitStack() as steps:  # each is taken, last first, whatever the others raise
            for step in (self._fail_all, self._launchers.close, self._stop_ranks, self.close_soon):
                steps.callback(step)

    def _step(self) -> bool:
        with self._lock:
            if self._closing:
                return False
            self._current = self._queue.popleft() if self._queue else None
        if self._current is not None:
            self._work(*self._current)
        elif self.runner is None:
            self.between_polls()
            self._launchers.wait(self.wakeup)
        else:
            try:
                self.runner.pool.poll(self.runner.snapshotter.rest())
                self.runner.rescue.save()
            except Exception as error:  # one bad message is not worth the ranks' variables
                self.job.note(f"nbdist met an error while the ranks were idle ({text.summary(error)}).")
                self.runner.pool.poll(0)
        return True

    def _fail_all(self) -> None:
        with self._lock:
            for future in [work[-1] for work in (self._current, *self._queue) if work] + [
                one[1] for one in self._asides
            ]:
                with suppress(InvalidStateError):
                    future.set_exception(RuntimeError(f"the world {self._end}"))
            self._queue.clear()
            self._current = None
            self.wakeup.close()

    def _work(self, job: Job, work: Callable[[CellRunner], Any] | None, future: Future[Any]) -> None:
        job.started = True
        try:
            if work is None:
                self._stop_ranks()
                result = None
            else:
                job.check()
                result = work(self._ready(job))
        except BaseException as error:
            errors.clear_frames(error)  # or it would pin the notebook's values
            if self.runner is not None and self.runner.pool.occupied() and not self._is_unwanted():
                job.note("nbdist lost track of the ranks, and had to end them. The next cell starts new ones.")
                self._stop_ranks()
            self._rest()
            future.set_exception(error)
        else:
            self._rest()
            future.set_result(result)

    def _ready(self, job: Job) -> CellRunner:
        self.job = job
        if self.runner is None:
            pool = Pool(self._launchers.launcher(self.options, job.check), self._asked.size, self)
            try:
                self.runner = CellRunner(pool, self._asked, self.options)
            except BaseException as error:
                pool.close(grace=0)
                if not isinstance(error, KeyboardInterrupt):  # then nodes may go on joining
                    self._launchers.close()
                raise
            self.placement = self.runner.startup.placement
        self.has_run = True
        if self.options.snapshots != self.runner.startup.options.snapshots:
            self.runner.snapshotter.give_up()
            self.runner.snapshotter.note_change(None)
        self.runner.startup.adjust(self.options)
        return self.runner

    def _rest(self) -> None:
        self.job = Job(self.runner.keep_for_later) if self.runner else Job()
        if self.runner is not None and not self.runner.usable:
            self._stop_ranks()
        self._current = None

    def _is_unwanted(self) -> bool:
        return self._current is not None and (self._closing or self._current[0] is self._doomed)

    def between_polls(self) -> None:
        if self._is_unwanted():
            raise RuntimeError("the ranks were stopped while this was running")
        if self.runner is not None:
            self.runner.advance(self.inspections)
        self._drop_interrupted()
        if self._asides and (self.runner or not self._current):  # otherwise the ranks are starting
            work, future = self._asides.popleft()
            try:
                if self.runner is None:
                    raise RuntimeError("the ranks are not running")
                future.set_result(work(self.runner))
            except Exception as error:
                future.set_exception(error)
            if self._asides:
                self.wakeup.ring()

    def _drop_interrupted(self) -> None:
        with self._lock:
            for work in [work for work in self._queue if work[0].interrupts and work[1] is not None]:
                self._queue.remove(work)
                work[2].set_exception(errors.interruption("stopped before its turn came. Nothing ran."))

    def _stop_ranks(self) -> None:
        runner, self.runner = self.runner, None
        if runner is not None:
            runner.snapshotter.give_up()
            runner.pool.close(0 if runner.pool.occupied() else _EXIT_GRACE)


@atexit.register
def _close_all() -> None:
    for thread in (threads := list(_open)):
        thread.close_soon()
    for thread in threads:
        thread.close()


os.register_at_fork(after_in_child=_open.clear)
