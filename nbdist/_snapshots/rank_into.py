"""`load --into`: puts saved state dicts into the objects that a rank has now. Each rank reads just its own shards."""

import logging
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .._base import text
from .._compat import rank_partitions, rank_stored, torch_values
from .._compat.rank_partitions import FlatSlice
from .._protocol import snapshots as s
from .._serialize import memory
from .._variables import parts
from . import rank_state_dicts
from .rank_sources import ChunkReader
from .rank_state_dicts import TENSOR, Local, ParameterNames

_log = logging.getLogger(__name__)

# Releases of torch add options to their optimizers. An optimizer that lacks one of these is of another kind.
_TELLING_OPTIONS = {"betas", "momentum", "alpha", "rho"}


class Misfit(Exception):
    """The saved state does not fit the object."""


class Into:
    """Each `_plan` method only checks, and returns the function that makes the change."""

    def __init__(self, namespace: dict[str, Any], models: list[Any], reader: ChunkReader) -> None:
        self._namespace = namespace
        self._names = ParameterNames(models)
        self._reader = reader
        self._outcome = s.Restored()

    def load(self, request: s.LoadStateDicts) -> s.Restored:
        for expression, regions in request.state_dicts.items():
            try:
                change = self._plan(expression, [pickle.loads(self._reader.read(region)) for region in regions])
                if not request.check_only:
                    change()
            except Misfit as misfit:
                self._outcome.failed[expression] = str(misfit)
            except Exception as error:
                _log.debug("The state dict of %s could not be loaded.", expression, exc_info=True)
                self._outcome.failed[expression] = text.shorten(text.summary(error), 200)
        return self._outcome

    def _plan(self, expression: str, saved: list[Any]) -> Callable[[], object]:
        """The first of `saved` is this rank's own."""
        if parts.split(expression)[0] not in self._namespace:
            raise Misfit("the ranks do not have it, so run the cell that makes it first")
        target = rank_state_dicts.unwrapped(parts.get(expression, self._namespace))
        if memory.is_tensor(target) != _is_saved_tensor(saved[0]):
            raise Misfit(f"it is a {type(target).__name__} now, and was something else")
        if memory.is_tensor(target):
            self._check_shape(expression, saved[0], tuple(target.shape))
            return partial(self._copy_into, Local.of(target), saved[0])
        if isinstance(target, torch.nn.Module):
            return self._plan_model(expression, target, _united(saved))
        if isinstance(target, torch.optim.Optimizer):
            whole = saved[0] | {"state": _united([own["state"] for own in saved])}
            return self._plan_optimizer(expression, target, whole)
        if not hasattr(target, "load_state_dict"):
            raise Misfit(f"a {type(target).__name__} has no `load_state_dict`")
        return lambda: target.load_state_dict(self._read(saved[0]))

    # Models

    def _plan_model(self, expression: str, model: Any, saved: dict[str, Any]) -> Callable[[], object]:
        entries = rank_state_dicts.model_entries(model)
        self._compare_names(expression, entries, saved)
        for name in entries.keys() & saved.keys():
            if _is_saved_tensor(saved[name]) and not torch.nn.parameter.is_lazy(entries[name]):
                self._check_shape(name, saved[name], tuple(entries[name].shape))
        return partial(self._load_model, model, entries, saved)

    def _load_model(self, model: Any, entries: dict[str, Any], saved: dict[str, Any]) -> None:
        shared = [name for name in entries if name in saved]
        if any(type(entry) is Local for entry in entries.values()):
            for name in shared:
                entry = entries[name]
                self._copy_into(entry if type(entry) is Local else Local.of(entry), saved[name])
            return
        own_names = {rank_partitions.plain_name(name): name for name in model.state_dict()}
        state = {own_names[name]: self._read(saved[name], like=entries[name]) for name in shared}
        model.load_state_dict(state, strict=False)

    def _compare_names(self, expression: str, present: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        if present and present.keys().isdisjoint(saved):
            raise Misfit(f"it has {text.names(present, 3)}, and the folder has {text.names(saved, 3) or 'nothing'}")
        if new := present.keys() - saved.keys():
            self._outcome.notes.append(f"The folder has nothing for {text.names(new)} of `{expression}`.")
        if gone := saved.keys() - present.keys():
            self._outcome.notes.append(f"`{expression}` has no place for the saved {text.names(gone)}.")

    # Optimizers

    def _plan_optimizer(self, expression: str, optimizer: Any, saved: dict[str, Any]) -> Callable[[], object]:
        groups = saved["param_groups"]
        if len(groups) != len(optimizer.param_groups):
            raise Misfit(f"it has {text.count(len(optimizer.param_groups), 'parameter group')}, and had {len(groups)}")
        names = self._names.in_optimizer(optimizer)
        present = {name: piece for own in names.values() for name, piece in own.items()}
        self._compare_names(expression, present, {name: None for group in groups for name in group["params"]})
        for group, saved_group in zip(optimizer.param_groups, groups, strict=True):
            if lacking := (group.keys() - saved_group.keys()) & _TELLING_OPTIONS:
                raise Misfit(f"it was another kind of optimizer, which had no {text.names(lacking)}")
        return partial(self._load_optimizer, optimizer, names, saved)

    def _load_optimizer(self, optimizer: Any, names: dict[int, dict[str, Any]], saved: dict[str, Any]) -> None:
        local = rank_partitions.local_optimizer(optimizer)
        entries = local.state_dict()
        positions = [index for group in entries["param_groups"] for index in group["params"]]
        state = {}
        for index, weight in zip(positions, rank_state_dicts.weights_of(local), strict=True):
            if own := self._state_for(weight, names[id(weight)], saved["state"]):
                state[index] = own
        options = [self._read(_without(group, "params", "param_names")) for group in saved["param_groups"]]
        groups = [group | own for group, own in zip(entries["param_groups"], options, strict=True)]
        extras = self._read(_without(saved, "state", "param_groups"))
        local.load_state_dict(extras | {"state": state, "param_groups": groups})
        if local is not optimizer:
            for group, own in zip(optimizer.param_groups, options, strict=True):
                group.update(own)

    def _state_for(self, weight: Any, names: Mapping[str, FlatSlice | None], saved: Mapping[str, Any]) -> Any:
        state: dict[str, Any] = {}
        for name, piece in names.items():
            for key, item in saved.get(name, {}).items():
                if piece is None:
                    state[key] = self._read(item, like=weight)
                elif not _is_saved_tensor(item) or self._reader.tensors[item[TENSOR]].shape != piece.shape:
                    state[key] = self._read(item)
                elif piece.original is None:
                    shard = state.setdefault(key, torch.zeros_like(rank_partitions.flat_shard(piece.flat)))
                    self._copy_into(Local.of_slice(piece, piece.of(shard)), item)
                else:
                    state[key] = self._reader.shard(item[TENSOR], (((piece.start, piece.stop),),), is_flat=True)
        return state

    # Tensors

    def _check_shape(self, name: str, saved: Any, shape: tuple[int, ...]) -> None:
        if saved[TENSOR] not in self._reader.tensors:
            raise Misfit(f"the folder lacks some ranks' shards of `{name}`")
        saved_shape = self._reader.tensors[saved[TENSOR]].shape
        if saved_shape != shape:
            raise Misfit(f"`{name}` has the shape {shape}, and was saved with {saved_shape}")

    def _copy_into(self, local: Local | None, saved: Any) -> None:
        if local is None:
            raise Misfit("it is not a plain tensor, or a plain shard of one")
        with torch.no_grad():
            local.tensor.copy_(self._reader.shard(saved[TENSOR], local.held, is_flat=local.is_flat))

    def _read(self, saved: Any, like: Any = None) -> Any:
        """Put the tensors back into a saved state dict. One of the same shape as a DTensor `like` is cut as that is."""
        if _is_saved_tensor(saved):
            return self._read_tensor(saved[TENSOR], like)
        if type(saved) is dict:
            return {key: self._read(item) for key, item in saved.items()}
        if type(saved) in (list, tuple):
            return type(saved)(map(self._read, saved))
        return saved

    def _read_tensor(self, name: str, like: Any) -> Any:
        shape = self._reader.tensors[name].shape
        local = Local.of(like) if torch_values.is_dtensor(like) else None
        if local is None or local.shape != shape:
            return self._reader.shard(name, torch_values.all_of(shape))
        shard = self._reader.shard(name, local.held).to(local.tensor.device)
        return rank_stored.with_local_part(shard, like.device_mesh, like.placements, shape, like.stride())


def _is_saved_tensor(saved: Any) -> bool:
    return type(saved) is dict and saved.keys() == {TENSOR}


def _united(saved: list[dict[str, Any]]) -> dict[str, Any]:
    """Each of ZeRO's ranks has the state of some parameters only. Where several have an entry, the first counts."""
    whole: dict[str, Any] = {}
    for own in reversed(saved):
        whole |= own
    return whole


def _without(entries: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: item for key, item in entries.items() if key not in keys}
