"""The host's main loop."""

import logging
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from .._base import text
from .._launch import warm_supervisors
from .._launch.launcher import Exited, Launcher, News, Woken, readable
from .._launch.named import registry, wire
from .._launch.selection import LauncherSource
from .._protocol import messages as m
from .clients import HostClient
from .mirror import Mirror
from .stand_in import StandIn

_log = logging.getLogger(__name__)
_TICK = 0.25  # seconds


def main(name: str, claim: int, first_client: int) -> NoReturn:
    """Return to the starter at once, by way of a fork. So nobody who ends a kernel's descendants finds the host."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(registry.path(name, "sock"))
    listener.listen()
    claimed = open(claim, "r+")  # noqa: SIM115
    if pid := os.fork():
        registry.publish(claimed, pid)
        os._exit(0)

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for descriptor in (claim, first_client):
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGTERM, lambda *_: _raise(SystemExit()))
    host = Host(name, listener, Connection(first_client))
    try:
        host.serve()
    except SystemExit:
        pass
    except BaseException as error:
        host.last_words = f"ended after an error in nbdist ({text.summary(error)}):\n{traceback.format_exc()}"
    try:
        host.shut_down()
    finally:
        os._exit(0)


def _raise(error: BaseException) -> NoReturn:
    raise error


class Host:
    def __init__(self, name: str, listener: socket.socket, first_client: Connection) -> None:
        self.last_words = ""
        self._name = name
        self._listener = listener
        self._in_charge: HostClient | None = HostClient(first_client)
        self._clients = [self._in_charge]
        self._candidates: list[HostClient] = []  # They wait to take charge.
        self._stand_in = StandIn(name)
        self._source: LauncherSource | None = None
        self._launcher: Launcher | None = None
        self._mirror: Mirror | None = None
        self._kept: wire.Keep | None = None
        self._facts: wire.NodeFacts | None = None
        self._facts_due = 0.0
        self._is_cancelled = False
        self._is_over = False

    def serve(self) -> None:
        while not self._is_over:
            self._step()

    def _step(self, timeout: float = _TICK) -> None:
        """Pass on what the ranks and the clients have sent. A slow call of the launcher's calls this too."""
        sources = [self._listener.fileno(), *(client.descriptor for client in self._clients)]
        if self._launcher is None:
            ready = readable(sources, timeout)
        else:
            news = self._launcher.poll(timeout, sources)
            ready = [item.source for item in news if isinstance(item, Woken)]
            self._pass_on([item for item in news if not isinstance(item, Woken)])

        if self._listener.fileno() in ready:
            self._clients.append(HostClient(Connection(self._listener.accept()[0].detach())))
        for client in [client for client in self._clients if client.descriptor in ready]:
            if client in self._clients and client.connection.poll():
                self._hear(client)
        self._choose_who_is_in_charge()

    # From the ranks

    def _pass_on(self, news: list[News]) -> None:
        assert self._mirror is not None
        for item in news:
            self._mirror.note_news(item)
        if any(isinstance(item, Exited) for item in news) or time.monotonic() >= self._facts_due:
            self._send_facts()
        if self._in_charge is None:
            self._end_pauses()
        elif news:
            self._in_charge.send(wire.Batch(news))
            if self._in_charge.is_stalled:
                self._dismiss(self._in_charge, "went on alone, since this process had stopped reading its output")

    def _send_facts(self) -> None:
        launcher = self._launcher
        if launcher is None or self._mirror is None:
            return
        self._facts_due = time.monotonic() + (_TICK if launcher.remote else 60)
        skews = {rank.rank: round(launcher.skew(rank.rank), 3) for rank in self._mirror.describe_ranks()}
        facts = wire.NodeFacts(launcher.absent(), launcher.expects_return(), launcher.ending(), launcher.nodes(), skews)
        if facts != self._facts and self._in_charge is not None:
            self._in_charge.send(facts)
        self._facts = facts

    def _end_pauses(self) -> None:
        if self._launcher is not None and self._mirror is not None:
            for peer, number in self._mirror.take_runs_in_pause().items():
                self._launcher.send(peer._replace(role=m.CONTROL), 0, m.Interrupt(number))
            for said in self._mirror.take_pauses():
                self._launcher.send(said.peer, said.number, m.Verdict(go=True))

    # Who is in charge

    def _choose_who_is_in_charge(self) -> None:
        kept = self._kept
        if kept is None:  # The ranks are starting, which only the client that asked for that can see through.
            if self._in_charge is None:
                self._is_over = True
            return
        if self._candidates and (kept.is_settled or self._in_charge is None):
            self._hand_over(self._candidates.pop(0), kept)
        self._stand_in.advance(is_needed=self._in_charge is None)

    def _hand_over(self, client: HostClient, kept: wire.Keep) -> None:
        assert client.greeting is not None and self._mirror is not None and self._facts is not None
        if self._in_charge is not None and client.greeting.role is wire.Role.STAND_IN:
            self._dismiss(client, "has a client")
            return
        if self._in_charge is not None:
            self._dismiss(self._in_charge, f"was taken over by {client.greeting.who}")
        _log.debug("The world is handed to %s.", client.greeting.who)
        self._end_pauses()
        self._in_charge = client
        mirror = self._mirror
        attachment = wire.Attachment(
            handover=kept.handover,
            is_settled=kept.is_settled,
            opened=self._opened(),
            facts=self._facts,
            marker=mirror.marker,
            processes=mirror.processes(),
            last_number=mirror.last_number,
            runs=mirror.runs,
            unheard=mirror.unheard(),
            view=mirror.view(),
        )
        client.send(attachment)

    def _dismiss(self, client: HostClient, reason: str) -> None:
        client.send(wire.Dismissal(reason))
        self._drop(client)

    def _drop(self, client: HostClient) -> None:
        client.close()
        self._clients.remove(client)
        if client in self._candidates:
            self._candidates.remove(client)
        if client is self._in_charge:
            self._in_charge = None
            self._is_cancelled = True

    # From the clients

    def _hear(self, client: HostClient) -> None:
        try:
            message = client.connection.recv()
        except (EOFError, OSError):
            self._drop(client)
            return
        if isinstance(message, wire.Inquire):
            client.send(self._report(message))
        elif isinstance(message, wire.TakeCharge):
            client.greeting = message
            if client is not self._in_charge:
                self._candidates.append(client)
        elif client is self._in_charge:
            self._obey(client, message)

    def _obey(self, client: HostClient, message: Any) -> None:
        if isinstance(message, wire.LauncherMethod):
            self._call_launcher(*message)
        elif isinstance(message, wire.Keep):
            self._kept = message
        elif isinstance(message, wire.Open):
            self._answer(client, partial(self._open, message))
        elif isinstance(message, wire.Gather):
            self._answer(client, partial(self._gather, client))
        elif isinstance(message, wire.Cancel):
            self._is_cancelled = True
        elif isinstance(message, wire.EndWorld):
            self.last_words = message.last_words
            self._is_over = self._is_cancelled = True
        elif self._mirror is not None:
            self._mirror.note_view(message)

    def _call_launcher(self, name: str, arguments: tuple[Any, ...]) -> None:
        launcher = self._launcher
        if launcher is None or self._mirror is None:
            return
        getattr(launcher, name)(*arguments)
        if name == "start":
            self._mirror.note_start(*arguments)
        elif name == "send":
            self._mirror.note_sent(*arguments)
        elif name == "signal" and arguments[1] == signal.SIGKILL:
            self._mirror.note_killed(arguments[0])
        elif name == "close":
            self._launcher = self._mirror = self._kept = self._facts = None

    def _answer(self, client: HostClient, work: Callable[[], Any]) -> None:
        self._is_cancelled = False
        try:
            result = wire.CallResult(work())
        except KeyboardInterrupt as interrupt:
            result = wire.CallResult(error=KeyboardInterrupt(*interrupt.args))
        except Exception as error:
            _log.debug("A call of the launcher's failed.", exc_info=True)
            result = wire.CallResult(error=error)
        self._send_facts()
        client.send(result)

    def _check(self) -> None:
        if self._is_cancelled:
            raise KeyboardInterrupt("stopped before the ranks had started.")

    def _open(self, request: wire.Open) -> wire.Opened:
        def check() -> None:
            self._step(0)
            self._check()

        self._source = self._source or LauncherSource(request.placement)
        launcher = self._source.launcher(request.options, check)
        self._mirror = Mirror(launcher.folder, request.placement.size)
        self._launcher = launcher
        return self._opened()

    def _opened(self) -> wire.Opened:
        assert self._launcher is not None
        return wire.Opened(self._launcher.folder, self._launcher.shared_memory, self._launcher.remote)

    def _gather(self, client: HostClient) -> None:
        assert self._launcher is not None
        self._launcher.gather(self._check, self._step, lambda note: client.send(wire.GatherNote(note)))

    def _report(self, inquiry: wire.Inquire) -> wire.WorldReport:
        greeting = self._in_charge.greeting if self._in_charge else None
        attached = None
        if greeting is not None and greeting.role is not wire.Role.STAND_IN:
            attached = greeting.who
        provider = ""
        if self._source and inquiry.asks_provider:
            provider = self._source.describe()
        mirror = self._mirror or Mirror("", 1)
        return wire.WorldReport(
            attached=attached,
            ranks=mirror.describe_ranks(),
            folder=self._launcher.folder if self._launcher else None,
            provider=provider,
            **mirror.describe_cell(),
        )

    def shut_down(self) -> None:
        """The connections close last, with the process. By that, a client knows that all is gone."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            if self._launcher is not None:
                self._launcher.close()
            if self._source is not None:
                self._source.close()
            warm_supervisors.close_all()
        finally:
            if self.last_words:
                with open(registry.path(self._name, "ended"), "w", encoding="utf-8") as file:
                    file.write(self.last_words)
            registry.remove(self._name, "sock", "json")
            self._stand_in.close()
