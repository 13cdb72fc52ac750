"""Runs one cell or function, and reports all that it did."""

import asyncio
import inspect
import os
import sys
import traceback
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from .._base import errors, sources, text
from .._collectives import rank_check
from .._collectives.rank_process_groups import RankGroups
from .._compat import capabilities
from .._environment import warning_filters
from .._environment.rank_device import Device
from .._environment.rank_process_state import StateFollower
from .._faults import rank_failures
from .._faults.rank_replicas import Replicas
from .._output import rank_capture
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.channel import Caller
from .._protocol.output import Writer
from .._protocol.spill import Parcel
from .._serialize import pickling
from .._snapshots.rank_process import Process
from .._snapshots.rank_snapshots import Snapshots
from .._tools import rank_profiler
from .._tools.profiles import Profile
from .._variables import rank_fetch
from .._variables.rank_parallel import ParallelModels
from .._variables.rank_variables import Variables
from . import mapping
from .interrupts import Interrupts
from .pauses import Pauses
from .reserves import Descriptors
from .shell import RankShell


@dataclass
class Cells:
    shell: RankShell
    variables: Variables
    follower: StateFollower
    groups: RankGroups
    replicas: Replicas
    interrupts: Interrupts
    writer: Writer
    caller: Caller
    device: Device
    spare: Descriptors
    models: ParallelModels
    snapshots: Snapshots
    pauses: Pauses
    process: Process

    def run(self, run: m.Run) -> m.Finished | m.Broken:
        self.replicas.begin_cell(run.serial)
        self.writer.spill = replace(self.writer.spill, threshold=run.spill_threshold)
        failure = value = profile = None
        notes: list[str] = []
        pid, committed, plain, frames = os.getpid(), False, False, []
        python = run.task.python if isinstance(run.task, m.Source) else ""
        rank_capture.running.set()
        self.groups.begin_cell(run.tally)
        try:
            self.variables.prepare(run.preamble)
            committed, plain = True, not run.preamble.commit and self.variables.are_atoms(run.names)
            self.snapshots.follow_redefinitions()
            self.process.settings.begin()
            self.process.patches.before_cell(python)
            with (
                rank_check.checking(self.caller, self.groups) if run.check else nullcontext(),
                self.interrupts.allowed(),
            ):
                value, profile = self._measure(run, notes)
        except BaseException as error:
            if os.getpid() != pid:  # the cell forked, and this is the child
                os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
            if not (isinstance(run.task, m.Source) and run.task.is_tool):
                sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
            failure = rank_failures.pack(error, self.writer.spill)
            frames = [frame for frame, _ in traceback.walk_tb(errors.chain(error)[-1].__traceback__)]
        if os.getpid() != pid:
            os._exit(0)
        if failure is not None and self.device.is_broken():
            rank_capture.end(run.serial)
            return m.Broken(failure)
        self.replicas.steps.end_cell(reversed(frames))
        self.groups.end_cell()
        self.snapshots.follow_redefinitions()
        self.process.patches.after_cell(python)
        notes += [*self.follower.notes(), *capabilities.new_notes()]
        writes = self.variables.account(run.preamble)
        with suppress(RuntimeError):  # a sticky CUDA error is the repair's to find
            self.device.tidy()
        traffic, memory = self.groups.counter.traffic(), self.device.resident()
        rank_capture.end(run.serial)
        plain = plain and not traffic.threads and not run.preamble.hide and self.variables.are_atoms(run.names)
        return m.Finished(failure, value, committed, writes, traffic, memory, notes, profile, plain)

    def restore(self, request: s.Restore) -> s.Restored:
        """Restoring imports modules, which `%autoreload` must hear of as it would after a cell."""
        with self.shell.cell():
            return self.snapshots.restore(request)

    def _measure(self, run: m.Run, notes: list[str]) -> tuple[m.Value | None, Parcel | None]:
        found: list[Profile] = []
        spill = self.writer.spill
        profiled = rank_profiler.profiled(self.caller, run.profile, spill.folder, found, notes)
        with profiled if run.profile else nullcontext():
            self.spare.hold()
            self.pauses.begin_cell()
            try:
                result = self._perform(run)
                self.device.synchronize()  # so that the cell answers for all that it has queued
            finally:
                self.shell.console.end_cell()
                self.pauses.end_cell()
                self.spare.release()
                self.variables.identify_classes(run.serial)
        profile = pickling.dumps(found[0], spill) if found else None
        if result is None or not run.keep:
            return m.Value() if run.keep else None, profile
        with warning_filters.muted():
            return rank_fetch.pack({"result": result}, spill), profile

    def _perform(self, run: m.Run) -> Any:
        task, result = run.task, None
        if isinstance(task, m.Source):
            result = self.shell.run_source(task.python, sources.cell_filename(run.serial), task.label, task.display)
        elif isinstance(task, m.Invoke):
            with self.shell.cell():
                function, args, kwargs = self._load(task)
                if task.mapped:
                    return mapping.serve(function, self.caller, self.writer.spill, str(self.device.torch))
                result = function(*args, **kwargs)
                if inspect.iscoroutine(result):
                    result = asyncio.run(result)
        else:
            self.models.assign(self._load(task))
        return result

    def _load(self, task: m.Invoke | m.Assign) -> Any:
        try:
            return pickling.Loader(task.parcel, device=str(self.device.torch)).load()
        except Exception as error:
            raise rank_failures.Unloadable(text.summary(error)) from None
