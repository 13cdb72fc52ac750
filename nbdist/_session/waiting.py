"""Waits for a world's thread, painting its view and passing interrupts on."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

from .._base import text
from .._base.errors import interruption
from .._output import views
from .._output.notice import Notice
from .._output.transcript import Transcript
from .._output.widget_mirror import WidgetMirror
from .._pool.job import Job
from .._tools.prompts import Prompter
from .cell_runner import CellRunner
from .world_thread import WorldThread

T = TypeVar("T")
_PERIOD = 0.15
_PATIENCE = 6  # interrupts, after which the caller gets its thread back whatever the ranks do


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
    ) -> None:
        self.transcript = Transcript(widgets, settings.show)
        self._job, self._attended = Job(self.transcript, label), attended
        self._ahead = thread.ahead
        self._job.note(*notes)
        self.interrupt = partial(thread.interrupt, self._job)
        self._submit = [partial(thread.submit, self._job, work)]  # emptied, since a traceback may hold this object
        self._view = views.create(self.transcript, settings.view, at_once=not attended)
        self._prompter = Prompter(self._job, thread.reply, attended=attended)

    def attend(self) -> T:
        with passing_interrupts(self.interrupt) as interrupts:
            value = self._follow(self._submit.pop()())
        if interrupts:
            raise interruption("the ranks had already finished. All variables are intact.")
        return value

    def detach(self, then: Callable[[Callable[[], T]], object], *, until_begun: bool) -> None:
        """On another thread, `then` gets a function that waits for the work and gives its result."""
        with passing_interrupts(self.interrupt):
            future = self._submit.pop()()
            future.add_done_callback(lambda _: self._job.begun.set())
            threading.Thread(target=then, args=[partial(self._follow, future)], name="nbdist-view", daemon=True).start()
            if until_begun:
                self._job.begun.wait()

    def _follow(self, future: Future[T]) -> T:
        pause, notice = _PERIOD, Notice()
        while not wait([future], pause).done:
            began = time.monotonic()
            notice.say(self._ahead() if self._attended and not self._job.started else None)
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
            print(_unshown(trouble), file=sys.stderr)
        try:
            return future.result()
        finally:
            del future, error  # the error holds this frame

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
        except Exception as trouble:  # which must not stop the ranks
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

    ours = threading.current_thread() is threading.main_thread()
    ours = ours and signal.getsignal(signal.SIGINT) not in (None, signal.SIG_IGN)
    previous = signal.signal(signal.SIGINT, handle) if ours else None
    try:
        yield count
    except BaseException:
        if not count:  # such as a test's timeout
            interrupt()
        raise
    finally:
        if ours:
            signal.signal(signal.SIGINT, previous)
