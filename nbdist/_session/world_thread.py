"""A world's own thread. It does all the work, so the caller's Ctrl-C never lands in the middle of any."""

from __future__ import annotations

import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from .._environment.options import Options
from .._environment.placement import Placement
from .._launch.selection import LauncherSource
from .._pool.job import Job
from .._pool.pool import Pool, Wakeup
from .._protocol.output import Comm
from .cell_runner import CellRunner

T = TypeVar("T")
_EXIT_GRACE = 2.0  # for the ranks' atexit handlers


class WorldThread:
    def __init__(self, placement: Placement, options: Options, on_widget: Callable[[int, Comm], None]) -> None:
        self.placement, self.options, self._on_widget = placement, options, on_widget
        self.settled = placement  # with the hardware that a cluster turned out to have
        self.runner: CellRunner | None = None
        self.has_run = self.failed_to_start = False
        self._wakeup, self._launchers = Wakeup(), LauncherSource(placement)
        self._lock = threading.RLock()  # a signal handler takes it too
        self._queue: deque[tuple[Job, Callable[[CellRunner], Any] | None, Future[Any]]] = deque()
        self._asides: deque[tuple[Callable[[CellRunner], Any], Future[Any]]] = deque()
        self._current: Job | None = None
        self._doomed: Job | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="nbdist-world", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closing

    @property
    def busy(self) -> bool:
        return self._current is not None or bool(self._queue)

    def submit(self, job: Job, work: Callable[[CellRunner], T] | None) -> Future[T]:
        """Queue work, for which the ranks are started if need be. None ends the ranks instead."""
        future: Future[T] = Future()
        with self._lock:
            if self._closing:
                raise RuntimeError("this world is closed")
            self._queue.append((job, work, future))
            self._wakeup.ring()
        return future

    def aside(self, work: Callable[[CellRunner], T]) -> Future[T]:
        """Ask the control threads something, even while a cell runs."""
        future: Future[T] = Future()
        with self._lock:
            if self._closing:
                raise RuntimeError("this world is closed")
            self._asides.append((work, future))
            self._wakeup.ring()
        return future

    def interrupt(self, job: Job | None = None) -> None:
        """One job, or the running one and all that wait."""
        with self._lock:
            for one in [job] if job else [*filter(None, [self._current]), *(queued for queued, _, _ in self._queue)]:
                one.interrupts += 1
            self._wakeup.ring()

    def abandon(self) -> None:
        """End the ranks, even in the middle of a cell. The next work starts new ones."""
        with self._lock:
            self._doomed = self._current
            for queued, _, _ in self._queue:
                queued.interrupts += 1
        self.submit(Job(), None)

    def close_soon(self) -> None:
        with self._lock:
            self._closing = True
            self._wakeup.ring()

    def close(self) -> None:
        self.close_soon()
        self._thread.join()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if self._closing:
                    break
                queued = self._queue.popleft() if self._queue else None
                self._current = queued and queued[0]
            if queued:
                self._work(*queued)
                queued = None
            elif self.runner is not None:
                self.runner.pool.poll(None)
            else:
                self._between_polls()
                self._launchers.wait(self._wakeup)
        self._stop_ranks()
        self._launchers.close()
        with self._lock:
            for future in [queued[2] for queued in self._queue] + [aside[1] for aside in self._asides]:
                if future.set_running_or_notify_cancel():
                    future.set_exception(RuntimeError("the world was closed"))
            self._queue.clear()
            self._current = None
            self._wakeup.close()

    def _work(self, job: Job, work: Callable[[CellRunner], Any] | None, future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            if work is None:
                self._stop_ranks()
                result = None
            else:
                job.check()
                result = work(self._ready(job))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or it would pin the notebook's values
            self._rest()
            future.set_exception(error)
        else:
            self._rest()
            future.set_result(result)

    def _ready(self, job: Job) -> CellRunner:
        if self.runner is None:
            pool = Pool(self._launchers.launcher(self.options, job.check), self.placement.size, self._wakeup, job)
            try:
                pool.on_poll = self._check_wanted
                self.runner = CellRunner(pool, self.placement, self.options)
            except BaseException as error:
                pool.on_poll = lambda: None
                pool.close(grace=0)
                if not isinstance(error, KeyboardInterrupt):  # then nodes may go on joining
                    self._launchers.close()
                raise
            pool.on_poll, pool.on_widget = self._between_polls, self._on_widget
            self.settled = self.runner.startup.placement
        self.has_run = True
        self.runner.startup.options, self.runner.pool.job = self.options, job
        return self.runner

    def _rest(self) -> None:
        self._current = None
        if self.runner is not None:
            self.runner.pool.job = Job(self.runner.keep_for_later)
            if not self.runner.usable:
                self._stop_ranks()

    def _check_wanted(self) -> None:
        if self._current is not None and (self._closing or self._current is self._doomed):
            raise RuntimeError("the ranks were stopped while this was running")

    def _between_polls(self) -> None:
        self._check_wanted()
        with suppress(IndexError):
            work, future = self._asides.popleft()
            if self.runner is None:
                future.set_exception(RuntimeError("the ranks are not running"))
                return
            try:
                future.set_result(work(self.runner))
            except Exception as error:
                future.set_exception(error)
        if self._asides:
            self._wakeup.ring()

    def _stop_ranks(self) -> None:
        runner, self.runner = self.runner, None
        if runner is not None:
            runner.pool.on_poll = lambda: None
            runner.pool.close(0 if runner.pool.occupied() else _EXIT_GRACE)
