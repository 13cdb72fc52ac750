"""A world's own thread. It does all the work, so the caller's Ctrl-C never lands in the middle of any."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from IPython.core.getipython import get_ipython

from .._base import debug_log, errors, text
from .._base.errors import Detached
from .._environment.options import Options
from .._environment.placement import Placement
from .._faults.watch import Watch
from .._launch.launcher import Wakeup, readable
from .._launch.named.link import HostedLauncher, HostLink, NotInCharge
from .._launch.selection import LauncherSource
from .._pool.job import Job
from .._pool.pool import Pool, Widgets
from .._pool.startup import StartupRecord
from .._protocol import messages as m
from . import steering
from .cell_runner import CellRunner
from .handover import Takeover
from .protection import PauseWork
from .view_relay import ViewRelay

_log = logging.getLogger(__name__)

T = TypeVar("T")
_SHUTDOWN_NOTICE = 0.5  # seconds from an interrupt within which a request to shut down would have come
_open: weakref.WeakSet[WorldThread] = weakref.WeakSet()


class _Queued(NamedTuple):
    """Work that waits for its turn, since it needs the ranks' main threads."""

    job: Job
    work: Callable[[CellRunner], Any] | None  # None ends the ranks
    future: Future[Any]
    in_pause: Callable[[steering.PausedJob], Any] | None = None  # With this, it takes a running cell's next pause.


class _Aside(NamedTuple):
    """Work that needs only the ranks' control threads, and so is done even while a cell runs."""

    work: Callable[[CellRunner], Any]
    future: Future[Any]


class WorldThread:
    def __init__(
        self, placement: Placement, options: Options, widgets: Widgets, takeover: Takeover | None = None
    ) -> None:
        """With a `takeover`, the ranks are running already, and the first work must be that of `attaching`."""
        self._asked = self.placement = placement
        self.options = options
        self.widgets = widgets
        self.runner: CellRunner | None = None
        self._given_up: CellRunner | None = None  # the runner before, while a job starts over
        self.job = Job()  # whatever the ranks show goes to this
        self.has_run = False
        self.wakeup = Wakeup()
        self._takeover = takeover  # until the first work
        self._link = takeover.link if takeover else _link_for(options)  # to the host, if the world has a name
        if self._link is not None:
            self._link.where = placement
        self._launchers = self._link or LauncherSource(placement)
        self._relay: ViewRelay | None = None
        self._lock = threading.RLock()  # a signal handler takes it too
        self._queue: deque[_Queued] = deque()
        self._asides: deque[_Aside] = deque()
        self.pause_work: deque[PauseWork] = deque()  # it waits for a place where a running cell can be saved
        self._current: _Queued | None = None
        self._in_pause: _Queued | None = None  # the work that the current one has paused for
        self._abandoned: Job | None = None  # the job that was running when a restart was asked for
        self._closing = False
        self._is_exit = False  # it closes because the process is ending
        self._is_leaving = False  # it is to go on without this process
        self._end = "was closed"  # completes "The world ..."
        self.left_because = ""  # completes it too, once this process is no longer in charge of a world that goes on
        self._thread = threading.Thread(target=self._serve, name="nbdist-world", daemon=True)
        self._thread.start()
        _open.add(self)

    @property
    def closed(self) -> bool:
        return self._closing

    @property
    def busy(self) -> bool:
        return self._current is not None or bool(self._queue)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def describe_nodes(self) -> str:
        return self._launchers.describe()

    def ahead(self) -> str | None:
        """Return the label of the work that the ranks are busy with."""
        current = self._current  # read only once, since the world's thread may clear it
        if current is None:
            return None
        return current.job.label

    def at_safe_point(self, work: Callable[[CellRunner, str], T]) -> Future[T]:
        def with_runner(where: str) -> T:
            assert self.runner is not None
            return work(self.runner, where)

        future = Future[T]()
        self._enqueue(self.pause_work, (with_runner, future))
        return future

    def adjust(self, options: Options) -> None:
        """Use these options from the next piece of work on."""
        self.options = options

    def submit(
        self,
        job: Job,
        work: Callable[[CellRunner], T] | None,
        in_pause: Callable[[steering.PausedJob], T] | None = None,
    ) -> Future[T]:
        """Queue work, for which the ranks are started if need be. None ends the ranks instead."""
        future = Future[T]()
        self._enqueue(self._queue, _Queued(job, work, future, in_pause))
        return future

    def aside(self, work: Callable[[CellRunner], T]) -> Future[T]:
        """Ask the control threads something, even while a cell runs."""
        future = Future[T]()
        self._enqueue(self._asides, _Aside(work, future))
        return future

    def tell(self, rank: int, request: m.Request[Any]) -> None:
        with suppress(RuntimeError, Detached):  # the world is closed
            self.aside(lambda runner: runner.pool.tell(rank, request))

    def reply(self, rank: int, number: int, answer: m.Answer) -> None:
        self.aside(lambda runner: runner.pool.reply(rank, number, answer))

    def _enqueue(self, queue: deque[T], entry: T) -> None:
        with self._lock:
            if self._closing:
                raise self._error("this world is closed")
            queue.append(entry)
            self.wakeup.ring()

    def _error(self, words: str) -> Exception:
        """Return the error for work that cannot be done, since the world has ended or been left."""
        if not self.left_because:
            return RuntimeError(words)
        return Detached(f"the world {self.options.name} {self.left_because}. {way_back(self.options.name)}")

    def _unfinished(self) -> list[_Queued]:
        """Return the running work and all that waits. Call this with the lock held."""
        return [entry for entry in (self._current, self._in_pause, *self._queue) if entry is not None]

    def interrupt(self, job: Job | None = None) -> None:
        """Interrupt this job. Without one, interrupt the running job and all that wait."""
        with self._lock:
            if job is not None:
                job.interrupt()
            else:
                for entry in self._unfinished():
                    entry.job.interrupt()
            self.wakeup.ring()

    def interrupt_by_signal(self, job: Job) -> None:
        """Jupyter interrupts a kernel just before it shuts it down. That must not stop a named world's training."""
        shell = get_ipython()
        if self._link is None or getattr(shell, "kernel", None) is None:
            self.interrupt(job)
            return

        def decide() -> None:
            if getattr(shell, "exit_now", False):
                self.let_go(is_exit=True)
            else:
                self.interrupt(job)

        timer = threading.Timer(_SHUTDOWN_NOTICE, decide)
        timer.daemon = True
        timer.start()

    def abandon(self) -> None:
        """End the ranks, even in the middle of a cell. The next work starts new ones."""
        with self._lock:
            self._abandoned = self._current.job if self._current else None
            for entry in self._queue:
                entry.job.interrupt()
        self.submit(Job(), None)

    def close_soon(self) -> None:
        with self._lock:
            self._closing = True
            self.wakeup.ring()

    def close(self, last_words: str = "") -> None:
        """`last_words` are kept for whoever looks for a named world later."""
        if self._link is not None:
            self._link.last_words = last_words
        self.close_soon()
        self.wait_until_closed()

    def let_go(self, is_exit: bool = False) -> None:
        """Leave a named world running, and end any other. This returns at once."""
        with self._lock:
            if self._closing:
                return
            if self._link is None:
                self._is_exit = is_exit
                self.close_soon()
            else:
                self._is_leaving = True
                self.wakeup.ring()

    def wait_until_closed(self, seconds: float | None = None) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        """Run the thread's main loop. However that ends, stop the ranks and fail every future, so that nobody hangs."""
        try:
            while self._step():
                pass
        except NotInCharge as left:
            _log.debug("This process is no longer in charge: the world %s.", left)
            self.left_because = str(left)
            self.runner = None
        except BaseException as error:
            self._end = f"was closed after an error in nbdist ({text.summary(error)})"
            print(f"The world {self._end}.", traceback.format_exc(), sep="\n", file=sys.stderr)
        # The steps run from right to left, and each runs even if another raises.
        with suppress(NotInCharge), ExitStack() as steps:
            for step in (self._fail_all, self._launchers.close, self._stop_ranks, self.close_soon):
                steps.callback(step)

    def _step(self) -> bool:
        """Do one piece of work, or wait for news if there is none. Return False once the world is closing."""
        with self._lock:
            if self._closing:
                return False
            self._current = self._queue.popleft() if self._queue else None
        if self._current is not None:
            self._work(self._current.job, self._current.work, self._current.future)
        elif self._takeover is not None:  # what the ranks have sent must wait for the work that takes them over
            self._leave_if_asked()
            readable([self.wakeup.descriptor], None)
            self.wakeup.clear()
        elif self.runner is None:
            self.between_polls()
            self._launchers.wait(self.wakeup)
        else:
            try:
                self.runner.idle()
            except Exception as error:  # one bad message must not cost the ranks their variables
                _log.debug("An error came up while the ranks were idle.", exc_info=True)
                self.job.note(f"nbdist met an error while the ranks were idle ({text.summary(error)}).")
                self.runner.pool.poll(0)
        return True

    def _fail_all(self) -> None:
        with self._lock:
            futures = [entry.future for entry in self._unfinished()]
            futures += [aside.future for aside in self._asides]
            futures += [future for _, future in self.pause_work]
            for future in futures:
                with suppress(InvalidStateError):  # it is done already
                    future.set_exception(self._error(f"the world {self._end}"))
            self._queue.clear()
            self._current = None
            self.wakeup.close()

    def _work(self, job: Job, work: Callable[[CellRunner], Any] | None, future: Future[Any]) -> None:
        """Do one piece of work. The future is set last, so that its caller finds the world idle."""
        job.started = True
        try:
            if work is None:
                self._stop_ranks()
                result = None
            else:
                if self._takeover is None:
                    job.check()
                result = work(self._ready(job))
        except NotInCharge:
            raise
        except BaseException as error:
            errors.clear_frames(error)  # or its traceback would keep the notebook's values alive
            _log.debug("The work on %s ended with %s.", job.label, type(error).__name__)
            if self.runner is not None and self.runner.pool.occupied() and not self._is_unwanted():
                job.note("nbdist lost track of the ranks, and had to end them. The next cell starts new ones.")
                self._stop_ranks()
            self._become_idle(error)
            future.set_exception(error)
        else:
            self._become_idle(None)
            future.set_result(result)

    # The pauses of a running cell

    def while_watching(self, watch: Watch) -> None:
        assert self.runner is not None
        steering.advance(self.runner, watch, self)

    def wants_pause(self) -> bool:
        with self._lock:
            return any(entry.in_pause is not None for entry in self._queue)

    def work_in_pause(self, pause: steering.PausedJob) -> None:
        with self._lock:
            entry = next((entry for entry in self._queue if entry.in_pause is not None), None)
            if entry is None or entry.in_pause is None:  # It has been interrupted just now.
                return
            self._queue.remove(entry)
            self._in_pause = entry
        entry.job.started = True
        try:
            with self.showing_in(entry.job):
                entry.future.set_result(entry.in_pause(pause))
        except (Exception, KeyboardInterrupt) as error:
            errors.clear_frames(error)
            _log.debug("The work in a pause ended with %s.", type(error).__name__)
            entry.future.set_exception(error)
        self._in_pause = None

    @contextmanager
    def showing_in(self, job: Job) -> Iterator[None]:
        paused = self.job
        self.job = job
        try:
            yield
        finally:
            self.job = paused

    # Starting and ending ranks

    def _ready(self, job: Job) -> CellRunner:
        """Return the runner for a job, with the present options. Start the ranks if none run."""
        self.job = job
        takeover, self._takeover = self._takeover, None
        if self._link is not None:
            is_adopted = takeover is not None and takeover.earlier.running is not None
            self._relay = ViewRelay(self._link, job, is_open=is_adopted)
        if takeover is not None:
            self.runner = self._adopt_ranks(takeover)
        elif self.runner is None:
            self.runner = self._start_ranks(None)
        self.placement = self.runner.startup.placement
        self.has_run = True
        self.runner.adjust(self.options)
        return self.runner

    def _start_ranks(self, inherited: StartupRecord | None) -> CellRunner:
        pool = Pool(self._launchers.launcher(self.options, self.job.check), self._asked.size, self)
        try:
            runner = CellRunner(pool, self._asked, self.options, self)
            runner.start(inherited)
        except NotInCharge:
            raise
        except BaseException as error:
            pool.close(grace=0)
            # After an interrupt, and between retries, nodes may go on joining.
            if not isinstance(error, KeyboardInterrupt) and self._given_up is None:
                self._launchers.close()
            raise
        return runner

    def _adopt_ranks(self, takeover: Takeover) -> CellRunner:
        link, attachment, earlier = takeover
        pool = Pool(HostedLauncher(link, attachment.opened), self._asked.size, self)
        pool.adopt(attachment.marker, attachment.processes, attachment.last_number)
        pool.down = earlier.down
        runner = CellRunner(pool, self._asked, self.options, self, earlier)
        runner.startup.take_over(earlier.startup)
        return runner

    def start_over(self) -> CellRunner:
        """End the ranks without saving them, and start others for the same job. If that fails, call it again."""
        old = self._given_up = self.runner or self._given_up
        assert old is not None
        if self.runner is not None:
            self.runner = None
            old.autosaver.withdraw()
            old.close()
        self.runner = self._start_ranks(old.startup.inherited)
        self.runner.inherited_setups = old.inherited_setups
        self.runner.steered = old.steered
        self.runner.autosaver.history = old.autosaver.history
        return self.runner

    def _become_idle(self, error: BaseException | None) -> None:
        if self._relay is not None:
            self._relay.close(error)
            self._relay = None
        self._given_up = None
        if self.runner is not None and not self.runner.recovery.is_usable:
            self._stop_ranks()
        if self.runner is not None and not self._is_unwanted():
            self.runner.journal.note_idle()
            with debug_log.ignoring_errors("the autosave after a cell"):
                self.runner.autosaver.after_cell()
        self.job = Job(self.runner.keep_for_later) if self.runner else Job()
        self._current = None

    def _is_unwanted(self) -> bool:
        """Whether a close or a restart has been asked for while the present work was running."""
        if self._current is None:
            return False
        return self._closing or self._current.job is self._abandoned

    def between_polls(self) -> None:
        """Do what cannot wait for the running work to end. The pool calls this whenever it waits for the ranks."""
        if self._is_unwanted():
            raise RuntimeError("the ranks were stopped while this was running")
        self._leave_if_asked()
        if self.runner is not None:
            self.runner.advance()
            if self.runner.autosaver.gives_way and self._queue and not self.job.interrupts:
                self.job.interrupt()
        self._drop_interrupted()
        are_ranks_starting = self.runner is None and self._current is not None
        if self._asides and not are_ranks_starting:
            self._answer_aside()

    def _leave_if_asked(self) -> None:
        """A repair or a restore is seen through first."""
        if self._is_leaving and self._link is not None and self._link.is_settled:
            raise self._link.leave("goes on without this notebook")

    def _answer_aside(self) -> None:
        work, future = self._asides.popleft()
        try:
            if self.runner is None:
                raise RuntimeError("the ranks are not running")
            future.set_result(work(self.runner))
        except Exception as error:
            _log.debug("A question to the ranks' control threads failed.", exc_info=True)
            future.set_exception(error)
        if self._asides:
            self.wakeup.ring()

    def _drop_interrupted(self) -> None:
        """Fail the queued work that has been interrupted, except for an order to end the ranks."""
        with self._lock:
            for entry in list(self._queue):
                if entry.job.interrupts and entry.work is not None:
                    self._queue.remove(entry)
                    entry.future.set_exception(errors.interruption("stopped before its turn came. Nothing ran."))

    def _stop_ranks(self) -> None:
        runner = self.runner
        if runner is None:
            return
        _log.debug("Ending the ranks.")
        try:
            runner.autosaver.finish(is_exit=self._is_exit)
        finally:
            self.runner = None
            runner.close()


def _link_for(options: Options) -> HostLink | None:
    return None if options.name is None else HostLink(options.name)


def way_back(name: str | None) -> str:
    return f"To take it up again, run %distributed attach {name}"


@atexit.register
def _close_all() -> None:
    threads = list(_open)
    for thread in threads:
        if thread.options.name is None and (label := thread.ahead()):
            print(f"nbdist: {label} was still running, and ends unfinished with this process.", file=sys.__stderr__)
        thread.let_go(is_exit=True)
    for thread in threads:
        thread.wait_until_closed()


os.register_at_fork(after_in_child=_open.clear)
