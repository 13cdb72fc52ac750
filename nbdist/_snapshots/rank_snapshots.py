"""Answers the requests about stored state."""

import gc
import os
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from .._base import collector, text
from .._collectives.rank_process_groups import RankGroups
from .._compat import rank_groups, rank_stored, torch_values
from .._environment import hardware
from .._faults import rank_failures
from .._faults.rank_families import Families
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.channel import Caller
from .._protocol.output import Writer
from .._protocol.spill import Parcel
from .._serialize import memory
from .._variables import rank_references
from .._variables.rank_variables import Variables
from . import rank_generators
from .rank_loading import Loading
from .rank_survey import Survey

_MOST_ROOM = 64 << 30


class Snapshots:
    def __init__(
        self,
        namespace: dict[str, Any],
        variables: Variables,
        groups: RankGroups,
        families: Families,
        device: torch.device,
        folder: str,
    ) -> None:
        self._namespace, self._variables, self._groups, self._families = namespace, variables, groups, families
        self._device, self._folder, self._store = device, folder, os.path.join(folder, "snapshots")
        self._modules_at_start, self._room = set(sys.modules), 0
        self._imported = 0, list[str]()  # with the number of all modules at that time
        self._survey: Survey | None = None
        self._loaded_classes: WeakValueDictionary[str, type] = WeakValueDictionary()

    def release(self) -> None:
        """A survey holds the variables' objects, so it must be gone before a cell runs."""
        if self._survey is not None:
            self._survey.close()
        self._survey = None

    def survey(self, request: s.Survey) -> s.Manifest:
        if request.in_cell != self._variables.in_cell:
            raise RuntimeError("the rank has left the cell")
        names, edited, written = set(request.names), frozenset[int](), set[str]()
        if request.whole:
            edited, written = self._variables.unreported(request.copies)
            names |= written | {s.PROCESS}
        values = self._variables.by_age(names | request.copies) | (
            {s.PROCESS: rank_generators.capture(self._device, self._imports())} if request.whole else {}
        )
        with collector.paused(), self._families.looked_up():
            self._survey = survey = Survey(values, self._variables.twins, self._families, self._device)
            survey.add(names)
        self._room = self._room or self._find_room()
        where = (f"{socket.gethostname()}:{self._folder}", self._room, survey.labels() if request.labelled else {})
        return s.Manifest(
            survey.ordered(),
            survey.refused,
            self._groups.specs(),
            rank_groups.names_used(),
            edited,
            frozenset(written),
            *where,
        )

    def mark(self, caller: Caller, writer: Writer) -> None:
        """The barrier turns a call that only some ranks make into a deadlock that the notebook can see."""
        handlers = dict([s.Survey.answered_by(self.survey), s.Write.answered_by(self.write)])
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("nbdist.snapshot() must be called by the cell itself, and not by a thread")
        dist.all_reduce(torch.zeros(1, device="cpu"))
        self._variables.identify_classes(self._families.serial)
        try:
            caller.ask(s.Mark(), partial(rank_failures.answer, handlers, writer.spill))
        finally:
            self.release()

    def _find_room(self) -> int:
        free = shutil.disk_usage(self._folder).free
        return min(
            _MOST_ROOM, free // 2, hardware.available_memory() // 4 if hardware.is_in_memory(self._folder) else free
        )

    def _imports(self) -> list[str]:
        """The submodules that cells have imported, which no variable need hold."""
        if self._imported[0] != len(sys.modules):
            self._imported = len(sys.modules), sorted(sys.modules.keys() - self._modules_at_start)
        own = tuple(f"{value.__name__}." for value in self._namespace.values() if type(value) is type(sys))
        return [name for name in self._imported[1] if name.startswith(own)]

    def write(self, request: s.Write) -> m.Done:
        os.makedirs(self._store, 0o700, exist_ok=True)
        for name, chunks in request.files.items():
            self._write(os.open(os.path.join(self._store, name), os.O_WRONLY | os.O_CREAT, 0o600), b"", chunks)
        self.release()
        return m.Done()

    def export(self, request: s.Export) -> Parcel:
        descriptor, path = tempfile.mkstemp(dir=self._folder, prefix="spill-")
        try:
            self._write(descriptor, request.head, request.chunks)
        except BaseException:
            os.unlink(path)
            raise
        return Parcel((os.path.getsize(path),), path=path)

    def _write(self, descriptor: int, head: bytes, chunks: Iterable[int]) -> None:
        with open(descriptor, "wb", buffering=1 << 18) as file:
            if self._survey is None:
                raise RuntimeError("another request came in between")
            file.write(head)
            for chunk in chunks:
                self._survey.memory.write(chunk, file)

    def prune(self, request: s.Prune) -> m.Done:
        """Called on the control thread."""
        for name in request.files:
            with suppress(OSError):
                os.unlink(os.path.join(self._store, name))
        return m.Done()

    def restore(self, request: s.Restore) -> dict[str, str]:
        """The old values go only once the new ones have loaded, unless the device cannot hold both."""
        needed = {name for record in request.records.values() for name in record.needs} - request.records.keys()
        live = self._survey.parts(needed) if self._survey else {}
        self.release()
        sys.last_type = sys.last_value = sys.last_traceback = None  # the frames of a failed cell hold old values
        try:
            failed = self._restore(request, live, torch.OutOfMemoryError)
        except torch.OutOfMemoryError:
            failed = None
        if failed is None:
            self._variables.replace({}, (*request.bind, *request.unbind), request)
            gc.collect()
            failed = self._restore(request, live, ())
        gc.collect()
        return failed

    def _restore(self, request: s.Restore, live: dict[str, Any], fatal: Any) -> dict[str, str]:
        loading = Loading(request, self._store, self._families, self._device)
        for name, (objects, regions) in live.items():
            loading.objects[name], loading.regions[name] = objects, regions
        for name, record in request.records.items() if request.saved else ():
            if s.DEFINITION in record.traits and name not in request.bind and name in self._namespace:
                loading.standing[name] = self._namespace[name]
        values, failed = {}, {}
        with collector.paused():
            for name in request.bind:
                try:
                    values[name] = loading.get(name)
                except Exception as error:
                    if isinstance(error, fatal):
                        raise
                    failed[name] = text.shorten(text.summary(error), 200)
        process, others = values.pop(s.PROCESS, None), values.pop(s.OTHERS, None)
        loaded = [(name, record) for name, record in request.records.items() if name in loading.objects]
        twins = [(token, loading.objects[name][at]) for name, record in loaded for token, at in record.twins.items()]
        self._variables.replace(values, request.unbind, request, twins)
        if request.saved:
            self._loaded_classes.update({name: one for name, one in values.items() if issubclass(type(one), type)})
        if process is not None:
            rank_generators.restore(process, others, self._device)
        return failed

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
        names = request.names
        if self._variables.in_cell:
            names |= {name for name in self._variables.unreported(())[1] if not name.startswith("_")}
        return {name: _describe(value) for name, value in self._variables.by_age(names).items()}


def _describe(value: Any) -> s.Variable:
    size, devices = 0, set()
    for one in rank_references.held_by([value]):
        for array in (one, *dict(torch_values.extras(one)).values()) if memory.is_tensor(one) else (one,):
            array = rank_stored.local_part(array) if torch_values.is_dtensor(array) else array
            if memory.is_array(array):
                size += array.nbytes if not memory.is_tensor(array) or memory.is_backed(array) else 0
                devices.add(memory.Layout.of(array).device.partition(":")[0])
            else:
                size += object.__sizeof__(one) if type(one).__module__ != "builtins" else sys.getsizeof(one)
    return s.Variable(type(value).__name__, size, frozenset(devices))
