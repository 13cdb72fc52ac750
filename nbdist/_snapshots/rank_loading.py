"""Makes values from their records. Saved folders name `tensor`, `dtensor` and `ndarray`."""

import io
import os
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .._compat import rank_groups, rank_stored, torch_values
from .._faults.rank_families import Families
from .._protocol import snapshots as s
from . import rank_memory

READING, ROOT = 0, -1  # the persistent id of the reader, and the place of a record's own value in its memo


class Loading:
    """Loads each record of a request once, when it is first needed."""

    def __init__(self, request: s.Restore, store: str, families: Families, device: torch.device) -> None:
        self.request, self.families, self.device, self._store = request, families, device, store
        self.objects: dict[str, dict[int, Any]] = {}
        self.regions: dict[str, dict[int, Any]] = {}
        self.standing: dict[str, Any] = {}  # values to use in the place of their records
        self._errors: dict[str, Exception] = {}
        self._files = {name: parcel.open()[0] for name, parcel in request.parcels.items()}

    def get(self, name: str, index: int = ROOT) -> Any:
        if index == ROOT and name in self.standing:
            return self.standing[name]
        if name in self._errors:
            raise self._errors[name]
        if name not in self.objects:
            try:
                self.objects[name] = _Unpickler(self, name).read()
            except Exception as error:
                self._errors[name] = error
                raise
        return self.objects[name][index]

    def region(self, name: str, number: int) -> Any:
        if number not in (own := self.regions.setdefault(name, {})):
            own[number] = self.read(self.request.records[name].regions[number])
        return own[number]

    def read(self, region: s.Region) -> Any:
        return rank_memory.load(region, self.fill, self.device)

    def fill(self, chunk: int, buffer: Any) -> None:
        name, offset = self.request.places[chunk]
        if name in self._files:
            buffer[:] = self._files[name][offset : offset + len(buffer)]
            return
        with open(os.path.join(self._store, name), "rb") as file:
            file.seek(offset)
            if file.readinto(buffer) != len(buffer):
                raise OSError(f"{file.name} has been cut short")


class _Unpickler(pickle.Unpickler):
    def __init__(self, loading: Loading, name: str) -> None:
        self._loading, self._name, self._record, self.device = (
            loading,
            name,
            loading.request.records[name],
            loading.device,
        )
        data = memoryview(bytearray(self._record.pickle.size))
        for index, (chunk, size) in enumerate(self._record.pickle.parts()):
            loading.fill(chunk, data[index * s.CHUNK :][:size])
        super().__init__(io.BytesIO(data))

    def read(self) -> dict[int, Any]:
        with torch.inference_mode(False):
            value, _blocks = self.load()
            made: dict[int, Any] = self.memo.copy()
            rank_stored.finish(made.values(), self)
        self.memo.clear()
        return made | {ROOT: value}

    def persistent_load(self, key: Any) -> Any:
        return key if type(key) is str else self if key == READING else self._loading.get(*key)

    def group(self, name: str) -> Any:
        saved = self._loading.request.saved
        if (group := rank_groups.by_name().get(s.loaded_name(name, saved) if saved else name)) is None:
            raise LookupError("it holds a process group that is gone")
        return group

    def adopt(self, ddp: Any, key: object) -> None:
        saved = self._loading.request.saved
        self._loading.families.adopt(ddp, (saved, key) if saved else key)

    def region(self, owner: str, number: int) -> Any:
        return self._loading.region(owner or self._name, number)

    def shard(self, index: int, dtype: torch.dtype, placement: Any) -> Any:
        if not (pieces := self._loading.request.pieces):
            view = self._record.shards[index]
            return rank_memory.tensor_in(self.region(view.owner, view.region), dtype, *view[2:])
        if not placement.is_shard():
            return self._piece(pieces[0], index, dtype)
        # As torch cuts it, the first pieces are equal and the last ones are what is left.
        lengths = [one[self._name].shards[index].shape[placement.dim] for one in pieces]
        step = -(-sum(lengths) // dist.get_world_size())
        start, parts = step * dist.get_rank(), []
        for records, length in zip(pieces, lengths, strict=True):
            first, last = (min(max(at, 0), length) for at in (start, start + step))
            if first < last or records is pieces[0]:
                parts.append(self._piece(records, index, dtype).narrow(placement.dim, first, last - first))
            start -= length
        return torch.cat(parts, placement.dim)

    def _piece(self, records: Mapping[str, s.Record], index: int, dtype: torch.dtype) -> Any:
        view = records[self._name].shards[index]
        raw = self._loading.read(records[view.owner or self._name].regions[view.region])
        return rank_memory.tensor_in(raw, dtype, *view[2:])


def tensor(reading: _Unpickler, view: tuple[Any, ...], dtype: torch.dtype, cls: type, requires_grad: bool) -> Any:
    bare = rank_memory.tensor_in(reading.region(*view[:2]), dtype, *view[2:])
    return bare.requires_grad_(requires_grad) if cls is torch.Tensor else torch_values.as_leaf(cls, bare, requires_grad)


def dtensor(reading: _Unpickler, index: int, dtype: torch.dtype, whole: tuple[Any, ...], requires_grad: bool) -> Any:
    mesh, placements, shape, stride = whole
    local = reading.shard(index, dtype, placements[0])
    return rank_stored.with_local_part(local, mesh, placements, shape, stride).requires_grad_(requires_grad)


def ndarray(reading: _Unpickler, place: tuple[Any, ...], dtype: Any, writeable: bool) -> Any:
    owner, number, offset, shape, strides = place
    if 0 in shape or not dtype.itemsize:
        array = np.empty(shape, dtype)
    else:
        array = np.ndarray(shape, dtype, reading.region(owner, number).numpy(), offset, strides)
    array.flags.writeable = writeable
    return array
