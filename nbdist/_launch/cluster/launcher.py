"""Ranks behind workers on other machines. The workers outlast a restart of the ranks."""

from __future__ import annotations

import json
import logging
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
from .relay import Arrival, LauncherCall, Ping
from .roster import CLOCK_SAMPLES, Roster, Worker

_log = logging.getLogger(__name__)

_PING_PERIOD = 1.0
_STRAGGLING = 60  # seconds that the other ranks may take once one has joined, and that lost ones may take to return
_published: set[str] = set()  # the paths of the join files that this notebook's worlds have written


class Cluster:
    """A `Launcher` that passes each call on to the worker of the rank's node.

    It is opened once, and then `prepare`, `gather` and `close` are called for each set of ranks. `dismiss` ends it.
    """

    remote = True
    keeps_logs = False

    def __init__(self, size: int, host: str, patience: float) -> None:
        """`patience` is the seconds that the first worker may take to join."""
        self._patience = patience
        self._gateway = Gateway(host)
        self.join_info = self._gateway.join_info
        self.instructions: list[str] = []  # what to tell the user while the workers are first awaited
        self.provider = Provider()
        self._folders = Folders(longest=34)  # Ray puts sockets deep in its folder.
        self.folder = self._folders.main
        self.agent_folder = self._folders.sockets
        self.shared_memory = self._folders.shared_memory
        self._roster = Roster(size)
        self._relays: dict[int, Worker] = {}  # for each rank that was started, the last worker to do so
        self._gone: dict[bytes, str] = {}  # lost connections with the reasons, until `poll` reports them
        self._agent: AgentProcess | None = None
        self._join_file: str | None = None
        self._prepare: relay.Prepare | None = None  # what each node is sent as it joins; None after `close`
        self._complaint: Exception | None = None  # what `gather` will raise
        self._serial = 0  # of the latest `Prepare`
        self._next_ping = 0.0
        self._formed = False  # All ranks have been present at some time.
        self._given_up = False  # The missing workers are not expected to come.
        self._agent_ended = False
        self._leaving = False
        _log.debug("Opened a cluster for %s ranks, which listens on %s:%s.", size, host, self.join_info.port)

    @classmethod
    @contextmanager
    def opening(cls, size: int, host: str, patience: float) -> Iterator[Cluster]:
        """Make a cluster, and dismiss it again only if the block that sets it up fails."""
        cluster = cls(size, host, patience)
        try:
            yield cluster
        except BaseException:
            cluster.dismiss()
            raise

    def publish(self, path: str) -> None:
        """Write the join file."""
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
        """Run `program` in an agent process, which also removes this cluster's files if the notebook dies."""
        withdraw = partial(self.join_info.withdraw, self._join_file or "")
        self._agent = AgentProcess(program, self._folders.paths, withdraw, environ or {}, descriptors)

    def _spill_folders(self) -> list[str]:
        if self.shared_memory:
            return [self.folder, self.shared_memory]
        return [self.folder]

    def prepare(self, environ: dict[str, str]) -> None:
        """Have each node get ready to start ranks, now or when it joins. `close` undoes it."""
        self._serial += 1
        self._prepare = relay.Prepare(self._serial, environ)
        for worker in self._roster.relaying():
            worker.stream.send_now(self._prepare)

    def absent(self) -> list[int]:
        absent = []
        for rank in range(self._roster.size):
            worker = self._roster.relay_for(rank)
            if worker is None or worker.node is None:
                absent.append(rank)
        return absent

    def expects_return(self) -> bool:
        return not self._roster.missing() or not (self._given_up or self._agent_ended)

    def gather(self, check: Callable[[], None], poll: Callable[[], None], note: Callable[[str], None]) -> None:
        """Wait until every rank has a node that is prepared, and tell the user how that goes.

        The first worker may take long, since somebody may have to start it by hand. Once one has come, the others get
        a short time. The time that a job spends in a queue does not count.
        """
        if not self._formed:
            for line in self.instructions:
                note(line)
        announced = set(range(self._roster.size)) - set(self.absent())
        began = time.monotonic()
        any_has_joined = self._formed
        allowed = min(self._patience, _STRAGGLING) if any_has_joined else self._patience
        delay = None
        try:
            while self.absent():
                delay = self._delay()
                if delay:
                    note(delay)
                    began = time.monotonic()
                if self._roster.workers and not any_has_joined:
                    any_has_joined = True
                    began = time.monotonic()
                    allowed = min(allowed, _STRAGGLING)
                missing = self._roster.missing()
                if missing and time.monotonic() > began + allowed:
                    self._given_up = True
                    raise RankCrashed(f"{self._roster.roll_call()} within {allowed:g} s.", min(missing))
                self._raise_complaint()
                check()
                poll()
                if self.instructions or self._formed:
                    self._announce_new_nodes(announced, note)
        except KeyboardInterrupt:
            if delay:
                raise interruption("stopped waiting. The job stays in the queue, until `%distributed stop`.") from None
            raise interruption(f"stopped waiting: {self._roster.roll_call()} yet. They still can.") from None
        self._formed = True
        self._given_up = False

    def _raise_complaint(self) -> None:
        complaint = self._complaint
        if complaint:
            self._complaint = None
            self._given_up = True
            raise complaint

    def _announce_new_nodes(self, announced: set[int], note: Callable[[str], None]) -> None:
        for node in self.nodes():
            if not announced.issuperset(node.ranks):
                announced.update(node.ranks)
                who = text.who(node.ranks).capitalize()
                note(f"{who} joined from {node.host} ({len(announced)} of {self._roster.size}).")

    def _delay(self) -> str | None:
        """Return the provider's reason why no worker can come yet, if it has one."""
        if self._complaint:
            return None
        try:
            return self.provider.delay()
        except Exception:
            self._given_up = True
            raise

    def ending(self) -> Ending | None:
        return self.provider.ending()

    def nodes(self) -> list[Node]:
        return self._roster.nodes()

    def skew(self, rank: int) -> float:
        """Use the recent ping that was quickest, since that one is the most exact."""
        _round_trip, skew = min(self._relays[rank].clock, default=(0.0, 0.0))
        return skew

    def start(self, boot: m.Boot) -> None:
        worker = self._roster.relay_for(boot.rank)
        assert worker is not None
        self._relays[boot.rank] = worker
        worker.running.add(boot.rank)
        worker.stream.send_now(LauncherCall("start", (boot,)))
        _log.debug("Asked host %s to start rank %s.", worker.arrival.host, boot.rank)

    def send(self, peer: Peer, number: int, message: object) -> None:
        worker = self._relays[peer.rank]
        if peer.rank not in worker.running:
            return
        call = LauncherCall("send", (peer, number, message))
        if peer.role == m.MAIN:
            worker.stream.send(call)
        else:  # A control message must not wait behind a large value.
            worker.stream.send_now(call)

    def signal(self, rank: int, number: int) -> None:
        worker = self._relays[rank]
        if rank in worker.running:
            worker.stream.send_now(LauncherCall("signal", (rank, number)))
            _log.debug("Asked host %s to send signal %s to rank %s.", worker.arrival.host, number, rank)

    def remove_strays(self) -> None:
        spill.remove_all(self._spill_folders())
        for worker in self._roster.relaying():
            worker.stream.send(LauncherCall("remove_strays"))

    def poll(self, timeout: float | None, also: Sequence[Any]) -> list[News]:
        for worker in self._roster.workers.values():
            worker.stream.recall()
        sources = list(also)
        running_agent = None if self._agent_ended else self._agent
        if running_agent is not None:
            sources.append(running_agent.descriptor)
        sources += self._gateway.sources
        pause = 0 if self._gone else self._next_ping - time.monotonic()
        if timeout is not None:
            pause = min(timeout, pause)
        ready = readable(sources, pause)

        news: list[News] = [Woken(source) for source in also if source in ready]
        for sender, frame in self._gateway.receive():
            if sender in self._roster.workers:
                news += self._hear(sender, self._roster.workers[sender].stream.receive(frame))
            elif frame.startswith(b"{"):  # A new worker introduces itself in JSON.
                news += self._admit(sender, json.loads(frame))
        if running_agent is not None and running_agent.descriptor in ready:
            self._complaint = self._complaint or running_agent.failure()
            self._agent_ended = True
            _log.debug("The agent's program has ended.")
        if time.monotonic() >= self._next_ping:
            self._ping()
        return news + self._drop_gone()

    def _ping(self) -> None:
        """Ping every worker. This reveals the connections that ZeroMQ has given up, and measures the clocks."""
        self._next_ping = time.monotonic() + _PING_PERIOD
        for worker in self._roster.workers.values():
            worker.stream.send_now(Ping(time.time()))

    def _post(self, receiver: bytes, frame: bytes) -> None:
        if not self._gateway.post(receiver, frame):
            self._gone.setdefault(receiver, f"its connection closed, or was silent for {SILENCE} s")

    def _hear(self, sender: bytes, message: Any) -> list[News]:
        """Handle a message from a worker. Return it as news if it is about a rank."""
        worker = self._roster.workers[sender]
        if isinstance(message, Ping):
            now = time.time()
            if message.warned:
                self.provider.hear_warning()
            round_trip = now - message.sent
            skew = message.answered - (message.sent + now) / 2
            worker.clock.append((round_trip, skew))
            if len(worker.clock) < CLOCK_SAMPLES // 2:
                worker.stream.send_now(Ping(time.time()))
        elif isinstance(message, relay.Prepared):
            is_current = self._prepare is not None and message.serial == self._serial
            worker.node = message.node if is_current else None
            worker.clock.clear()  # The pings so far are inexact, because they waited for torch to load.
            worker.stream.send_now(Ping(time.time()))
        elif isinstance(message, relay.Leaving):
            self._gone[sender] = message.reason
        elif message is not None and self._prepare is not None:
            if isinstance(message, Exited):
                worker.running.discard(message.rank)
                _log.debug("Rank %s on host %s ended with code %s.", message.rank, worker.arrival.host, message.code)
            return [message]
        return []

    def _admit(self, sender: bytes, fields: dict[str, Any]) -> list[News]:
        """Enter a new worker in the roster, or turn it away. `fields` are those of its `Arrival`."""
        # A worker that torchrun has restarted may come before the one that it replaces is missed, so look for losses.
        self._ping()
        news = self._drop_gone()
        problem = self._roster.objection(fields)
        if problem:
            self._gateway.post(sender, json.dumps({"refused": problem}).encode())
            if self._roster.missing():
                self._complaint = RankCrashed(f"{problem}.")
            _log.debug("Refused a worker: %s.", problem)
            return news
        where = spill.Spill(self.folder, self.shared_memory, 0)
        stream = MessageStream(partial(self._post, sender), lambda: where, lends=True)
        worker = Worker(Arrival(**fields), stream)
        self._roster.add(sender, worker)
        if worker.relays and self._prepare is not None:
            worker.stream.send_now(self._prepare)
        _log.debug("A worker joined from host %s, for ranks %s.", worker.arrival.host, worker.arrival.ranks)
        return news

    def _drop_gone(self) -> list[News]:
        """Take the lost workers off the roster, and report the ranks that they were running as exited."""
        news: list[News] = []
        gone, self._gone = self._gone, {}
        for sender, reason in gone.items():
            worker = self._roster.remove(sender)
            if worker is None:
                continue
            loss = self._describe_loss(worker, reason)
            if not worker.arrival.restarts:
                self._given_up = True
                if not self._formed and self._complaint is None:
                    self._complaint = RankCrashed(f"{loss}.", worker.arrival.ranks[0])
            news += [Exited(rank, None, loss) for rank in sorted(worker.running)]
            worker.running.clear()
            _log.debug("The worker on host %s, for ranks %s, is gone.", worker.arrival.host, worker.arrival.ranks)
        return news

    def _describe_loss(self, worker: Worker, reason: str) -> str:
        host = worker.arrival.host
        if not self._leaving:  # The provider may know better, as when Slurm has cancelled the job.
            reason = self.provider.cause_of_loss(host) or reason
        if worker.node:
            host += f" ({worker.node.address})"
        return f"host {host} was lost with {text.who(worker.running or worker.arrival.ranks)}: {reason}"

    def close(self) -> None:
        self._prepare = None
        for worker in self._roster.relaying():
            worker.node = None
            worker.running.clear()
            worker.stream.abandon()
            worker.stream.send_now(LauncherCall("close"))
        spill.remove_all(self._spill_folders(), "*")
        _log.debug("Told the nodes to end their ranks.")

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
        _log.debug("Dismissed the cluster.")
