"""Passes a job's notes and states on to a named world's host, which has only the ranks' own output."""

from .._base import text
from .._launch.named import wire
from .._launch.named.link import HostLink
from .._pool.job import Job
from .._protocol import output, progress


class ViewRelay:
    def __init__(self, link: HostLink, job: Job, *, is_open: bool) -> None:
        """With `is_open`, the host has the job's view already, from the process that began it."""
        self._link = link
        self._job = job
        self._is_open = is_open
        self._sink = job.sink
        job.sink = self._pass_on

    def _pass_on(self, rank: int | None, event: progress.Event) -> None:
        self._sink(rank, event)
        if isinstance(event, progress.Began):
            self._is_open = True
            self._link.send(wire.OpenView(self._job.label, self._job.backlog()))
        elif self._is_open and not isinstance(event, output.Event):
            self._link.send(wire.Show(rank, event))

    def close(self, error: BaseException | None) -> None:
        self._job.sink = self._sink
        if self._is_open:
            self._link.send(wire.CloseView(None if error is None else text.summary(error)))
