"""A client's end of the connection to a host."""

from __future__ import annotations

import logging
import os
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from ..._base import text
from ..._base.errors import BadOption, RankCrashed
from ..._environment import process_state
from ..._environment.hardware import Node
from ..._environment.options import Options
from ..._environment.placement import Placement
from ..._protocol.channel import Peer
from ..._protocol.messages import Boot
from .. import supervisor
from ..launcher import Ending, News, Wakeup, Woken, readable
from . import registry, wire

_log = logging.getLogger(__name__)
_HOST_PROGRAM = "nbdist._host.host"


class NotInCharge(BaseException):
    """This process has left the world. It is no Exception, so that nothing takes it for a fault to repair."""


def this_process() -> str:
    """Return what others are told of this client."""
    return f"process {os.getpid()} in {os.getcwd()}"


def inquire(name: str, *, asks_provider: bool = False) -> wire.WorldReport:
    """Ask a host how its world is, without disturbing the client in charge. Raises BadOption."""
    with closing(registry.connect(name)) as connection:
        try:
            connection.send(wire.Inquire(asks_provider))
            if not connection.poll(30):
                raise BadOption(f"the world {name} does not answer")
            report: wire.WorldReport = connection.recv()
        except (EOFError, OSError):
            raise BadOption(f"the world {name} has just ended") from None
    return report


class HostLink:
    """Stands where a `LauncherSource` does for a world without a name."""

    def __init__(self, name: str, where: Placement | None = None) -> None:
        """The host is started when a launcher is first needed."""
        self.name = name
        self.where = where
        self.facts = wire.NodeFacts([], True, None, [], {})
        self.news: list[News] = []
        self.note: Callable[[str], None] = lambda _: None
        self.is_settled = True  # as the host was last told
        self.last_words = ""  # what `close` leaves for whoever looks for the world later
        self._connection: Connection | None = None
        self._result: wire.CallResult | None = None
        self._left_because = ""

    @classmethod
    def attach(cls, name: str, who: str, role: wire.Role) -> tuple[HostLink, wire.Attachment]:
        """Raises BadOption."""
        link = cls(name)
        connection = registry.connect(name)
        try:
            connection.send(wire.TakeCharge(who, role))
            answer = connection.recv()
        except (EOFError, OSError):
            answer = wire.Dismissal("has just ended")
        except BaseException:
            connection.close()
            raise
        if isinstance(answer, wire.Dismissal):
            connection.close()
            raise BadOption(f"the world {name} {answer.reason}")
        link._connection = connection
        link.facts = answer.facts
        link.news = list(answer.unheard)
        link.is_settled = answer.is_settled
        return link, answer

    def launcher(self, options: Options, check: Callable[[], None]) -> HostedLauncher:
        if self._connection is None:
            self._start_host()
        assert self.where is not None
        options = replace(options, env=process_state.changed_environment() | options.env)
        self.news = []
        return HostedLauncher(self, self.call(wire.Open(self.where, options), check, lambda: self.receive(0.1)))

    def _start_host(self) -> None:
        """The name is claimed here, so that a refusal comes at once. The host inherits the claim."""
        ours, theirs = socket.socketpair()
        with ours, theirs, registry.claim(self.name) as claim:
            ours.setblocking(True)
            descriptors = [claim.fileno(), theirs.fileno()]
            started = subprocess.run(
                supervisor.command(_HOST_PROGRAM, "main", self.name, *descriptors),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=descriptors,
                start_new_session=True,
            )
            if started.returncode:
                registry.remove(self.name, "json", "sock")
                output = text.shorten(started.stderr.decode(errors="replace"), 2000)
                raise RankCrashed(f"the ranks did not start, since the host of {self.name} failed:\n{output}")
            self._connection = Connection(ours.detach())
        self.send(wire.TakeCharge(this_process(), wire.Role.NOTEBOOK))
        _log.debug("Started the host of %s.", self.name)

    def describe(self) -> str:
        with suppress(BadOption):
            return inquire(self.name, asks_provider=True).provider
        return ""

    def wait(self, wakeup: Wakeup) -> None:
        self.receive(None, [wakeup.descriptor])
        self.news = []
        wakeup.clear()

    def close(self) -> None:
        """End the world, unless this process has left it. Return once its name is free."""
        connection = self._connection
        self.send(wire.EndWorld(self.last_words))
        self._connection = None
        if connection is not None:
            with closing(connection), suppress(EOFError, OSError):
                while True:
                    connection.recv_bytes()

    def leave(self, reason: str) -> NotInCharge:
        """Let the world go on without this process. Return the exception to raise."""
        if self._connection is not None:
            self._connection.close()
        self._connection = None
        self._left_because = self._left_because or reason
        return NotInCharge(self._left_because)

    def send(self, message: object) -> None:
        """A broken connection shows at the next `receive`."""
        if self._connection is not None:
            with suppress(OSError):
                self._connection.send(message)

    def receive(self, timeout: float | None, also: Sequence[Any] = ()) -> list[Any]:
        """Take in what the host has sent. Return those of `also` that are readable. Raises NotInCharge."""
        if self._left_because:
            raise NotInCharge(self._left_because)
        connection = self._connection
        if connection is None:
            return readable(also, timeout)
        ready = readable([connection.fileno(), *also], timeout)
        if connection.fileno() in ready:
            try:
                self._take(connection.recv())
            except (EOFError, OSError):
                raise self.leave("has ended, since its host process was killed") from None
        return [source for source in also if source in ready]

    def _take(self, message: object) -> None:
        if isinstance(message, wire.Batch):
            self.news += message.news
        elif isinstance(message, wire.NodeFacts):
            self.facts = message
        elif isinstance(message, wire.CallResult):
            self._result = message
        elif isinstance(message, wire.GatherNote):
            self.note(message.text)
        elif isinstance(message, wire.Dismissal):
            raise self.leave(message.reason)

    def call(self, request: object, check: Callable[[], None], poll: Callable[[], object]) -> Any:
        """Wait for the result of a request. If `check` raises KeyboardInterrupt, the host raises that in its turn."""
        self._result = None
        self.send(request)
        while self._result is None:
            try:
                check()
            except KeyboardInterrupt:
                self.send(wire.Cancel())
            poll()
        result: wire.CallResult = self._result
        if result.error is not None:
            raise result.error
        return result.value


class HostedLauncher:
    """A `Launcher` that passes each call on to the host's."""

    keeps_logs = True

    def __init__(self, link: HostLink, opened: wire.Opened) -> None:
        self._link = link
        self.folder, self.shared_memory, self.remote = opened

    def gather(self, check: Callable[[], None], poll: Callable[[], None], note: Callable[[str], None]) -> None:
        self._link.note = note
        self._link.call(wire.Gather(), check, poll)

    def absent(self) -> list[int]:
        return self._link.facts.absent

    def expects_return(self) -> bool:
        return self._link.facts.expects_return

    def ending(self) -> Ending | None:
        return self._link.facts.ending

    def nodes(self) -> list[Node]:
        return self._link.facts.nodes

    def skew(self, rank: int) -> float:
        return self._link.facts.skews.get(rank, 0.0)

    def start(self, boot: Boot) -> None:
        self._link.send(wire.LauncherMethod("start", (boot,)))

    def send(self, peer: Peer, number: int, message: object) -> None:
        self._link.send(wire.LauncherMethod("send", (peer, number, message)))

    def poll(self, timeout: float | None, also: Sequence[Any]) -> list[News]:
        link = self._link
        woken = link.receive(0 if link.news else timeout, also)
        news, link.news = link.news, []
        return [*news, *map(Woken, woken)]

    def signal(self, rank: int, number: int) -> None:
        self._link.send(wire.LauncherMethod("signal", (rank, number)))

    def remove_strays(self) -> None:
        self._link.send(wire.LauncherMethod("remove_strays"))

    def close(self) -> None:
        self._link.is_settled = True
        self._link.send(wire.LauncherMethod("close"))

    def keep(self, handover: bytes, *, is_settled: bool) -> None:
        self._link.is_settled = is_settled
        self._link.send(wire.Keep(handover, is_settled))
