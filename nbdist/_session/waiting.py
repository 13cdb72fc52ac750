"""Waits for a world's thread, painting its view and passing interrupts on."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from .._base import text
from .._base.errors import interruption
from .._output import views
from .._output.notice import Notice
from .._output.transcript import Transcript
from .._output.widget_mirror import WidgetMirror
from .._pool.job import Job
from .._tools.prompts import Prompter
from .cell_runner import CellRunner
from .steering import PausedJob
from .world_thread import WorldThread

_log = logging.getLogger(__name__)

T = TypeVar("T")
_PERIOD = 0.15  # seconds between two paintings of the view
_PATIENCE = 6  # interrupts, after which the caller gets its thread back whatever the ranks do


class Backlog(NamedTuple):
    """What a view begins with."""

    shown: bytes
    is_known: bool  # The reader has seen it in an earlier cell.


class Watched(Generic[T]):
    """One piece of work for a world's thread, with its view."""

    def __init__(
        self,
        thread: WorldThread,
        widgets: WidgetMirror,
        work: Callable[[CellRunner], T],
        settings: views.Settings,
        notes: Iterable[str],
        attended: bool,
        label: str,
        backlog: Backlog | None,
        in_pause: Callable[[PausedJob], T] | None,
    ) -> None:
        """`in_pause` is called in the place of `work` if a running cell pauses for it."""
        self.transcript = Transcript(widgets, settings.show)
        self._job = Job(self.transcript, label, self.transcript.backlog)
        self._attended = attended
        self._ahead = thread.ahead
        self._wants_pause = in_pause is not None
        self._job.note(*notes)
        self.interrupt = partial(thread.interrupt_by_signal, self._job)
        # This is popped when it is used. A traceback may hold this object, and must not keep the work's values alive.
        self._submit = [partial(thread.submit, self._job, work, in_pause)]
        self._view = views.create(self.transcript, settings.view, at_once=not attended)
        if backlog is not None:
            self.transcript.carry_on(backlog.shown, is_known=backlog.is_known)
        self._prompter = Prompter(self._job, thread.reply, attended=attended)

    def attend(self) -> T:
        """Queue the work, and wait for its result on this thread."""
        with passing_interrupts(self.interrupt) as interrupts:
            value = self._follow(self._submit.pop()())
        if interrupts:
            raise interruption("the ranks had already finished. All variables are intact.")
        return value

    def detach(self, then: Callable[[Callable[[], T]], object], *, until_begun: bool) -> None:
        """Queue the work, and call `then` on another thread with a function that waits for its result.

        With `until_begun`, return only once the ranks have the notebook's values.
        """
        with passing_interrupts(self.interrupt):
            future = self._submit.pop()()
            future.add_done_callback(lambda _: self._job.begun.set())
            threading.Thread(target=then, args=[partial(self._follow, future)], name="nbdist-view", daemon=True).start()
            if until_begun:
                self._job.begun.wait()

    def _follow(self, future: Future[T]) -> T:
        """Paint the view and serve the ranks' prompts until the work is done. Return its result."""
        pause = _PERIOD
        notice = Notice()
        while not wait([future], pause).done:
            began = time.monotonic()
            is_queued = self._attended and not self._job.started
            awaited = self._ahead() if is_queued else None
            if awaited and self._wants_pause:
                awaited = f"the next optimizer step or `nbdist.report` of {awaited}"
            notice.say(awaited)
            self._paint()
            # The world's thread needs the GIL to drain the ranks, so slow painting is done less often.
            pause = max(_PERIOD, 5 * (time.monotonic() - began))
            self._prompter.serve(self.interrupt, self._asking)
        notice.say(None)
        error = None if self._attended else future.exception()
        self.transcript.end(None if error is None else text.summary(error))
        try:
            self._view.finish()
        except Exception as trouble:
            _log.debug("The view could not be finished.", exc_info=True)
            print(_unshown(trouble), file=sys.stderr)
        try:
            return future.result()
        except KeyboardInterrupt as stop:
            stop.transcript = self.transcript  # type: ignore[attr-defined]
            raise
        finally:
            del future, error  # the error's traceback holds this frame, which would make a cycle

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """A prompt blocks this thread. Another paints meanwhile, or the page would take the kernel for gone."""
        answered = threading.Event()

        def keep_painting() -> None:
            while self._view.is_live and not answered.wait(2 * _PERIOD):
                self._paint()

        self._paint(urgent=True)
        painter = threading.Thread(target=keep_painting, name="nbdist-view", daemon=True)
        painter.start()
        try:
            yield
        finally:
            answered.set()
            painter.join()
            self.transcript.begin_section()

    def _paint(self, urgent: bool = False) -> None:
        try:
            self._view.paint(urgent)
        except Exception as trouble:  # a view that fails must not stop the ranks
            _log.debug("The view could not be painted.", exc_info=True)
            self._job.note(_unshown(trouble))


def _unshown(error: Exception) -> str:
    return f"The output could not be drawn ({text.summary(error)}). To see its text, run `%distributed log`."


@contextmanager
def passing_interrupts(interrupt: Callable[[], object]) -> Iterator[list[None]]:
    """Turn each Ctrl-C into a call, and yield a list that grows with them."""
    count: list[None] = []

    def handle(*_: object) -> None:
        count.append(None)
        interrupt()
        if len(count) >= _PATIENCE:
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    can_handle = is_main_thread and signal.getsignal(signal.SIGINT) not in (None, signal.SIG_IGN)
    previous = signal.signal(signal.SIGINT, handle) if can_handle else None
    try:
        yield count
    except BaseException:
        if not count:  # something else ended the wait, such as a test's timeout, so stop the ranks too
            interrupt()
        raise
    finally:
        if can_handle:
            signal.signal(signal.SIGINT, previous)
