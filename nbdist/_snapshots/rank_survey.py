"""Pickles a rank's variables, one record each, oldest first.

An object that an older record holds is named by its place in that record's memo. So objects that were shared stay
shared, one variable that cannot be pickled costs only itself, and a record's hash tells whether it has changed.
"""

import enum
import io
import logging
import pickle
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from .._base import text
from .._compat import rank_models, rank_stored, recipes, torch_values
from .._faults.rank_families import Families, is_sharded
from .._protocol import snapshots as s
from .._serialize import definitions, mapped_files, memory, pickling, remaking, tensors, unpicklable
from .._variables.blocks import ATOMS
from .._variables.tokens import TokenTable
from . import rank_loading
from .rank_memory import Memory, Span

# It makes no difference whether two variables hold one of these or two equal ones.
_VALUES = (*ATOMS, tuple, frozenset, range, enum.Enum, ModuleType, CodeType, BuiltinFunctionType, logging.Logger)
_VALUES += (torch.dtype, torch.device, torch.layout, np.dtype, np.generic, dist.ProcessGroup)


class _First(BaseException):
    """The value holds that of an older variable, which has no record yet."""


class Survey:
    def __init__(self, values: dict[str, Any], twins: TokenTable, families: Families, device: torch.device) -> None:
        """`values` are all the variables, oldest first."""
        mapped_files.refresh()
        self.values, self.twins, self.families, self.device = values, twins, families, device
        self.records: dict[str, s.Record] = {}
        self.refused: dict[str, str] = {}
        self.objects: dict[str, dict[int, Any]] = {}  # each record's memo, with its value under ROOT
        self.memory = Memory()
        self.known: dict[int, tuple[str, int]] = {}  # by id: a record and a place in its memo, or a variable that waits
        self.shard_spans: set[Span] = set()
        self.arrays: dict[tuple[str, int], Any] = {}  # the first that was seen in each region
        self.gathered = {id(whole): shard for whole, shard in rank_models.fsdp_gathered()}
        self._age = {name: age for age, name in enumerate(values)}
        for name, value in reversed(values.items()):
            if _has_identity(value):
                self.known[id(value)] = (name, rank_loading.ROOT)
        plain = [(name, value) for name, value in reversed(values.items()) if type(value) is torch.Tensor]
        self.storages = {id(value.untyped_storage()): name for name, value in plain if memory.is_array(value)}

    def add(self, names: Iterable[str]) -> None:
        pending = sorted(self.values.keys() & names, key=self._age.__getitem__, reverse=True)
        while pending:
            try:
                if pending[-1] not in self.records and pending[-1] not in self.refused:
                    self._record(pending[-1])
                pending.pop()
            except _First as first:
                self.memory.forget(pending[-1])
                pending.append(first.args[0])
            except Exception as error:
                self.memory.forget(pending[-1])
                quiet = isinstance(error, rank_stored.Closed) or pending[-1].startswith("_")
                self.refused[pending.pop()] = "" if quiet else text.shorten(text.summary(error).partition(": ")[2], 100)

    def close(self) -> None:
        """Let go of the variables now, and not at the next garbage collection."""
        vars(self).clear()

    def is_due_before(self, older: str, name: str) -> bool:
        return self._age[older] < self._age[name] and older not in self.refused

    def ordered(self) -> dict[str, s.Record]:
        return {name: self.records[name] for name in self.values if name in self.records}

    def parts(self, names: Iterable[str]) -> dict[str, tuple[dict[int, Any], dict[int, Any]]]:
        """The live objects and regions of these records."""
        held = self.memory.held
        return {name: (self.objects[name], dict(enumerate(held.get(name, ())))) for name in self.objects.keys() & names}

    def _record(self, name: str) -> None:
        value, pickler = self.values[name], _Pickler(self, name)
        try:
            pickler.dump((value, pickling.Later(pickler.blocks)))
            objects: dict[int, Any] = dict(pickler.memo.copy().values())
        finally:
            pickler.clear_memo()  # which holds the pickler
        regions = tuple(map(self.memory.describe, self.memory.held.get(name, ())))
        stream = self.memory.describe(memoryview(pickler.stream.getvalue()))
        self.objects[name] = objects
        twins: dict[int, int] = {}
        for index, one in objects.items():
            if _has_identity(one):
                self.known[id(one)] = (name, rank_loading.ROOT if one is value else index)
                twins |= dict.fromkeys(self.twins.tokens(one), index)
        objects[rank_loading.ROOT] = value
        traits = {
            s.DEFINITION: definitions.is_definition(value),
            s.IMPORT: definitions.import_path(value),
            s.ATOM: type(value) in ATOMS,
            s.SHARDED: is_sharded(value),
            s.PLACED: not self.shard_spans.isdisjoint(pickler.plain_spans),
        }
        marks = frozenset(pickler.traits.union(trait for trait, holds in traits.items() if holds))
        replica = self.families.members(value)
        self.records[name] = s.Record(stream, regions, tuple(pickler.shards), pickler.needs, marks, replica, twins)

    def labels(self) -> dict[tuple[str, int], s.Label]:
        """Each region under the expression that gives the first tensor in it."""
        values = {name: self.values[name] for name in self.ordered() if name != s.PROCESS}
        for name, value in list(values.items()):
            if issubclass(type(value), torch.nn.Module):
                values |= {f"{name}.{key}": one for key, one in (*value.named_parameters(), *value.named_buffers())}
        paths, labels = unpicklable.paths(values), {}
        for name, record in self.records.items():
            for number, region in enumerate(record.regions):
                held, array = self.arrays[name, number]
                whole = array.nbytes == region.size and memory.strides(array) == memory.strides(_like(array))
                dtype = str(array.dtype).removeprefix("torch.") if array.itemsize else "uint8"
                shape = tuple(array.shape) if whole else (region.size // max(1, array.itemsize),)
                labels[name, number] = s.Label(paths.get(id(held), f"{name} (part {number})"), dtype, shape)
        return labels


def _like(array: Any) -> Any:
    return torch.empty(array.shape, device="meta") if memory.is_tensor(array) else np.empty(array.shape, array.dtype)


def _has_identity(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, FunctionType | type):
        return definitions.is_definition(value) and not rank_stored.is_fsdp_class(value)
    return not issubclass(kind, _VALUES) and not str(kind.__module__).endswith((".placement_types", "typing"))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, survey: Survey, name: str) -> None:
        self._survey, self._name, self._known = survey, name, survey.known
        self._reducer = definitions.Reducer(homeward=False, stored=True)
        self._strings: dict[str, str] = {}
        self.device, self.key_of, self.stream = survey.device, survey.families.key_of, io.BytesIO()
        self.needs: dict[str, bool] = {}
        self.traits: set[str] = set()
        self.shards: list[s.View] = []
        self.plain_spans: set[Span] = set()
        super().__init__(self.stream, protocol=5)

    def mark_placed(self) -> None:
        self.traits.add(s.PLACED)

    def blocks(self) -> list[Any]:
        """Those of which the value holds members. Only with them can the notebook's changes find their place."""
        twins = self._survey.twins
        tokens = twins.blocks_of(map(twins.members.get, self.memo.copy())) if twins.members else []
        return list(map(twins.get, tokens))

    def persistent_id(self, value: object) -> object:
        if type(value) is str:  # equal strings become one, so that equal values give equal pickles
            return self._strings.setdefault(value, value)
        if (found := self._known.get(id(value))) is None:
            return rank_loading.READING if value is self else None
        owner, index = found
        if owner not in self._survey.records:
            if self._survey.is_due_before(owner, self._name):
                raise _First(owner)
            return None
        return self._refer(owner, index != rank_loading.ROOT), index

    def _refer(self, owner: str, inside: bool) -> str:
        if owner == self._name:
            return ""
        self.needs[owner] = self.needs.get(owner, False) or inside
        return self._strings.setdefault(owner, owner)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is pickling.Later:
            return list, (value.compute(),)
        if kind is CodeType:
            self.traits.add(s.CODE)
        if memory.is_tensor(value) and (reduced := self._tensor(value)) is not None:
            return reduced
        if memory.is_array(value):
            span, offset = self._locate(value, value, self.plain_spans)
            place = (self._refer(span.owner, True), span.number, offset, value.shape, value.strides)
            return rank_loading.ndarray, (self, place, value.dtype, value.flags.writeable)
        return rank_stored.of(value, self) or _recipe(value) or self._reducer.reduce(value, super().reducer_override)

    def _tensor(self, tensor: Any) -> Any:
        if (inner := self._survey.gathered.get(id(tensor), torch_values.unwrap(tensor))) is not tensor:
            return pickling.same, (inner,)
        if tensors.is_sparse(tensor):
            return tensors.reduce_sparse(tensor)
        if torch_values.is_dtensor(tensor):
            self.shards.append(self._view(rank_stored.local_part(tensor), tensor, self._survey.shard_spans))
            if any(placement.is_partial() for placement in tensor.placements):
                self.mark_placed()
            whole = (tensor.device_mesh, tensor.placements, tuple(tensor.shape), tensor.stride())
            make, arguments = rank_loading.dtensor, (self, len(self.shards) - 1, tensor.dtype, whole)
        elif memory.is_array(tensor):
            view = self._view(tensors.resolved(tensor), tensor, self.plain_spans)
            make, arguments = rank_loading.tensor, (self, tuple(view), tensor.dtype, type(tensor))  # type: ignore[assignment]
        else:
            return None
        if isinstance(tensor, torch.nn.Parameter):
            self.traits.add(s.WEIGHTS)
        if not tensor.is_leaf:  # it comes back without `requires_grad`, so that a backward pass from it raises
            self.traits.add(s.GRAPH)
            return make, (*arguments, False)
        state = (dict(torch_values.attributes(tensor)), torch_values.extras(tensor))
        return make, (*arguments, tensor.requires_grad), state if any(state) else None, None, None, tensors.set_state

    def _view(self, tensor: Any, held: Any, spans: set[Span]) -> s.View:
        if not memory.is_array(tensor):
            raise pickle.PicklingError(f"a DTensor of a {type(tensor).__name__}")
        span, offset = self._locate(tensor, held, spans)
        if offset % tensor.itemsize:
            raise pickle.PicklingError("it is not aligned with an older array in the same memory")
        place = (offset // tensor.itemsize, tuple(tensor.shape), tensor.stride())
        return s.View(self._refer(span.owner, True), span.number, *place)

    def _locate(self, array: Any, held: Any, spans: set[Span]) -> tuple[Span, int]:
        owner = self._survey.storages.get(id(array.untyped_storage())) if memory.is_tensor(array) else None
        if owner is not None and owner not in self._survey.records and self._survey.is_due_before(owner, self._name):
            raise _First(owner)
        count = len(self._survey.memory.held.get(self._name, ()))
        span, offset = self._survey.memory.locate(array, self._name)
        if (span.owner, span.number) == (self._name, count):
            self._survey.arrays[span.owner, span.number] = held, array
        spans.add(span)
        return span, offset


def _recipe(value: Any) -> Any:
    try:
        return remaking.recipe(value)
    except recipes.MadeForOneProcess:  # this one was made on the ranks
        return None
