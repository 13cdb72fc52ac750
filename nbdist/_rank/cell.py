"""Runs one cell or function, and reports all that it did."""

import asyncio
import inspect
import os
import sys
import traceback
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

from .._base import errors, sources, text
from .._collectives import rank_check
from .._compat import capabilities
from .._environment import warning_filters
from .._faults import rank_failures
from .._output import rank_capture
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.course import Course
from .._protocol.spill import Parcel
from .._serialize import pickling
from .._tools import rank_profiler
from .._tools.profiles import Profile
from .._variables import rank_fetch
from . import interlude, mapping
from .parts import RankParts

_RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"
_MAX_RESTARTS = "TORCHELASTIC_MAX_RESTARTS"


class Cells:
    def __init__(self, parts: RankParts) -> None:
        self._parts = parts

    def run(self, run: m.Run) -> m.Finished | m.Broken:
        """Commit the shipment, run the task, and report. Whatever the task raises goes into the report."""
        parts = self._parts
        python = run.task.python if isinstance(run.task, m.Source) else ""
        pid = os.getpid()
        failure = value = profile = None
        committed = False
        began_plain = False  # The cell had nothing but numbers and strings to start from.
        notes: list[str] = []
        error_frames: list[FrameType] = []

        self._begin(run)
        try:
            parts.variables.prepare(run.preamble)
            began_plain = not run.preamble.commit and parts.variables.are_atoms(run.names)
            committed = True
            parts.snapshots.follow_redefinitions()
            if not run.is_in_pause:
                parts.process.settings.begin()
            parts.process.patches.before_cell(python)
            with (
                interlude.leaving_no_trace(parts) if run.is_in_pause else nullcontext(),
                rank_check.checking(parts.caller, parts.groups) if run.check else nullcontext(),
                parts.observer.observing(run),
                parts.interrupts.allowed(),
            ):
                value, profile = self._perform_and_pack(run, notes)
        except BaseException as error:
            if os.getpid() != pid:  # The cell has forked, and this is the child, which must not become a second rank.
                os._exit(_exit_code(error))
            _keep_for_debugger(run, error)
            failure = rank_failures.pack(error, parts.writer.spill)
            error_frames = _frames_of_first_error(error)
        if os.getpid() != pid:
            os._exit(0)
        if failure is not None and parts.device.is_broken():
            rank_capture.end(run.serial)
            return m.Broken(failure)

        position = None if run.is_in_pause else parts.loops.end_cell(has_failed=failure is not None)
        parts.replicas.steps.end_cell(reversed(error_frames))
        parts.groups.end_cell()
        parts.snapshots.follow_redefinitions()
        parts.process.patches.after_cell(python)
        notes += [*parts.follower.notes(), *capabilities.new_notes()]
        writes = parts.variables.account(run.preamble)
        parts.device.give_back_cache()
        traffic = parts.groups.counter.traffic()
        memory = parts.device.resident()
        rank_capture.end(run.serial)
        may_be_plain = began_plain and not traffic.threads and not run.preamble.hide
        return m.Finished(
            failure=failure,
            value=value,
            committed=committed,
            writes=writes,
            traffic=traffic,
            memory=memory,
            notes=notes,
            profile=profile,
            plain=may_be_plain and parts.variables.are_atoms(run.names) and position is None,
            position=position,
        )

    def restore(self, request: s.Restore) -> s.Restored:
        """Restoring imports modules, which `%autoreload` must hear of as it would after a cell."""
        with self._parts.shell.cell():
            return self._parts.snapshots.restore(request)

    def _begin(self, run: m.Run) -> None:
        parts = self._parts
        parts.replicas.begin_cell(run.serial)
        parts.writer.spill = replace(parts.writer.spill, threshold=run.spill_threshold)
        rank_capture.begin()
        parts.groups.begin_cell(run.tally)
        parts.pausing.begin_cell(run)
        if not run.is_in_pause:
            self._count_restarts(run.course)

    def _count_restarts(self, course: Course) -> None:
        """Tell a retried cell so in the way that torchrun does. Code that has its own checkpoints may look at that."""
        if course.restarts and not course.resumes:
            rank_capture.rewind(0)
        added = {_RESTART_COUNT: course.restarts, _MAX_RESTARTS: course.restarts + course.retries}
        for name, more in added.items():
            os.environ[name] = str(int(self._parts.boot.environ.get(name, 0)) + more)

    def _perform_and_pack(self, run: m.Run, notes: list[str]) -> tuple[m.Value | None, Parcel | None]:
        """Return the task's result and its profile, each if it was asked for."""
        parts = self._parts
        profiles: list[Profile] = []
        spill = parts.writer.spill
        profiled = rank_profiler.profiled(parts.caller, run.profile, spill.folder, profiles, notes)
        with profiled if run.profile else nullcontext():
            parts.spare_descriptors.hold()
            if not run.is_in_pause:
                parts.pauses.begin_cell(run.planned_pauses)
            try:
                result = self._perform(run)
                parts.device.synchronize()  # The cell answers for all that it has queued.
            finally:
                parts.shell.console.end_cell()
                parts.pauses.end_cell()
                parts.spare_descriptors.release()
                parts.variables.identify_classes(run.serial)
        profile = pickling.dumps(profiles[0], spill) if profiles else None
        if not run.keep:
            return None, profile
        if result is None:
            return m.Value(), profile
        with warning_filters.muted():
            return rank_fetch.pack({"result": result}, spill), profile

    def _perform(self, run: m.Run) -> Any:
        parts = self._parts
        task = run.task
        if isinstance(task, m.Source):
            rewrite = partial(parts.loops.prepare, run) if run.course.has_safe_points else None
            filename = sources.cell_filename(run.serial)
            return parts.shell.run_source(task.python, filename, task.label, task.display, rewrite)
        if isinstance(task, m.Assign):
            parts.models.assign(self._load(task))
            return None
        with parts.shell.cell():
            function, args, kwargs = self._load(task)
            if task.mapped:
                return mapping.serve(function, parts.caller, parts.writer.spill, str(parts.device.torch))
            result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                return asyncio.run(result)
            return result

    def _load(self, task: m.Invoke | m.Assign) -> Any:
        try:
            return pickling.Loader(task.parcel, device=str(self._parts.device.torch)).load()
        except Exception as error:
            raise rank_failures.Unloadable(text.summary(error)) from None


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return 1


def _frames_of_first_error(error: BaseException) -> list[FrameType]:
    """List, outermost first, the frames of the exception with which the chain began."""
    first = errors.chain(error)[-1]
    return [frame for frame, _ in traceback.walk_tb(first.__traceback__)]


def _keep_for_debugger(run: m.Run, error: BaseException) -> None:
    """Leave the error where a post-mortem looks for it, unless it comes from code that nbdist wrote."""
    if isinstance(run.task, m.Source) and run.task.is_tool:
        return
    sys.last_type = type(error)
    sys.last_value = error
    sys.last_traceback = error.__traceback__
