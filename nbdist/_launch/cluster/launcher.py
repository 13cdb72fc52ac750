"""Ranks behind workers on other machines. The workers outlast a restart of the ranks."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..._base import text
from ..._base.errors import BadOption, RankCrashed, interruption
from ..._environment.hardware import Node
from ..._protocol import messages as m
from ..._protocol import spill
from ..._protocol.channel import Peer
from ..._protocol.streaming import MessageStream
from ..folders import Folders
from ..launcher import Ending, Exited, News, Woken, readable
from . import relay
from .agent_process import AgentProcess, Program
from .connection import SILENCE, Gateway
from .provider import Provider
from .relay import Arrival, Order, Ping
from .roster import CLOCK_SAMPLES, Roster, Worker

_PING_PERIOD = 1.0
_STRAGGLING = 60  # seconds that the other ranks may take once one has joined, and that lost ones may take to return
_published: set[str] = set()


class Cluster:
    remote = True

    def __init__(self, size: int, host: str, patience: float) -> None:
        """`patience` is how long the first worker may take."""
        self._patience = patience
        self._gateway = Gateway(host)
        self.join_info = self._gateway.join_info
        self.instructions: list[str] = []
        self.provider = Provider()
        self._folders = folders = Folders(longest=34)  # Ray puts sockets deep in its folder
        self.folder, self.agent_folder, self.shared_memory = folders.main, folders.sockets, folders.shared_memory
        self._roster = Roster(size)
        self._relays: dict[int, Worker] = {}  # for each rank that was started, the last worker to do so
        self._gone: dict[bytes, str] = {}  # with the reason, until `poll` reports it
        self._agent: AgentProcess | None = None
        self._join_file: str | None = None
        self._prepare: relay.Prepare | None = None
        self._complaint: Exception | None = None
        self._serial, self._next_ping = 0, 0.0
        self._formed = self._given_up = self._agent_ended = self._leaving = False

    @classmethod
    @contextmanager
    def opening(cls, size: int, host: str, patience: float) -> Iterator[Cluster]:
        cluster = cls(size, host, patience)
        try:
            yield cluster
        except BaseException:
            cluster.dismiss()
            raise

    def publish(self, path: str) -> None:
        if os.path.realpath(path) in _published:
            raise BadOption(
                f"another world of this notebook's has the join file {path}. "
                "Stop that one, or give this one another file or another launcher."
            )
        self.join_info.write(path)
        self._join_file = os.path.realpath(path)
        _published.add(self._join_file)

    def drive(
        self, program: Program, environ: Mapping[str, str] | None = None, descriptors: Sequence[int] = ()
    ) -> None:
        withdraw = partial(self.join_info.withdraw, self._join_file or "")
        self._agent = AgentProcess(program, self._folders.paths, withdraw, environ or {}, descriptors)

    def _spill_folders(self) -> list[str]:
        return list(filter(None, (self.folder, self.shared_memory)))

    def prepare(self, environ: dict[str, str]) -> None:
        """Have each node get ready to start ranks, now or when it joins. `close` undoes it."""
        self._serial += 1
        self._prepare = relay.Prepare(self._serial, environ)
        for worker in self._roster.relaying():
            worker.stream.send_now(self._prepare)

    def absent(self) -> list[int]:
        return [
            rank for rank in range(self._roster.size) if getattr(self._roster.relay_for(rank), "node", None) is None
        ]

    def expects_return(self) -> bool:
        return not self._roster.missing() or not (self._given_up or self._agent_ended)

    def gather(self, check: Callable[[], None], poll: Callable[[], None], note: Callable[[str], None]) -> None:
        for line in self.instructions if not self._formed else ():
            note(line)
        began, shown = time.monotonic(), set(range(self._roster.size)) - set(self.absent())
        allowed, heard = min(self._patience, _STRAGGLING) if self._formed else self._patience, self._formed
        delay = None
        try:
            while self.absent():
                if delay := self._delay():
                    note(delay)
                    began = time.monotonic()
                missing = self._roster.missing()
                if self._roster.workers and not heard:
                    began, allowed, heard = time.monotonic(), min(allowed, _STRAGGLING), True
                if missing and time.monotonic() > began + allowed:
                    self._given_up = True
                    raise RankCrashed(f"{self._roster.roll_call()} within {allowed:g} s.", min(missing))
                if complaint := self._complaint:
                    self._complaint, self._given_up = None, True
                    raise complaint
                check()
                poll()
                for node in self.nodes() if self.instructions or self._formed else ():
                    if not shown.issuperset(node.ranks):
                        shown.update(node.ranks)
                        who = text.who(node.ranks).capitalize()
                        note(f"{who} joined from {node.host} ({len(shown)} of {self._roster.size}).")
        except KeyboardInterrupt:
            if delay:
                raise interruption("stopped waiting. The job stays in the queue, until `%distributed stop`.") from None
            raise interruption(f"stopped waiting: {self._roster.roll_call()} yet. They still can.") from None
        self._formed, self._given_up = True, False

    def _delay(self) -> str | None:
        try:
            return None if self._complaint else self.provider.delay()
        except Exception:
            self._given_up = True
            raise

    def ending(self) -> Ending | None:
        return self.provider.ending()

    def nodes(self) -> list[Node]:
        return self._roster.nodes()

    def skew(self, rank: int) -> float:
        """From the recent ping that was quickest, and so is the most exact."""
        return min(self._relays[rank].clock, default=(0.0, 0.0))[1]

    def start(self, boot: m.Boot) -> None:
        worker = self._roster.relay_for(boot.rank)
        assert worker is not None
        self._relays[boot.rank] = worker
        worker.running.add(boot.rank)
        worker.stream.send_now(Order("start", (boot,)))

    def send(self, peer: Peer, number: int, message: object) -> None:
        if peer.rank in (worker := self._relays[peer.rank]).running:
            order = Order("send", (peer, number, message))
            worker.stream.send(order) if peer.role == m.MAIN else worker.stream.send_now(order)

    def signal(self, rank: int, number: int) -> None:
        if rank in (worker := self._relays[rank]).running:
            worker.stream.send_now(Order("signal", (rank, number)))

    def remove_strays(self) -> None:
        spill.remove_all(self._spill_folders())
        for worker in self._roster.relaying():
            worker.stream.send(Order("remove_strays"))

    def poll(self, timeout: float | None, also: Sequence[Any]) -> list[News]:
        for worker in self._roster.workers.values():
            worker.stream.recall()
        engine = [self._agent.descriptor] if self._agent and not self._agent_ended else []
        pause = 0 if self._gone else self._next_ping - time.monotonic()
        ready = readable([*also, *engine, *self._gateway.sources], pause if timeout is None else min(timeout, pause))
        news: list[News] = [Woken(source) for source in also if source in ready]
        for sender, frame in self._gateway.receive():
            if sender in self._roster.workers:
                news += self._hear(sender, self._roster.workers[sender].stream.receive(frame))
            elif frame.startswith(b"{"):
                news += self._admit(sender, json.loads(frame))
        if self._agent and engine and engine[0] in ready:
            self._complaint, self._agent_ended = self._complaint or self._agent.failure(), True
        if time.monotonic() >= self._next_ping:
            self._ping()
        return news + self._drop_gone()

    def _ping(self) -> None:
        """Shows which connections ZeroMQ has given up, and measures the clocks."""
        self._next_ping = time.monotonic() + _PING_PERIOD
        for worker in self._roster.workers.values():
            worker.stream.send_now(Ping(time.time()))

    def _post(self, receiver: bytes, frame: bytes) -> None:
        if not self._gateway.post(receiver, frame):
            self._gone.setdefault(receiver, f"its connection closed, or was silent for {SILENCE} s")

    def _hear(self, sender: bytes, message: Any) -> list[News]:
        worker = self._roster.workers[sender]
        if isinstance(message, Ping):
            now = time.time()
            if message.warned:
                self.provider.hear_warning()
            worker.clock.append((now - message.sent, message.answered - (message.sent + now) / 2))
            if len(worker.clock) < CLOCK_SAMPLES // 2:
                worker.stream.send_now(Ping(time.time()))
        elif isinstance(message, relay.Prepared):
            worker.node = message.node if self._prepare and message.serial == self._serial else None
            worker.clock.clear()  # the pings so far have waited for torch to load
            worker.stream.send_now(Ping(time.time()))
        elif isinstance(message, relay.Leaving):
            self._gone[sender] = message.reason
        elif message is not None and self._prepare is not None:
            if isinstance(message, Exited):
                worker.running.discard(message.rank)
            return [message]
        return []

    def _admit(self, sender: bytes, fields: dict[str, Any]) -> list[News]:
        self._ping()  # a worker that torchrun has restarted may come before its forerunner is missed
        news = self._drop_gone()
        if problem := self._roster.objection(fields):
            self._gateway.post(sender, json.dumps({"refused": problem}).encode())
            self._complaint = RankCrashed(f"{problem}.") if self._roster.missing() else self._complaint
            return news
        where = spill.Spill(self.folder, self.shared_memory, 0)
        worker = Worker(Arrival(**fields), MessageStream(partial(self._post, sender), lambda: where, lends=True))
        self._roster.add(sender, worker)
        if worker.relays and self._prepare is not None:
            worker.stream.send_now(self._prepare)
        return news

    def _drop_gone(self) -> list[News]:
        news: list[News] = []
        for sender, reason in [(sender, self._gone.pop(sender)) for sender in list(self._gone)]:
            if (worker := self._roster.remove(sender)) is None:
                continue
            self._given_up |= not worker.arrival.restarts
            reason = (not self._leaving and self.provider.cause_of_loss(worker.arrival.host)) or reason
            host = worker.arrival.host + (f" ({worker.node.address})" if worker.node else "")
            loss = f"host {host} was lost with {text.who(worker.running or worker.arrival.ranks)}: {reason}"
            if not self._formed and not worker.arrival.restarts:
                self._complaint = self._complaint or RankCrashed(f"{loss}.", worker.arrival.ranks[0])
            news += [Exited(rank, None, loss) for rank in sorted(worker.running)]
            worker.running.clear()
        return news

    def close(self) -> None:
        self._prepare = None
        for worker in self._roster.relaying():
            worker.node = None
            worker.running.clear()
            worker.stream.abandon()
            worker.stream.send_now(Order("close"))
        spill.remove_all(self._spill_folders(), "*")

    def dismiss(self) -> None:
        """Let the workers end with 0, and give back all that was taken."""
        self._leaving = True
        for worker in self._roster.workers.values():
            worker.stream.send_now(relay.Dismiss())
        deadline = time.monotonic() + 3
        while self._roster.workers and time.monotonic() < deadline:
            self._next_ping = 0
            self.poll(0, ())
            readable(self._gateway.sources, 0.02)
        self._gateway.close()
        self.provider.close()
        if self._agent is not None:
            self._agent.close()
        if self._join_file is not None:
            self.join_info.withdraw(self._join_file)
            _published.discard(self._join_file)
        self._folders.remove()
