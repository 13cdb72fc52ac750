"""A world's processes and the channel to them. One thread uses it, and `poll` is the only place that waits."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from .._launch.launcher import Exited, Launcher, Said, Woken, Wrote
from .._protocol import messages as m
from .._protocol import output, progress
from .._protocol.channel import Peer
from .._protocol.traffic import Stack, Traffic
from .._serialize import pickling
from .job import Job
from .logs import Logs

_TAIL = 4000  # characters of output kept for the report of a crash


@dataclass
class RankProcess:
    """One life of one rank."""

    life: int
    readers: dict[str, output.Reader]
    pid: int = 0
    host: str = ""
    gpu: str | None = None
    connected: set[str] = field(default_factory=set)
    ended: dict[str, int] = field(default_factory=dict)  # the last cell that each pipe is through with
    traffic: Traffic = field(default_factory=Traffic)
    settled: Traffic = field(default_factory=Traffic)  # as of the end of its last cell
    stack: Stack = ()  # when last seen, in this cell
    tail: str = ""
    stack_dump: str = ""
    killed: str | None = None  # why we killed it
    died: float | None = None
    code: int | None = None
    loss: str | None = None  # what happened, if it went with its node


class Died(Exception):
    """A rank died before it answered."""


class Wakeup:
    """Lets another thread end a `poll`."""

    def __init__(self) -> None:
        self.descriptor, self._sink = os.pipe()
        self._closed = False
        os.set_blocking(self._sink, False)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            if not self._closed:
                os.write(self._sink, b".")

    def wait(self) -> None:
        os.read(self.descriptor, 4096)

    def close(self) -> None:
        self._closed = True
        os.close(self.descriptor)
        os.close(self._sink)


class Pool:
    def __init__(self, launcher: Launcher, size: int, wakeup: Wakeup, job: Job) -> None:
        self.launcher, self.job, self._wakeup = launcher, job, wakeup
        self.logs = Logs(launcher.folder, size)
        self.on_widget: Callable[[int, output.Comm], None] = lambda rank, message: None
        self.marker = output.new_marker()
        self.members: dict[int, RankProcess] = {}
        self.down: set[int] = set()  # dead and mourned, but not yet replaced
        self.listeners: set[tuple[str, int]] = set()
        self.intents: list[tuple[int, int, m.Intent]] = []
        self.replies: dict[int, Any] = {}
        self.on_poll: Callable[[], None] = lambda: None
        self._numbers = count(1)
        self._awaited: set[int] = set()

    def start(self, boot: m.Boot) -> None:
        readers = {stream: output.Reader(self.marker, stream) for stream in ("stdout", "stderr")}
        self.members[boot.rank] = RankProcess(boot.life, readers)
        self.down.discard(boot.rank)
        self.launcher.start(boot)

    def dead(self, ranks: Iterable[int] | None = None) -> list[int]:
        """Among these ranks, or else among those that are not known to be down."""
        ranks = [rank for rank in self.members if rank not in self.down] if ranks is None else ranks
        return [rank for rank in ranks if self.members[rank].died is not None]

    def alive(self) -> list[int]:
        return [rank for rank, member in self.members.items() if member.died is None]

    def occupied(self) -> bool:
        return bool(self._awaited)

    def kill(self, rank: int, why: str) -> None:
        self.members[rank].killed = self.members[rank].killed or why
        self.launcher.signal(rank, signal.SIGKILL)

    def tell(self, rank: int, message: object, role: str = m.MAIN, number: int = 0) -> None:
        """Send a message whose reply, if any, is of no interest."""
        self.launcher.send(Peer(rank, self.members[rank].life, role), number, message)

    def send(self, rank: int, message: object, role: str = m.MAIN) -> int:
        """The reply will stand in `replies` under the number returned, unless that is forgotten first."""
        self._awaited.add(number := next(self._numbers))
        self.tell(rank, message, role, number)
        return number

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._awaited.discard(number)
            self.replies.pop(number, None)

    def poll(self, timeout: float | None) -> None:
        for news in self.launcher.poll(timeout, [self._wakeup.descriptor]):
            if isinstance(news, Said):
                self._receive(*news)
            elif isinstance(news, Woken):
                self._wakeup.wait()
            elif news.rank in self.members:
                self._observe(news)
        self.on_poll()

    def gather(self) -> None:
        """Wait until each rank has a node to start on."""

        def poll() -> None:
            self.job.check()
            self.poll(1)

        self.launcher.gather(poll, self.job.note)

    def failure(self, rank: int, failed: m.Failed) -> m.Failure:
        """With its time on our clock."""
        failure: m.Failure = pickling.take(failed.parcel)
        return replace(failure, time=failure.time - self.launcher.skew(rank))

    def _receive(self, peer: Peer, number: int, message: object) -> None:
        member = self.members.get(peer.rank)
        if member is None or peer.life != member.life:
            return
        if isinstance(message, m.Finished):
            member.settled = message.traffic or member.settled
        if isinstance(message, m.Hello):
            member.pid, member.host, member.gpu = message.pid, message.host, message.gpu
            member.connected.add(peer.role)
        elif isinstance(message, m.Listeners):
            self.listeners |= message.addresses
        elif isinstance(message, m.Prompt):
            self.job.prompts.append((peer.rank, number, message))
        elif isinstance(message, m.Intent):
            self.intents.append((peer.rank, number, message))
        elif number in self._awaited:
            self._awaited.remove(number)
            self.replies[number] = self.failure(peer.rank, message) if isinstance(message, m.Failed) else message

    def _observe(self, news: Wrote | Exited) -> None:
        member = self.members[news.rank]
        if isinstance(news, Exited):
            member.died, member.code, member.loss = time.time(), news.code, news.loss
        elif news.stream == "stack dump":
            member.stack_dump = (member.stack_dump + news.data.decode(errors="replace"))[-100_000:]
        else:
            for event in member.readers[news.stream].feed(news.data):
                if isinstance(event, output.End):
                    member.ended[news.stream] = event.serial
                    continue
                if isinstance(event, output.Comm):
                    self.on_widget(news.rank, event)
                    continue
                if isinstance(event, output.Text):
                    self.logs.add(news.rank, event.text)
                    member.tail = (member.tail + event.text[-_TAIL:])[-_TAIL:]
                self.job.sink(news.rank, event)

    def wait(self, done: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            self.poll(left)
        return bool(done())

    def ask(
        self, requests: Mapping[int, object], tick: Callable[[list[int], bool], None] | None = None
    ) -> dict[int, Any]:
        """Wait for each rank's main thread to answer, and return the answers of those that lived to.

        An interrupt is passed on, and one more kills the ranks that still have not answered. `tick` is called
        now and then, with those ranks and whether any other has failed or died.
        """
        numbers = {rank: self.send(rank, request) for rank, request in requests.items()}
        seen, asked_at = self.job.interrupts, None
        while late := [r for r, n in numbers.items() if n not in self.replies and self.members[r].died is None]:
            if self.job.interrupts > seen:
                seen = self.job.interrupts
                for rank in late:
                    if asked_at is None:
                        self.tell(rank, m.Interrupt(numbers[rank]), m.CONTROL)
                    elif time.monotonic() - asked_at > 1:
                        self.kill(rank, "on a second interrupt")
                asked_at = asked_at or time.monotonic()
            if tick is not None:
                failed = any(isinstance(self.replies.get(number), m.Failure) for number in numbers.values())
                tick(late, failed or bool(self.dead(numbers)))
            self.poll(0.1 if tick else None)
        answers = {rank: self.replies[number] for rank, number in numbers.items() if number in self.replies}
        self.forget(numbers.values())
        return answers

    def ask_all(self, requests: Mapping[int, object]) -> dict[int, Any]:
        """`ask`, for requests that fail only if they are interrupted or a rank dies."""
        answers = self.ask(requests)
        if len(answers) < len(requests):
            raise Died
        for rank, answer in answers.items():
            if isinstance(answer, m.Failure):
                self.job.check()
                raise RuntimeError(f"rank {rank} could not handle {type(requests[rank]).__name__}:\n{answer.traceback}")
        return answers

    def consult(self, ranks: Iterable[int], request: object, seconds: float = 1) -> dict[int, Any]:
        return self.consult_each(dict.fromkeys(ranks, request), seconds)

    def consult_each(self, requests: Mapping[int, object], seconds: float, role: str = m.CONTROL) -> dict[int, Any]:
        """Ask the control threads. A rank that holds the GIL is left out of the answer."""
        numbers = {rank: self.send(rank, request, role) for rank, request in requests.items()}
        self.wait(lambda: all(n in self.replies or self.dead([rank]) for rank, n in numbers.items()), seconds)
        answers = {rank: self.replies[n] for rank, n in numbers.items() if self.replies.get(n) is not None}
        self.forget(numbers.values())
        return answers

    def set_state(self, rank: int, phase: progress.Phase, detail: str = "", memory: int | None = None) -> None:
        if phase not in ("running", "waiting"):
            self.job.over.add(rank)
        self.job.sink(rank, progress.State(phase, detail, memory))

    def close(self, grace: float) -> None:
        """Ask, wait, kill, and see each process end."""
        for rank in self.alive():
            self.tell(rank, m.Exit())
        self.wait(lambda: not self.alive(), grace)
        for rank in self.alive():
            self.kill(rank, "to stop it")
        self.wait(lambda: not self.alive(), 10)
        self.launcher.close()
