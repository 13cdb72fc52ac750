"""The rank's models after a fault: how far their training got, and how they start over."""

import gc
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch

from .._base import errors
from .._compat import rank_functional, rank_groups, rank_models, torch_values
from .._environment.rank_device import Device
from .._protocol import messages as m
from .._protocol import regrouping as r
from .._protocol.output import Writer
from .._protocol.spill import Parcel
from .._protocol.traffic import GroupSpec, Replica
from .._serialize import memory, pickling
from .._variables import parallel
from .rank_families import Families, group_members, is_split, replicated
from .rank_gradients import Gradients
from .rank_steps import Steps


class Replicas:
    def __init__(self, namespace: dict[str, Any], device: Device, writer: Writer) -> None:
        self._namespace, self._device, self._writer = namespace, device, writer
        self.families, self.steps = Families(namespace), Steps()
        self._gradients = Gradients(namespace, self.families, self.steps)

    def begin_cell(self, serial: int) -> None:
        self.families.serial = serial
        self.steps.begin_cell()
        self._gradients.begin_cell()

    def inventory(self, request: r.Inspect, specs: tuple[GroupSpec, ...], garbage_since: float | None) -> r.Inventory:
        if self._device.is_broken():
            return r.Inventory(specs, 0, broken=True)
        if request.free_activations:
            _free_activations()
        if request.cut:
            rank_functional.settle()
        ran, models = request.serial == self.families.serial, self.families.live()
        stepped = self.families.stepped_values() if ran or models else []
        counts = dict(self.steps.counts) if ran else {}
        replicas = []
        for key, ddp in models.items():
            own = _companions(ddp, stepped)
            hooks = sum(getattr(state, "iter", 0) for state in rank_models.hook_states(ddp))
            progress = (
                sum(counts.get(one, 0) for one in own),
                sum(getattr(one, "last_epoch", 0) for one in own),
                hooks,
            )
            facts = (
                self._name(ddp),
                _checksum(replicated(ddp).values()),
                progress,
                tuple(type(one).__name__ for one in own),
            )
            phase = rank_models.mid_backward(ddp), ddp.will_sync_module_buffers()
            replicas.append(Replica(key, group_members(ddp), *facts, *phase))
        split = [counts.get(one, 0) for one in stepped if isinstance(one, torch.optim.Optimizer) and is_split(one)]
        busy = any(map(rank_models.fsdp_busy, rank_models.fsdp_roots()))
        ended = (self._gradients.touched, self.steps.torn, self.steps.stopped) if ran else ()
        found = r.Inventory(specs, rank_groups.names_used(), tuple(replicas), busy, tuple(split), *ended)
        if ran and garbage_since is not None:
            found.cut_on_gpu, found.unsound = True, self.steps.has_stepped_since(garbage_since)
        return found

    def _name(self, ddp: Any) -> str | None:
        """An expression whose `parameters()` are this model's."""
        variables = [(name, value) for name, value in self._namespace.items() if not name.startswith("_")]
        variables += [(f"{name}.{key}", item) for name, value in variables for key, item in _attributes(value).items()]
        modules = [(name, value) for name, value in variables if issubclass(type(value), torch.nn.Module)]
        for wanted in (ddp, ddp.module):
            for name, value in modules:
                if value is wanted or torch_values.unwrap(value) is wanted:
                    return name
        return None

    def plan(self, request: r.Plan) -> r.Buckets:
        live = self.families.live().items()
        return r.Buckets({key: rank_models.buckets(ddp) for key, ddp in live if key in request.keys})

    def reset(self, request: r.Reset) -> bool:
        """Return whether an unfinished step was dropped."""
        unfinished = self._gradients.await_step
        for key, ddp in self.families.live().items():
            if key in request.layouts:
                rank_models.renew_reducer(ddp, request.layouts[key])
        for root in rank_models.fsdp_roots() if request.fsdp else ():
            rank_models.reset_fsdp(root)
        if request.rewind != self.families.serial or not self._gradients.rewind():
            return False
        for scaler in self.families.stepped_values():
            if isinstance(scaler, torch.GradScaler):
                rank_models.reset_scaler(scaler)
        return unfinished

    def lend(self, request: r.Lend) -> Parcel:
        ddp = self.families.live()[request.key]
        ddp.zero_grad()
        weights = [weight.detach() for weight in replicated(ddp).values()]
        states = [one.state_dict() for one in _companions(ddp, self.families.stepped_values())]
        hooks = list(map(rank_models.shared_hook_state, rank_models.hook_states(ddp)))
        return pickling.dumps((weights, states, hooks), self._writer.spill, homeward=True)

    def follow(self, request: r.CatchUp) -> m.Done:
        ddp = self.families.live()[request.key]
        ddp.zero_grad()
        weights, states, hooks = pickling.Loader(request.parcel, device="cpu").load()
        for ours, theirs in zip(replicated(ddp).values(), weights, strict=True):
            ours.detach().copy_(theirs)
        for companion, state in zip(_companions(ddp, self.families.stepped_values()), states, strict=True):
            getattr(companion, "state", {}).clear()  # or the device would hold an optimizer's twice
            companion.load_state_dict(state)
        for hook, shared in zip(rank_models.hook_states(ddp), hooks, strict=True):
            for name, item in shared.items():
                moved = {key: one.to(ddp.device) for key, one in item.items()} if isinstance(item, dict) else item
                setattr(hook, name, moved)
        return m.Done()


def _free_activations() -> None:
    """Or the step that ran out of memory would do so again, because of its own first try."""
    if (error := getattr(sys, "last_value", None)) is not None:
        errors.clear_frames(error)
    gc.collect()
    rank_models.free_saved_tensors(one for one in gc.get_objects() if issubclass(type(one), torch.Tensor))


def _companions(ddp: Any, stepped: list[Any]) -> list[Any]:
    """The optimizers and schedulers over this model's parameters, and the scalers."""
    own = set(map(id, replicated(ddp).values()))
    return [one for one in stepped if own.issuperset(map(id, parallel.parameters(one))) and not is_split(one)]


def _attributes(value: Any) -> dict[str, Any]:
    """`vars` and `isinstance` would wake a lazy proxy, which may warn or raise."""
    if not issubclass(type(value), type | ModuleType):
        with suppress(Exception):
            return dict(object.__getattribute__(value, "__dict__"))
    return {}


def _checksum(tensors: Iterable[Any]) -> int:
    return hash(tuple(memory.checksum(tensor) if memory.is_array(tensor) else 0 for tensor in tensors))
