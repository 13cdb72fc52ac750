"""A world's processes and the channel to them. One thread uses it, and `poll` is the only place that blocks."""

import logging
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

from .._base import text
from .._launch.launcher import Launcher, News, Said, Wakeup, Woken
from .._protocol import messages as m
from .._protocol import output
from .._protocol.channel import Peer
from .._protocol.messages import R
from .._serialize import pickling
from .job import Job
from .logs import Logs
from .process import RankProcess

_log = logging.getLogger(__name__)

M = TypeVar("M", bound=m.Message)
_DOUBLE_TAP = 1.0  # seconds after an interrupt in which another one kills nothing


class Died(Exception):
    """A rank died before it answered."""


@dataclass
class Pending(Generic[R]):
    """A request that was sent. The pool puts its reply in."""

    rank: int
    number: int
    role: str
    reply: R | m.Failure | None = None


class Widgets(Protocol):
    """The notebook's side of the ranks' widgets."""

    def take(self, rank: int, event: output.Event) -> bool: ...

    def switch_off(self, rank: int) -> None: ...


class Owner(Protocol):
    """The thread that uses a pool."""

    wakeup: Wakeup
    job: Job
    widgets: Widgets

    def between_polls(self) -> None: ...


class Pool:
    def __init__(self, launcher: Launcher, size: int, owner: Owner) -> None:
        self.launcher = launcher
        self._owner = owner
        self.logs = Logs(launcher.folder, size)
        self.marker = output.new_marker()
        self._processes: dict[int, RankProcess] = {}
        self.processes: Mapping[int, RankProcess] = self._processes
        self.down: frozenset[int] = frozenset()  # dead and reported, but not yet replaced
        self._numbers = count(1)  # A message with the number 0 expects no reply.
        self._closing = False
        self._news: deque[News] = deque()
        self._pending: dict[int, Pending[Any]] = {}
        self._listeners: dict[type, Callable[[int, int, Any], None]] = {}
        self.listen(m.Prompt, lambda *prompt: self.job.prompts.append(prompt))

    @property
    def job(self) -> Job:
        return self._owner.job

    def start(self, boot: m.Boot) -> None:
        self._processes[boot.rank] = RankProcess.new(boot)
        self._pending = {number: pending for number, pending in self._pending.items() if pending.rank != boot.rank}
        self.down -= {boot.rank}
        self.launcher.start(boot)

    def adopt(self, marker: bytes, processes: Mapping[int, RankProcess], last_number: int) -> None:
        """Carry on with ranks that another process has started, and has sent requests up to `last_number`."""
        self.marker = marker
        self._processes.update(sorted(processes.items()))
        self._numbers = count(last_number + 1)

    def expect(self, rank: int, number: int, reply: object) -> Pending[Any]:
        """Await the main thread's reply to another process's request. `reply` is None unless it has come already."""
        pending = self._pending[number] = Pending[Any](rank, number, m.MAIN)
        if reply is not None:
            self._receive(Peer(rank, self._processes[rank].life, m.MAIN), number, reply)
        return pending

    def dead(self, ranks: Iterable[int] | None = None) -> list[int]:
        """Return the dead among these ranks or, by default, those whose death has not been dealt with yet."""
        if ranks is None:
            ranks = [rank for rank in self.processes if rank not in self.down]
        return [rank for rank in ranks if self.processes[rank].died is not None]

    def alive(self) -> list[int]:
        return [rank for rank, process in self.processes.items() if process.died is None]

    def mark_down(self) -> None:
        self.down = self.down.union(self.dead())

    def occupied(self) -> bool:
        """Whether some rank's main thread still owes an answer."""
        return any(pending.role == m.MAIN for pending in self._unanswered(self._pending.values()))

    def kill(self, rank: int, why: str) -> None:
        """`why` completes "rank 1 was killed ...". The first reason given stands."""
        _log.debug("Rank %s is killed %s.", rank, why)
        self._processes[rank].killed = self._processes[rank].killed or why
        self.launcher.signal(rank, signal.SIGKILL)

    def forget_last_output(self) -> None:
        for process in self._processes.values():
            process.tail = process.stack_dump = ""

    def dump_stack(self, rank: int) -> None:
        """Have the process write its `stack_dump` anew, which it can even while native code holds the GIL."""
        self._processes[rank].stack_dump = ""
        self.launcher.signal(rank, signal.SIGURG)

    def listen(self, kind: type[M], hear: Callable[[int, int, M], None]) -> None:
        """Call `hear(rank, number, message)` for each such message that a rank sends unasked."""
        self._listeners[kind] = hear

    @contextmanager
    def listening(self, kind: type[M], hear: Callable[[int, int, M], None]) -> Iterator[None]:
        """Like `listen`, after which the earlier listener is back."""
        earlier = self._listeners.get(kind, lambda *_: None)
        self._listeners[kind] = hear
        try:
            yield
        finally:
            self._listeners[kind] = earlier

    def tell(self, rank: int, request: m.Request[Any]) -> None:
        """Send a request whose reply is of no interest."""
        self._post(rank, request.role, 0, request)

    def reply(self, rank: int, number: int, answer: m.Verdict | m.Answer) -> None:
        """Answer a question that a rank has asked."""
        self._post(rank, m.MAIN, number, answer)

    def send(self, rank: int, request: m.Request[R]) -> Pending[R]:
        pending = Pending[R](rank, next(self._numbers), request.role)
        self._post(rank, request.role, pending.number, request)
        self._pending[pending.number] = pending
        return pending

    def forget(self, pending: Pending[Any]) -> None:
        """Drop the reply to this request when it comes."""
        self._pending.pop(pending.number, None)

    def _post(self, rank: int, role: str, number: int, message: m.Message) -> None:
        _log.debug("Sending %s #%s to rank %s.", type(message).__name__, number, rank)
        self.launcher.send(Peer(rank, self.processes[rank].life, role), number, message)

    def poll(self, timeout: float | None) -> None:
        """Wait for news from the ranks, or for the owner to be woken, and deal with all that has come."""
        self._news += self.launcher.poll(0 if self._news else timeout, [self._owner.wakeup.descriptor])
        while self._news:  # Should one item raise, the others wait for the next poll.
            self._take(self._news.popleft())
        if not self._closing:
            self._owner.between_polls()

    def _take(self, news: News) -> None:
        if isinstance(news, Woken):
            self._owner.wakeup.clear()
        elif isinstance(news, Said):
            self._receive(*news)
        elif news.rank in self.processes:
            for event in self._processes[news.rank].take(news):
                try:
                    self._show(news.rank, event)
                except Exception as error:  # The user's code made the event, and it can hold anything.
                    _log.debug("An event of rank %s could not be shown.", news.rank, exc_info=True)
                    self.job.note(f"Some output of rank {news.rank} could not be shown ({text.summary(error)}).")
            if self._processes[news.rank].died is not None:
                self._owner.widgets.switch_off(news.rank)

    def _show(self, rank: int, event: output.Event) -> None:
        if isinstance(event, output.Text) and not self.launcher.keeps_logs:
            self.logs.add(rank, event.text)
        if not self._owner.widgets.take(rank, event):
            self.job.sink(rank, event)

    def _receive(self, peer: Peer, number: int, message: object) -> None:
        _log.debug("Received %s #%s from rank %s.", type(message).__name__, number, peer.rank)
        process = self._processes.get(peer.rank)
        if process is None or peer.life != process.life:  # The sender has been replaced since.
            return
        if isinstance(message, m.Hello):
            process.greet(peer.role, message)
        elif isinstance(message, m.Request | m.Listeners | m.Edits):
            if hear := self._listeners.get(type(message)):  # After a takeover, nobody serves a map's ranks.
                hear(peer.rank, number, message)
        elif number in self._pending:
            pending = self._pending.pop(number)
            pending.reply = self.failure(peer.rank, message) if isinstance(message, m.Failed) else message
        elif isinstance(message, m.Failed):
            message.parcel.discard()

    def failure(self, rank: int, failed: m.Failed) -> m.Failure:
        """Unpack a rank's failure, and put its time on our clock."""
        failure: m.Failure = pickling.take(failed.parcel)
        return replace(failure, time=failure.time - self.launcher.skew(rank))

    def wait(self, done: Callable[[], object], seconds: float = math.inf, period: float = 1) -> bool:
        """Poll until `done`, which is called after any news and at least once a period, and may raise."""
        deadline = time.monotonic() + seconds
        while not done():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self.poll(min(left, period))
        return True

    def wait_for_nodes(self) -> None:
        self.launcher.gather(self.job.check, partial(self.poll, 1), self.job.note)

    def _unanswered(self, sent: Iterable[Pending[R]]) -> list[Pending[R]]:
        without_reply = [pending for pending in sent if pending.reply is None]
        return [pending for pending in without_reply if self._processes[pending.rank].died is None]

    def ask(
        self, requests: Mapping[int, m.Request[R]], tick: Callable[[list[int], bool], None] = lambda *_: None
    ) -> dict[int, R | m.Failure]:
        """Wait for each rank's main thread to answer, and return the answers of those that lived to.

        An interrupt is passed on, and one more kills the ranks that still have not answered. `tick` is called
        now and then, with those ranks and whether any other has failed or died.
        """
        interrupts_seen = self.job.interrupts  # This comes first, since a rank may be at work before all are asked.
        sent = [self.send(rank, request) for rank, request in requests.items()]
        interrupted_at: float | None = None

        def pass_on_interrupt(late: list[Pending[R]]) -> None:
            nonlocal interrupted_at
            if interrupted_at is None:
                for pending in late:
                    self.tell(pending.rank, m.Interrupt(pending.number))
                interrupted_at = time.monotonic()
            elif time.monotonic() - interrupted_at > _DOUBLE_TAP:
                for pending in late:
                    self.kill(pending.rank, "on a second interrupt")

        def done() -> bool:
            nonlocal interrupts_seen
            late = self._unanswered(sent)
            if not late:
                return True
            if self.job.interrupts > interrupts_seen:
                pass_on_interrupt(late)
                interrupts_seen = self.job.interrupts
            some_raised = any(isinstance(pending.reply, m.Failure) for pending in sent)
            tick([pending.rank for pending in late], some_raised or bool(self.dead(requests)))
            return False

        self.wait(done, period=0.1)
        return _replies(sent)

    def ask_all(self, requests: Mapping[int, m.Request[R]]) -> dict[int, R]:
        """Like `ask`, for requests that fail only if they are interrupted or a rank dies. Any failure raises."""
        answers = self.ask(requests)
        if len(answers) < len(requests):
            raise Died
        for rank, answer in answers.items():
            if isinstance(answer, m.Failure):
                self.job.check()
                raise RuntimeError(f"rank {rank} could not handle {type(requests[rank]).__name__}:\n{answer.traceback}")
        return successes(answers)

    def consult(self, requests: Mapping[int, m.Request[R]], seconds: float) -> dict[int, R]:
        """Ask the control threads. A rank that holds the GIL is left out of the answer."""
        sent = [self.send(rank, request) for rank, request in requests.items()]
        try:
            self.wait(lambda: not self._unanswered(sent), seconds)
        finally:
            for pending in sent:
                self.forget(pending)
        return successes(_replies(sent))

    def consult_all(self, request: m.Request[R], seconds: float) -> dict[int, R]:
        return self.consult(dict.fromkeys(self.alive(), request), seconds)

    def close(self, grace: float) -> None:
        """Ask, wait, kill, and see each process end."""
        self._closing = True
        try:
            for rank in self.alive():
                self.tell(rank, m.Exit())
            self.wait(lambda: not self.alive(), grace)
            self.kill_all("to stop it", 10)
        finally:
            self.launcher.close()

    def kill_all(self, why: str, seconds: float) -> None:
        for rank in self.alive():
            self.kill(rank, why)
        self.wait(lambda: not self.alive(), seconds)


def _replies(sent: Iterable[Pending[R]]) -> dict[int, R | m.Failure]:
    return {pending.rank: pending.reply for pending in sent if pending.reply is not None}


def successes(answers: Mapping[int, R | m.Failure]) -> dict[int, R]:
    return {rank: answer for rank, answer in answers.items() if not isinstance(answer, m.Failure)}
