"""Notes what passes between the client in charge and the ranks, as far as the next client will need it."""

import copy
from typing import Any

from .._base import debug_log
from .._launch.launcher import News, Said, Woken
from .._launch.named import wire
from .._output.transcript import Transcript
from .._output.widget_mirror import WidgetMirror
from .._pool.logs import Logs
from .._pool.process import RankProcess
from .._protocol import messages as m
from .._protocol import output, pauses
from .._protocol import regrouping as r
from .._protocol import snapshots as s
from .._protocol.channel import Peer
from .._protocol.safe_points import Offer

_PAUSES = (s.Mark, pauses.Paused, Offer)


class Mirror:
    """Serves one set of ranks."""

    def __init__(self, folder: str, size: int) -> None:
        self.marker = b""
        self.last_number = 0
        self.runs: dict[int, wire.SentRun] = {}
        self._processes: dict[int, RankProcess] = {}
        self._devices: dict[int, str] = {}
        self._questions: dict[tuple[int, int], Said] = {}  # by rank and number, those that wait for an answer
        self._runs_in_pause: dict[Peer, int] = {}  # the numbers of those that are under way
        self._in_interlude: set[int] = set()  # the ranks whose output does not belong to the view's cell
        self._listeners: list[Said] = []
        self._logs = Logs(folder, size)
        self._widgets = WidgetMirror(lambda *_: None)
        self._label: str | None = None
        self._transcript = Transcript(self._widgets)

    # To the ranks

    def note_start(self, boot: m.Boot) -> None:
        self.marker = boot.marker
        self._processes[boot.rank] = RankProcess.new(boot, keeps_files=True)
        self._devices[boot.rank] = boot.device
        self._forget_questions(boot.rank)
        self._in_interlude.discard(boot.rank)

    def _forget_questions(self, rank: int) -> None:
        self._questions = {key: said for key, said in self._questions.items() if said.peer.rank != rank}

    def note_sent(self, peer: Peer, number: int, message: object) -> None:
        if isinstance(message, m.Request):
            self.last_number = max(self.last_number, number)
        else:
            self._questions.pop((peer.rank, number), None)
        if isinstance(message, m.Run) and message.is_in_pause:
            self._runs_in_pause[peer] = number
        elif isinstance(message, m.Run):
            self.runs[peer.rank] = wire.SentRun(message.serial, number, None)
        elif isinstance(message, r.Join):
            self._listeners = [said for said in self._listeners if said.peer.rank != peer.rank]

    def note_killed(self, rank: int) -> None:
        self._processes[rank].killed = self._processes[rank].killed or "by nbdist"

    # From the ranks

    def note_news(self, news: News) -> None:
        if isinstance(news, Said):
            self._note_said(news)
        elif not isinstance(news, Woken) and news.rank in self._processes:
            for event in self._processes[news.rank].take(news):
                with debug_log.ignoring_errors("keeping a rank's output"):
                    self._show(news.rank, event)

    def _note_said(self, said: Said) -> None:
        rank = said.peer.rank
        message = said.message
        process = self._processes.get(rank)
        if process is None or said.peer.life != process.life:
            return
        if isinstance(message, m.Hello):
            process.greet(said.peer.role, message)
        elif isinstance(message, m.Listeners):
            self._listeners.append(said)
        elif isinstance(message, m.Request):
            if said.number:
                self._questions[rank, said.number] = said
        elif rank in self.runs and self.runs[rank].number == said.number:
            self.runs[rank] = self.runs[rank]._replace(reply=message)
            self._forget_questions(rank)
        elif self._runs_in_pause.get(said.peer) == said.number:
            del self._runs_in_pause[said.peer]

    def _show(self, rank: int, event: output.Event) -> None:
        if isinstance(event, output.Text):
            self._logs.add(rank, event.text)
        if isinstance(event, output.InterludeEdge) and event.is_over:
            self._in_interlude.discard(rank)
        elif isinstance(event, output.InterludeEdge):
            self._in_interlude.add(rank)
        elif not self._widgets.take(rank, event) and not self._transcript.ended and rank not in self._in_interlude:
            self._transcript(rank, event)

    def take_pauses(self) -> list[Said]:
        """Return the pauses that ranks wait in, which a client that has gone will never end.

        One that is planned stays for the next client, since the cell must not go on without its change.
        """
        waiting = [said for said in self._questions.values() if isinstance(said.message, _PAUSES)]
        ended = [said for said in waiting if not getattr(said.message, "is_planned", False)]
        for said in ended:
            del self._questions[said.peer.rank, said.number]
        return ended

    def take_runs_in_pause(self) -> dict[Peer, int]:
        runs = self._runs_in_pause
        self._runs_in_pause = {}
        return runs

    # The view

    def note_view(self, message: wire.OpenView | wire.Show | wire.CloseView) -> None:
        if isinstance(message, wire.Show):
            if not self._transcript.ended:
                self._transcript(message.rank, message.event)
        elif isinstance(message, wire.CloseView):
            self._transcript.end(message.error)
        else:
            self._label = message.label
            self._transcript = Transcript(self._widgets)
            self._transcript.carry_on(message.backlog, is_known=False)

    # For clients

    def processes(self) -> dict[int, RankProcess]:
        processes = copy.deepcopy(self._processes)
        for process in processes.values():
            for reader in process.readers.values():
                reader.keeps_files = False
        return processes

    def unheard(self) -> list[Said]:
        return [*self._listeners, *self._questions.values()]

    def view(self) -> wire.KeptView | None:
        if self._label is None:
            return None
        transcript = self._transcript
        return wire.KeptView(
            self._label, transcript.backlog(), self._widgets.models(), transcript.error, transcript.ended
        )

    def describe_ranks(self) -> list[wire.RankReport]:
        reports = []
        for rank, process in sorted(self._processes.items()):
            if process.died is not None:
                state = "dead"
            elif rank in self.runs and self.runs[rank].reply is None and self._is_running():
                state = "busy"
            else:
                state = "idle"
            reports.append(wire.RankReport(rank, state, process.pid, process.host, self._devices[rank]))
        return reports

    def _is_running(self) -> bool:
        return self._label is not None and not self._transcript.ended

    def describe_cell(self) -> dict[str, Any]:
        """Return the fields of a `WorldReport` that are about the cell."""
        transcript = self._transcript
        reports = (pane.reports[-1] for _, pane in sorted(transcript.panes.items()) if pane.reports)
        return {
            "cell": self._label,
            "is_running": self._is_running(),
            "seconds": transcript.seconds if self._label else 0.0,
            "error": transcript.error,
            "notes": transcript.notes,
            "last_report": next(reports, {}),
        }
