"""The thread that answers the notebook while the main thread is busy or stuck."""

import math
import os
import socket
import time
import traceback
from contextlib import suppress
from dataclasses import replace

import psutil
import torch

from .._collectives import rank_sockets
from .._output import rank_capture
from .._protocol import inspections
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.channel import Link
from .._protocol.traffic import Activity
from .._tools import rank_completion
from .cell import Cells


class Control:
    def __init__(self, link: Link, cells: Cells, remote: bool) -> None:
        self._link, self._remote, self._process = link, remote, psutil.Process()
        self._groups, self._interrupts, self._steps = cells.groups, cells.interrupts, cells.replicas.steps
        self._device, self._spare, self._snapshots = cells.device, cells.spare, cells.snapshots
        self._pauses = cells.pauses
        self._process.cpu_percent()
        self.threads = torch.get_num_threads()  # the main thread's, which it keeps current

    def serve(self) -> None:
        handlers = [
            m.Complete.answered_by(rank_completion.complete),
            m.Describe.answered_by(rank_completion.describe),
            m.Pulse.answered_by(self._pulse),
            m.Probe.answered_by(self._probe),
            m.Interrupt.answered_by(self._interrupt),
            m.Hold.answered_by(self._steps.hold),
            s.Abandon.answered_by(self._abandon),
            s.Prune.answered_by(self._snapshots.prune),
            m.Cut.answered_by(self._cut),
            inspections.Expect.answered_by(self._pauses.expect),
        ]
        self._link.send(0, m.Hello(os.getpid(), socket.gethostname(), self._device.address))
        while True:
            number, request = self._link.receive()
            try:
                self._link.send(number, dict(handlers)[type(request)](request))
            except Exception as error:
                traceback.print_exc()
                self._link.send(number, m.Failure(type(error).__name__, str(error), "", None, time.time(), ()))

    def _pulse(self, _: m.Pulse) -> m.Vitals:
        cpu, memory = 0.0, self._device.resident()
        with suppress(OSError):  # no descriptor is left
            cpu = self._process.cpu_percent()
        return m.Vitals(rank_capture.running.is_set(), self.threads, cpu, memory, self._device.reserved())

    def _probe(self, probe: m.Probe) -> Activity:
        activity = self._groups.counter.activity(self._interrupts.request, probe.traces, probe.brief)
        received = rank_sockets.received() if self._remote and activity.pending else 0
        return replace(
            activity, memory=self._device.resident(), received=received, deferring=self._interrupts.deferring
        )

    def _cut(self, request: m.Cut) -> m.Done:
        self._spare.release()
        return self._groups.cut(request)

    def _interrupt(self, request: m.Interrupt) -> Activity:
        self._spare.release()
        try:
            return self._probe(m.Probe())
        finally:
            if request.request == self._interrupts.request:
                self._steps.stop_after(request.after_step or math.inf)
            if not request.after_step:
                self._interrupts.send(request.request, request.urgent)

    def _abandon(self, request: s.Abandon) -> m.Done:
        self._interrupts.abandon(request.request)
        return m.Done()
