"""The thread that answers the notebook while the main thread is busy or stuck."""

import logging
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
from .._protocol import messages as m
from .._protocol import pauses, safe_points
from .._protocol import snapshots as s
from .._protocol.traffic import Activity
from .._tools import rank_completion
from .parts import RankParts

_log = logging.getLogger(__name__)


class ControlThread:
    def __init__(self, parts: RankParts) -> None:
        self._parts = parts
        self._link = parts.connect(m.CONTROL)
        self._process = psutil.Process()
        self._process.cpu_percent()  # Each call measures from the one before.
        self.torch_threads = torch.get_num_threads()  # torch keeps this for each thread, so the main one updates it.

    def serve(self) -> None:
        handlers = dict(self._handlers())
        self._link.send(0, m.Hello(pid=os.getpid(), host=socket.gethostname(), gpu=self._parts.device.address))
        while True:
            number, request = self._link.receive()
            try:
                self._link.send(number, handlers[type(request)](request))
            except Exception as error:
                traceback.print_exc()
                self._link.send(number, _failure(error))
            # The record comes after the reply, which must not wait for a stream that the main thread has locked.
            _log.debug("The control thread has handled %s #%s.", type(request).__name__, number)

    def _handlers(self) -> list[m.Handler]:
        return [
            m.Complete.answered_by(rank_completion.complete),
            m.Describe.answered_by(rank_completion.describe),
            m.Pulse.answered_by(self._pulse),
            m.Probe.answered_by(self._probe),
            m.Interrupt.answered_by(self._interrupt),
            m.Hold.answered_by(self._parts.replicas.steps.hold),
            s.Abandon.answered_by(self._abandon),
            s.Prune.answered_by(self._parts.snapshots.prune),
            m.Brace.answered_by(self._parts.groups.brace),
            m.Cut.answered_by(self._cut),
            pauses.Expect.answered_by(self._parts.pauses.expect),
            safe_points.WantPause.answered_by(self._parts.pausing.want),
        ]

    def _pulse(self, _: m.Pulse) -> m.Vitals:
        device = self._parts.device
        memory = device.resident()
        cpu = 0.0
        with suppress(OSError):  # No descriptor is left.
            cpu = self._process.cpu_percent()
        return m.Vitals(
            busy=rank_capture.running.is_set(),
            threads=self.torch_threads,
            cpu=cpu,
            memory=memory,
            gpu_memory=device.reserved(),
        )

    def _probe(self, probe: m.Probe) -> Activity:
        parts = self._parts
        activity = parts.groups.counter.activity(parts.interrupts.request, probe.traces, probe.brief)
        received = 0
        if parts.boot.remote and activity.pending:
            received = rank_sockets.received()
        memory = parts.device.resident()
        return replace(activity, memory=memory, received=received, deferring=parts.interrupts.deferring)

    def _cut(self, request: m.Cut) -> m.Done:
        self._parts.spare_descriptors.release()
        return self._parts.groups.cut(request)

    def _interrupt(self, request: m.Interrupt) -> Activity:
        """The reply tells where the main thread was just before the interrupt."""
        interrupts = self._parts.interrupts
        self._parts.spare_descriptors.release()
        try:
            return self._probe(m.Probe())
        finally:
            if request.request == interrupts.request:
                self._parts.replicas.steps.stop_after(request.after_step or math.inf)
            if not request.after_step:
                interrupts.send(request.request, request.urgent)

    def _abandon(self, request: s.Abandon) -> m.Done:
        self._parts.interrupts.abandon(request.request)
        return m.Done()


def _failure(error: Exception) -> m.Failure:
    kind = type(error).__name__
    return m.Failure(kind=kind, message=str(error), traceback="", exception=None, time=time.time(), stack=())
