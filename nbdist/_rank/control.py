"""The thread that answers the notebook while the main thread is busy or stuck."""

from __future__ import annotations

import os
import socket
import traceback
from dataclasses import replace

import psutil
import torch

from .._collectives import rank_sockets
from .._collectives.rank_process_groups import Groups
from .._environment.rank_device import Device
from .._output import rank_capture
from .._protocol import messages as m
from .._protocol.channel import Link
from .._tools import rank_completion
from .interrupts import Interrupts


class Control:
    def __init__(self, link: Link, groups: Groups, interrupts: Interrupts, device: Device, remote: bool) -> None:
        self._remote = remote
        self._link, self._groups, self._interrupts = link, groups, interrupts
        self._device, self._process = device, psutil.Process()
        self._process.cpu_percent()
        self.threads = torch.get_num_threads()  # the main thread's, which it keeps current

    def serve(self) -> None:
        self._link.send(0, m.Hello(os.getpid(), socket.gethostname(), self._device.address))
        while True:
            number, request = self._link.receive()
            try:
                self._link.send(number, self._answer(request))
            except Exception:
                traceback.print_exc()
                self._link.send(number, None)

    def _answer(self, request: m.Probe | m.Lookup | m.Pulse | m.Interrupt | m.Cut) -> object:
        if isinstance(request, m.Lookup):
            return rank_completion.answer(request)
        if isinstance(request, m.Pulse):
            cpu, memory = self._process.cpu_percent(), self._process.memory_info().rss
            return m.Vitals(rank_capture.running.is_set(), self.threads, cpu, memory, self._device.reserved())
        if isinstance(request, m.Cut):
            self._groups.cut(request.listeners)
            return m.Done()
        try:
            probe = request if isinstance(request, m.Probe) else m.Probe()
            activity = self._groups.counter.activity(self._interrupts.request, probe.traces, probe.brief)
            return (
                replace(activity, received=rank_sockets.received()) if self._remote and activity.pending else activity
            )
        finally:
            if isinstance(request, m.Interrupt):
                self._interrupts.send(request.request)
