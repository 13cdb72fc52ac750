"""Reads stored bytes on a rank: from its node's store, from another rank's export, or from a saved folder."""

import mmap
import os
from typing import Any

import torch

from .._compat.torch_values import Held
from .._protocol import snapshots as s
from .._protocol.stored_bytes import SavedTensor, Sources
from .._serialize import memory, shards
from . import rank_memory, whole_tensors
from .rank_memory import Buffer, Fill


class ChunkReader:
    def __init__(self, sources: Sources, store: str, device: torch.device) -> None:
        self.tensors = sources.tensors
        self._sources = sources
        self._store = store
        self.device = device
        self._files = {name: parcel.open()[0] for name, parcel in sources.parcels.items()}

    def read(self, region: s.Region) -> bytearray:
        data = bytearray(region.size)
        fill = self._filler(region)
        for index in range(len(region.chunks)):
            fill(index, memoryview(data)[index * s.CHUNK : (index + 1) * s.CHUNK])
        return data

    def new_buffer(self, region: s.Region) -> Buffer:
        return rank_memory.new_buffer(region, self._filler(region), self.device)

    def overwrite(self, buffer: Buffer, region: s.Region) -> None:
        if buffer.region != region:
            buffer.overwrite(region, self._filler(region))

    def shard(self, name: str, held: Held, *, is_flat: bool = False) -> Any:
        """These elements of a whole tensor in a saved folder, on the CPU."""
        saved = self.tensors[name]
        whole = self._whole(saved)
        if is_flat:
            whole = whole.reshape(-1)
        local = torch.empty(shards.local_shape(held), dtype=getattr(torch, saved.dtype), device="cpu")
        if local.numel():
            shards.cut(whole, held, whole_tensors.elements(memory.writable(local), saved.width, local.shape))
        return local

    def _whole(self, saved: SavedTensor) -> Any:
        name, offset = saved.place
        if name not in self._files:
            with open(self._sources.paths[name], "rb") as file:
                self._files[name] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return whole_tensors.elements(self._files[name][offset:], saved.width, saved.shape)

    def _filler(self, region: s.Region) -> Fill:
        derivation = self._sources.derived.get(region.chunks)
        if derivation is None:
            return lambda index, buffer: self._read_chunk(region.chunks[index], buffer)
        composed = whole_tensors.compose(region.size, [(self._whole(saved), cutout) for saved, cutout in derivation])

        def copy(index: int, buffer: Any) -> None:
            buffer[:] = composed[index * s.CHUNK :][: len(buffer)]

        return copy

    def _read_chunk(self, chunk: int, buffer: Any) -> None:
        name, offset = self._sources.places[chunk]
        if name in self._sources.parcels:
            buffer[:] = self._files[name][offset : offset + len(buffer)]
            return
        with open(self._sources.paths.get(name) or os.path.join(self._store, name), "rb") as file:
            file.seek(offset)
            if file.readinto(buffer) != len(buffer):
                raise OSError(f"{file.name} has been cut short")
