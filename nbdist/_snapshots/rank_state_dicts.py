"""Each value's `state_dict` under its real names and shapes, which outlasts a mesh, a class and a release of torch.

A state dict is stored with `{"<tensor>": name}` in the place of each tensor. An optimizer's is keyed by the names of
its parameters, as torch.distributed.checkpoint has it, and not by their positions.
"""

import logging
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch

from .._base import text
from .._compat import rank_loaders, rank_partitions, rank_stored, torch_values
from .._compat.rank_partitions import FlatSlice
from .._compat.torch_values import Held
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Cutout
from .._serialize import memory
from . import graph, rank_process, rank_records, rank_tensors
from .rank_memory import Buffer
from .rank_survey import ObjectSurvey

_log = logging.getLogger(__name__)

TENSOR = "<tensor>"
_TRAINING_OBJECTS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.GradScaler)


class Local(NamedTuple):
    """What this rank has of a tensor."""

    tensor: Any
    shape: tuple[int, ...]  # of the whole
    held: Held
    is_flat: bool = False
    holders: tuple[int, ...] = ()
    label: str = ""  # tells the empty slices of a flat parameter apart

    @classmethod
    def of(cls, tensor: Any) -> "Local | None":
        """None if it is no plain tensor, or no plain part of one."""
        shape = tuple(tensor.shape)
        if not torch_values.is_dtensor(tensor):
            is_plain = memory.is_array(tensor) and memory.is_backed(tensor)
            return cls(tensor, shape, torch_values.all_of(shape)) if is_plain else None
        local = rank_stored.local_part(tensor)
        held = torch_values.shard_stretches(tensor.device_mesh, tensor.placements, shape)
        if held is None or not memory.is_array(local):
            return None
        if any(placement.is_partial() for placement in tensor.placements):
            return None
        return cls(local, shape, held, holders=tuple(tensor.device_mesh.mesh.flatten().tolist()))

    @classmethod
    def of_slice(cls, piece: FlatSlice, tensor: Any) -> "Local":
        everyone = tuple(range(torch.distributed.get_world_size()))
        held = (((piece.start, piece.stop),),)
        return cls(tensor, piece.shape, held, is_flat=True, holders=everyone, label=piece.name)


def unwrapped(value: Any) -> Any:
    while (inner := torch_values.unwrap(value)) is not value:
        value = inner
    return value


def model_entries(model: Any) -> dict[str, Any]:
    """FSDP1's own `state_dict` is a collective, so its parameters are read from its flat ones."""
    slices = rank_partitions.flat_slices(model)
    if not slices:
        return {rank_partitions.plain_name(name): item for name, item in model.state_dict().items()}
    entries = {rank_partitions.plain_name(name): item for name, item in model.named_buffers()}
    for name, weight in model.named_parameters():
        if not any(weight is piece.flat for piece in slices):
            entries[rank_partitions.plain_name(name)] = weight
    for piece in slices:
        entries[piece.name] = Local.of_slice(piece, piece.of(rank_partitions.flat_shard(piece.flat)))
    return entries


class ParameterNames:
    """The names that parameters have in the largest of these models."""

    def __init__(self, models: Iterable[Any]) -> None:
        self._names: dict[int, str] = {}
        self._slices: dict[int, list[FlatSlice]] = {}
        for model in sorted(map(unwrapped, models), key=lambda model: len(list(model.modules()))):
            for name, weight in model.named_parameters():
                self._names[id(weight)] = rank_partitions.plain_name(name)
            slices: dict[int, list[FlatSlice]] = {}
            for piece in rank_partitions.flat_slices(model):
                if not piece.is_alias:
                    slices.setdefault(id(piece.flat if piece.original is None else piece.original), []).append(piece)
            self._slices |= slices

    def in_optimizer(self, optimizer: Any) -> dict[int, dict[str, FlatSlice | None]]:
        """By each parameter's id, its name. A flat parameter has several, each with its slice."""
        found: dict[int, dict[str, FlatSlice | None]] = {}
        taken: set[str] = set()
        for index, weight in enumerate(weights_of(optimizer)):
            slices = self._slices.get(id(weight), [])
            names: dict[str, FlatSlice | None] = {piece.name: piece for piece in slices}
            if not names:
                name = self._names.get(id(weight), str(index))
                names = {f"{name}#{index}" if name in taken else name: None}
            taken |= names.keys()
            found[id(weight)] = names
        return found


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _optimizer_entries(optimizer: Any, parameter_names: ParameterNames) -> dict[str, Any]:
    """Return the optimizer's state dict, with its parameters' names in the place of their positions."""
    local = rank_partitions.local_optimizer(optimizer)
    names = parameter_names.in_optimizer(optimizer)
    entries = dict(local.state_dict())
    positions = [index for group in entries["param_groups"] for index in group["params"]]
    by_name = {}
    for index, weight in zip(positions, weights_of(local), strict=True):
        for name, piece in names[id(weight)].items():
            if index in entries["state"]:
                by_name[name] = {key: _cut_like(piece, item) for key, item in entries["state"][index].items()}
    entries["state"] = by_name
    entries["param_groups"] = []
    for group in optimizer.param_groups:
        group_names = [name for weight in group["params"] for name in names[id(weight)]]
        entries["param_groups"].append(group | {"params": group_names})
    return entries


def _cut_like(piece: FlatSlice | None, item: Any) -> Any:
    if piece is None or not memory.is_tensor(item) or not item.ndim:
        return item
    if piece.original is None:
        return Local.of_slice(piece, piece.of(item))
    return Local.of_slice(piece, item)


def models_in(survey: ObjectSurvey) -> list[Any]:
    """Return the survey's models, except for those that are only layers of another."""
    return [value for value in _outermost(survey).values() if issubclass(type(value), torch.nn.Module)]


def _outermost(survey: ObjectSurvey) -> dict[str, Any]:
    """By expression, the variables that have a state dict, and the models and optimizers inside other variables."""
    found = {}
    for name in reversed(list(survey.values)):
        value = survey.values[name]
        if name in survey.needs and rank_records.has_state_dict(value) and not rank_loaders.has_not_begun(value):
            found[name] = value
    known = set(map(id, found.values()))
    for path, value in survey.objects.items():
        if issubclass(type(value), _TRAINING_OBJECTS) and id(value) not in known and _is_outermost(survey, path):
            found.setdefault(graph.label(path), value)
    return found


def _is_outermost(survey: ObjectSurvey, path: str) -> bool:
    while (path := survey.parents[path]) in survey.objects:
        if issubclass(type(survey.objects[path]), _TRAINING_OBJECTS):
            return False
    return True


class Listing:
    """Gives each tensor of a survey a name: the one in a state dict if there is one, and else its path."""

    def __init__(self, survey: ObjectSurvey) -> None:
        self.found = s.Tensors({}, {}, {}, {})
        self._survey = survey
        self._named: dict[object, str] = {}  # by memory and view
        self._newly_named: dict[object, str] = {}
        self._covered: set[Buffer] = set()
        self._add_state_dicts()
        self._add_other_tensors()

    def _add_state_dicts(self) -> None:
        names = ParameterNames(models_in(self._survey))
        values = _outermost(self._survey)
        # A layer that is a variable too should be named as a part of its model.
        for expression in sorted(values, key=lambda expression: -_count_layers(values[expression])):
            try:
                with rank_process.generators_kept():
                    skeleton = self._skeleton(_entries(unwrapped(values[expression]), names), expression)
                pickled = memoryview(cloudpickle.dumps(skeleton, pickle.DEFAULT_PROTOCOL))
                self.found.state_dicts[expression] = self._survey.memory.describe(pickled)
            except Exception as error:
                _log.debug("The state dict of %s could not be listed.", expression, exc_info=True)
                self.found.failures[expression] = text.shorten(text.summary(error), 100)
            # Tied weights come under each of their names in one model, but not again for another variable.
            self._named |= self._newly_named

    def _add_other_tensors(self) -> None:
        survey = self._survey
        variables = [(name, value) for name, value in survey.values.items() if name in survey.needs]
        for expression, value in (*variables, *survey.objects.items()):
            if not memory.is_tensor(value) or (local := Local.of(value)) is None:
                continue
            is_variable = survey.values.get(expression) is value
            is_dtensor = torch_values.is_dtensor(value)
            is_local_part = expression.endswith(rank_tensors.LOCAL)
            fills_storage = local.tensor.nbytes == local.tensor.untyped_storage().nbytes()
            # A tensor inside another object gets no name if it is only a view, or if its memory has one already.
            if not is_dtensor:
                is_redundant = is_local_part or not fills_storage or self._is_covered(local)
                if is_redundant and not is_variable:
                    continue
            name = self._name(local, graph.label(expression))
            self._named |= self._newly_named
            if is_dtensor:
                self.found.dtensors[survey.paths[id(value)]] = name
            if is_variable:
                self.found.state_dicts[expression] = survey.memory.describe(memoryview(pickle.dumps({TENSOR: name})))

    def _is_covered(self, local: Local) -> bool:
        return self._survey.memory.locate(local.tensor)[0] in self._covered

    def _skeleton(self, value: Any, name: str) -> Any:
        if memory.is_tensor(value):
            value = Local.of(value) or value
        if type(value) is Local:
            return {TENSOR: self._name(value, name)}
        if torch_values.is_dtensor(value):
            raise TypeError(f"`{name}` is not a plain shard")
        if isinstance(value, Mapping):
            return {key: self._skeleton(item, f"{name}.{key}") for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._skeleton(item, f"{name}.{index}") for index, item in enumerate(value))
        return value

    def _name(self, local: Local, wanted: str) -> str:
        buffer, dtype, offset, shape, strides = rank_tensors.view_of(local.tensor, self._survey.memory)
        key = (buffer, dtype, offset, shape, strides, local.shape, local.held, local.label)
        if key in self._named:
            return self._named[key]
        name = wanted
        while name in self.found.shards:
            name += "'"
        self._newly_named.setdefault(key, name)
        self._covered.add(buffer)
        self.found.shards[name] = s.Shard(
            dtype=str(dtype).removeprefix("torch."),
            width=dtype.itemsize,
            shape=local.shape,
            holders=local.holders,
            region=self._survey.memory.region_of(buffer),
            cutout=Cutout(local.held, local.is_flat, offset, strides),
        )
        return name


def _count_layers(value: Any) -> int:
    value = unwrapped(value)
    if isinstance(value, torch.nn.Module):
        return len(list(value.modules()))
    return 0


def _entries(value: Any, names: ParameterNames) -> Any:
    if isinstance(value, torch.nn.Module):
        return model_entries(value)
    if isinstance(value, torch.optim.Optimizer):
        return _optimizer_entries(value, names)
    return value.state_dict()
