"""Unpickles the variables of a saved folder of version 1, whose pickles name `tensor`, `dtensor` and `ndarray` here."""

import io
import logging
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from .._base import text
from .._compat import rank_stored, torch_values
from .._protocol import snapshots as s
from .._serialize import shards
from . import rank_memory, rank_process
from .rank_memory import Buffer
from .rank_rebuilding import Context
from .version_1 import OTHER_PROCESS, PickledVariable

_log = logging.getLogger(__name__)

READING = 0  # the persistent id of the unpickler itself
ROOT = -1  # stands for a record's own value, among the indexes of its memo


def load(
    request: s.RestoreVersion1, namespace: Mapping[str, Any], context: Context
) -> tuple[dict[str, Any], s.Restored]:
    """Return the values, of which there are none unless all could be loaded."""
    loading = _Loading(request, context)
    for name, record in request.records.items():
        if s.DEFINITION in record.traits and name not in request.bind and name in namespace:
            loading.standing[name] = namespace[name]
    values = {}
    for name in request.bind:
        try:
            values[name] = loading.get(name)
        except Exception as error:
            _log.debug("The variable %s could not be loaded.", name, exc_info=True)
            return {}, s.Restored({name: text.shorten(text.summary(error), 200)})
    states = _generators(loading.get(s.PROCESS))
    others = _generators(loading.get(OTHER_PROCESS)) if OTHER_PROCESS in request.records else states
    rank_process.restore(states, context.device, reseed={kind for kind in states if states[kind] != others.get(kind)})
    return values, s.Restored()


def _generators(captured: bytes) -> dict[str, Any]:
    states, imports = pickle.loads(captured)
    return {**states, rank_process.IMPORTS: imports}


class _Loading:
    """Loads each record of a request once, when it is first needed."""

    def __init__(self, request: s.RestoreVersion1, context: Context) -> None:
        self.request = request
        self.context = context
        self.standing: dict[str, Any] = {}  # values to use in the place of their records
        self._objects: dict[str, dict[int, Any]] = {}
        self._buffers: dict[tuple[str, int], Buffer] = {}

    def get(self, name: str, index: int = ROOT) -> Any:
        if index == ROOT and name in self.standing:
            return self.standing[name]
        if name not in self._objects:
            self._objects[name] = _RecordUnpickler(self, name).read()
        return self._objects[name][index]

    def buffer(self, name: str, number: int) -> Buffer:
        if (name, number) not in self._buffers:
            self._buffers[name, number] = self.context.reader.new_buffer(self.request.records[name].regions[number])
        return self._buffers[name, number]


class _RecordUnpickler(pickle.Unpickler):
    def __init__(self, loading: _Loading, name: str) -> None:
        self.device = loading.context.device
        self.group = loading.context.group
        self._loading = loading
        self._name = name
        self._record = loading.request.records[name]
        super().__init__(io.BytesIO(loading.context.reader.read(self._record.pickle)))

    def read(self) -> dict[int, Any]:
        with torch.inference_mode(False):
            value, _blocks = self.load()
            made: dict[int, Any] = self.memo.copy()
            rank_stored.finish(made.values(), self._loading.context)
        self.memo.clear()
        return made | {ROOT: value}

    def persistent_load(self, key: Any) -> Any:
        if type(key) is str:
            return key
        if key == READING:
            return self
        return self._loading.get(*key)

    def region(self, owner: str, number: int) -> Buffer:
        return self._loading.buffer(owner or self._name, number)

    def shard(self, index: int, dtype: torch.dtype, whole: tuple[Any, ...]) -> Any:
        pieces = self._loading.request.pieces
        if not pieces:
            view = self._record.shards[index]
            return rank_memory.tensor_in(self.region(view.owner, view.region), dtype, *view[2:])
        mesh, placements, shape, _ = whole
        if not placements[0].is_shard():
            return self._piece(pieces[0], index, dtype)
        joined = torch.cat([self._piece(records, index, dtype) for records in pieces], placements[0].dim)
        held = torch_values.shard_stretches(mesh, placements, shape)
        assert held is not None
        local = joined.new_empty(shards.local_shape(held))
        shards.cut(joined, held, local)
        return local

    def _piece(self, records: Mapping[str, PickledVariable], index: int, dtype: torch.dtype) -> Any:
        view = records[self._name].shards[index]
        buffer = self._loading.context.reader.new_buffer(records[view.owner or self._name].regions[view.region])
        return rank_memory.tensor_in(buffer, dtype, *view[2:])


def tensor(reading: _RecordUnpickler, view: tuple[Any, ...], dtype: torch.dtype, cls: type, requires_grad: bool) -> Any:
    bare = rank_memory.tensor_in(reading.region(*view[:2]), dtype, *view[2:])
    return bare.requires_grad_(requires_grad) if cls is torch.Tensor else torch_values.as_leaf(cls, bare, requires_grad)


def dtensor(
    reading: _RecordUnpickler, index: int, dtype: torch.dtype, whole: tuple[Any, ...], requires_grad: bool
) -> Any:
    mesh, placements, shape, stride = whole
    local = reading.shard(index, dtype, whole)
    return rank_stored.with_local_part(local, mesh, placements, shape, stride).requires_grad_(requires_grad)


def ndarray(reading: _RecordUnpickler, place: tuple[Any, ...], dtype: Any, writeable: bool) -> Any:
    owner, number, offset, shape, strides = place
    array = rank_memory.array_in(reading.region(owner, number), dtype, offset, shape, strides)
    array.flags.writeable = writeable
    return array
