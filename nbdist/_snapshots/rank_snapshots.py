"""Answers the requests about stored state."""

import gc
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from .._base import collector
from .._collectives.rank_process_groups import RankGroups
from .._compat import rank_groups, rank_stored
from .._environment import hardware
from .._faults import rank_failures
from .._faults.rank_families import Families
from .._protocol import messages as m
from .._protocol import saved_files
from .._protocol import snapshots as s
from .._protocol.channel import Caller
from .._protocol.output import Writer
from .._protocol.spill import Parcel
from .._protocol.stored_bytes import Sources
from .._variables.rank_variables import Variables
from . import (
    rank_folder,
    rank_inventory,
    rank_loading,
    rank_memory_kinds,
    rank_records,
    rank_rehearsal,
    rank_state_dicts,
)
from .rank_into import Into
from .rank_process import Process
from .rank_rebuilding import Context
from .rank_restoring import Restoration
from .rank_sources import ChunkReader
from .rank_survey import ObjectSurvey

# Up to so much on each rank, the next cell always waits for the snapshot.
SMALL_BYTES = 32 << 20
SMALL_OBJECTS = 20_000


class _BegunSurvey(NamedTuple):
    """What the second half of a survey needs from the first. See `Manifest`."""

    request: s.Survey
    edited: frozenset[int]
    written: frozenset[str]


class Snapshots:
    def __init__(
        self,
        namespace: dict[str, Any],
        variables: Variables,
        groups: RankGroups,
        families: Families,
        process: Process,
        folder: str,
    ) -> None:
        self.announce: Callable[[m.Message], None] = lambda message: None
        self._namespace = namespace
        self._variables = variables
        self._groups = groups
        self._families = families
        self._process = process
        self._folder = folder
        self._store = os.path.join(folder, "snapshots")
        self._store_name = f"{socket.gethostname()}:{folder}"
        self._room = 0
        self._survey: ObjectSurvey | None = None
        self._records: dict[str, s.VariableRecord] = {}  # of the last survey of all variables
        self._is_large = False
        self._begun: _BegunSurvey | None = None
        self._written: list[str] = []  # the files that the last Write completed
        # What a Restore has taken out of the variables is kept alive, in case the restore has to be taken back.
        self._replaced: list[ObjectSurvey] = []
        self._lives: dict[int, rank_records.Lives] = {}
        self._loaded_classes: WeakValueDictionary[str, type] = WeakValueDictionary()

    def before(self, request: m.Request[Any]) -> None:
        """A survey holds the variables' objects, so it must be gone before a cell runs."""
        if request.keeps_survey:
            return
        self._close_survey()
        if self._replaced and not isinstance(request, s.Survey | s.Weigh):
            while self._replaced:
                self._replaced.pop().close()
            gc.collect()

    def _new_survey(self, values: dict[str, Any], *, for_folder: bool) -> ObjectSurvey:
        return ObjectSurvey(values, self._variables.twins, self._families, self._process.device, for_folder=for_folder)

    def _close_survey(self) -> None:
        if self._survey is not None:
            self._survey.close()
        self._survey = None

    def surveyed(self) -> ObjectSurvey:
        if self._survey is None:
            raise RuntimeError("another request came in between")
        return self._survey

    # Taking

    def survey(self, request: s.Survey) -> s.Manifest:
        self._take_apart(request)
        return self.finish_survey(s.FinishSurvey())

    def weigh(self, request: s.Weigh) -> s.Weight:
        survey = self._take_apart(request.survey)
        self._room = self._room or hardware.safe_room(self._folder)
        manifest = None
        if survey.memory.size <= s.CHUNK and not self._is_large:
            manifest = self.finish_survey(s.FinishSurvey())
        return s.Weight(
            samples=survey.memory.samples(survey.buffers()),
            size=survey.memory.size,
            effort=survey.effort,
            is_large=self._is_large,
            store=self._store_name,
            room=self._room,
            files=self._written,
            manifest=manifest,
        )

    def _take_apart(self, request: s.Survey) -> ObjectSurvey:
        if request.in_cell != self._variables.in_cell:
            raise RuntimeError("the rank has left the cell")
        edited: frozenset[int] = frozenset()
        written: set[str] = set()
        of_process = {}
        self._is_large = False
        if request.whole:
            if self._variables.has_long_check_due():  # That check comes first, and no cell should wait for it.
                self._become_large()
            edited, written = self._variables.unreported(request.copies)
            of_process = self._process.capture()
        values = self._variables.by_age(request.names | written | request.copies) | of_process
        self._close_survey()
        with collector.paused():
            self._survey = survey = self._new_survey(values, for_folder=request.for_folder)
            survey.on_growth = self._check_size
            survey.add({*request.names, *written, *of_process})
            if request.rehearse:
                rank_rehearsal.rehearse(survey, self._context(Sources(), {}))
            rank_records.add_state_dicts(survey)
        self._begun = _BegunSurvey(request, edited, frozenset(written))
        return survey

    def finish_survey(self, _: s.FinishSurvey) -> s.Manifest:
        survey = self.surveyed()
        assert self._begun is not None
        request, edited, written = self._begun
        with collector.paused():
            records = rank_records.of(survey, self._variables.twins, self._families, self._records)
            if request.whole:
                self._records = records
            if request.number:
                self._lives = {number: lives for number, lives in self._lives.items() if number in request.remembered}
                self._lives[request.number] = rank_records.Lives(survey)
        return s.Manifest(
            records=records,
            groups=self._groups.specs(),
            names_used=rank_groups.names_used(),
            edited=edited,
            written=written,
            store=self._store_name,
        )

    def _check_size(self) -> None:
        survey = self.surveyed()
        if survey.memory.size > SMALL_BYTES or survey.effort > SMALL_OBJECTS:
            self._become_large()

    def _become_large(self) -> None:
        if not self._is_large:
            self._is_large = True
            self.announce(s.Large())

    def mark(self, caller: Caller, writer: Writer) -> None:
        """Carry out `nbdist.snapshot()`: pause the cell, and answer the notebook's requests until it has a snapshot.

        The all-reduce turns a call that only some ranks make into a deadlock that the notebook can see.
        """
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("nbdist.snapshot() must be called by the cell itself, and not by a thread")
        dist.all_reduce(torch.zeros(1, device="cpu"))
        with self.serving(writer) as serve:
            caller.ask(s.Mark(), serve)

    @contextmanager
    def serving(self, writer: Writer) -> Iterator[Callable[[Any], object]]:
        """In the middle of a cell, yield the function that answers the requests of a snapshot or a save."""
        self._variables.identify_classes(self._families.serial)
        try:
            yield partial(rank_failures.answer, dict(self.storing_handlers()), writer.spill)
        finally:
            self._close_survey()

    def storing_handlers(self) -> list[m.Handler]:
        return [
            s.Survey.answered_by(self.survey),
            s.Weigh.answered_by(self.weigh),
            s.FinishSurvey.answered_by(self.finish_survey),
            s.Write.answered_by(self.write),
            s.ListTensors.answered_by(self.list_tensors),
            s.Export.answered_by(self.export),
            saved_files.SignFile.answered_by(rank_folder.sign),
            saved_files.WritePieces.answered_by(lambda request: rank_folder.write(request, self.surveyed())),
        ]

    def list_tensors(self, _: s.ListTensors) -> s.Tensors:
        return rank_state_dicts.Listing(self.surveyed()).found

    def write(self, request: s.Write) -> m.Done:
        self._written = []
        os.makedirs(self._store, 0o700, exist_ok=True)
        for name, chunks in request.files.items():
            self._write(os.open(os.path.join(self._store, name), os.O_WRONLY | os.O_CREAT, 0o600), chunks)
            self._written.append(name)
        self._close_survey()
        return m.Done()

    def export(self, request: s.Export) -> Parcel:
        descriptor, path = tempfile.mkstemp(dir=self._folder, prefix="spill-")
        try:
            self._write(descriptor, request.chunks)
        except BaseException:
            os.unlink(path)
            raise
        return Parcel((os.path.getsize(path),), path=path)

    def _write(self, descriptor: int, chunks: Iterable[int]) -> None:
        with open(descriptor, "wb", buffering=1 << 18) as file:
            for chunk in chunks:
                self.surveyed().memory.write(chunk, file)

    def prune(self, request: s.Prune) -> m.Done:
        """Called on the control thread."""
        for name in request.files:
            with suppress(OSError):
                os.unlink(os.path.join(self._store, name))
        return m.Done()

    # Restoring

    def restore(self, request: s.Restore) -> s.Restored:
        """Restore variables beside the present ones, so that a failure loses nothing.

        If the device cannot hold both, free the present ones and try once more.
        """
        living = self.surveyed()
        living.on_growth = lambda: None
        self._survey = None
        self._replaced.append(living)
        sys.last_type = sys.last_value = sys.last_traceback = None  # the frames of a failed cell hold old values
        try:
            return self._restore(request, living)
        except torch.OutOfMemoryError:
            if request.borrowed:
                raise
        self._replaced.pop().close()
        self._variables.replace({}, (*request.bind, *request.unbind), release=request.release)
        gc.collect()
        standing = self._variables.by_age(request.standing)
        living = self._new_survey(standing, for_folder=request.from_folder)
        self._replaced.append(living)
        living.add(standing)
        return self._restore(request, living)

    def _restore(self, request: s.Restore, living: ObjectSurvey) -> s.Restored:
        context = self._context(request.sources, request.groups)
        lives = self._lives.get(request.survey or 0)
        with collector.paused():
            restoration = Restoration(request, living, self._records, lives, context)
            values = restoration.values
            for name in _code_first(request):
                restoration.restore(name)
                if name == s.SETTINGS and name in values:
                    self._process.restore_settings(values.pop(name), is_undo=request.survey is not None)
                elif name != s.PROCESS and name in values:
                    self._namespace[name] = values[name]
            twins = restoration.conclude()
        restoration.outcome.twins = frozenset(dict(twins))
        if s.PROCESS in values:
            self._process.restore_generators(values.pop(s.PROCESS), request.reseed)
        self._variables.replace(
            values, request.unbind, order=request.order, release=request.release, twins=twins, edited=request.edited
        )
        if request.from_folder:
            self._finish_load(values)
        return restoration.outcome

    def restore_version_1(self, request: s.RestoreVersion1) -> s.Restored:
        context = self._context(request.sources, request.groups)
        with collector.paused():
            values, outcome = rank_loading.load(request, self._namespace, context)
        self._variables.replace(values, (), order=request.records)
        self._finish_load(values)
        return outcome

    def load_state_dicts(self, request: s.LoadStateDicts) -> s.Restored:
        models = rank_state_dicts.models_in(self.surveyed())
        return Into(self._namespace, models, ChunkReader(request.sources, self._store, self._process.device)).load(
            request
        )

    def _context(self, sources: Sources, groups: dict[str, str]) -> Context:
        reader = ChunkReader(sources, self._store, self._process.device)
        return Context(reader, self._families, groups, sources.era)

    def _finish_load(self, values: dict[str, Any]) -> None:
        rank_memory_kinds.page_again(values.values(), self._process.device)
        self._loaded_classes.update({name: value for name, value in values.items() if issubclass(type(value), type)})

    def follow_redefinitions(self) -> None:
        """A class that came with saved state gives its instances to the first that is defined under its name."""
        for name, old in list(self._loaded_classes.items()):
            new: Any = self._namespace.get(name)
            if issubclass(type(new), type) and new is not old:
                del self._loaded_classes[name]
                for holder in gc.get_referrers(old):
                    with suppress(TypeError):  # another layout, or an enum
                        if type(holder) is old:
                            object.__setattr__(holder, "__class__", new)
                rank_stored.rebase_fsdp_classes(old, new)

    def list_variables(self, request: s.ListVariables) -> dict[str, s.Variable]:
        return {name: rank_inventory.describe(value) for name, value in self._variables.by_age(request.names).items()}


def _code_first(request: s.Restore) -> list[str]:
    """The settings may say where to import from, and a `__setstate__` may read any function, module or number."""
    records = request.borrowed | request.records
    is_early = {name: bool(records[name].traits & {s.DEFINITION, s.IMPORT, s.ATOM}) for name in request.bind}
    return sorted(request.bind, key=lambda name: (name != s.SETTINGS, not is_early[name]))
