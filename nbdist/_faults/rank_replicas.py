"""The rank's DDP and FSDP2 models after a fault: what state they are in, and how they start over."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .._base import text
from .._compat import rank_groups, rank_models, torch_values
from .._protocol import messages as m
from .._protocol.traffic import GroupSpec, Replica
from .._serialize import memory


class Replicas:
    def __init__(self, namespace: dict[str, Any], device: torch.device) -> None:
        self.serial = 0  # of the cell that is running
        self._namespace, self._device = namespace, device
        self._keys: WeakKeyDictionary[Any, tuple[object, ...]] = WeakKeyDictionary()
        self._made: Counter[tuple[object, ...]] = Counter()
        rank_models.on_new_ddp(self._record)

    def _record(self, ddp: Any) -> None:
        """Making a DDP model is a collective, so the n-th of a cell and group is the same model on every member."""
        if ddp not in self._keys:
            where = (self.serial, ddp.process_group.group_name, tuple(dist.get_process_group_ranks(ddp.process_group)))
            self._made[where] += 1
            self._keys[ddp] = (*where, self._made[where])

    def ddp_models(self) -> list[Any]:
        return list(self._keys)

    def _live(self) -> dict[tuple[Any, ...], Any]:
        known = rank_groups.by_name().values()
        return {key: ddp for ddp, key in list(self._keys.items()) if any(ddp.process_group is one for one in known)}

    def inventory(self, specs: tuple[GroupSpec, ...]) -> m.Inventory:
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError as error:
            return m.Inventory(
                specs, 0, (), False, False, f"CUDA cannot be used after {text.summary(error).splitlines()[0]}"
            )
        replicas = []
        for key, ddp in self._live().items():
            ignored = rank_models.ignored_parameters(ddp)
            weights = [weight for name, weight in ddp.module.named_parameters() if name not in ignored]
            sums = _checksum(weights), _checksum(weight.grad for weight in weights)
            phase = rank_models.mid_backward(ddp), ddp.will_sync_module_buffers()
            replicas.append(Replica(key, key[2], self._name(ddp), *sums, *phase))
        roots = rank_models.fsdp_roots()
        busy, backward = any(map(rank_models.fsdp_busy, roots)), any(map(rank_models.fsdp_mid_backward, roots))
        return m.Inventory(specs, rank_groups.names_used(), tuple(replicas), busy, backward, None)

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

    def plan(self, request: m.Plan) -> m.Buckets:
        return m.Buckets({key: rank_models.buckets(ddp) for key, ddp in self._live().items() if key in request.keys})

    def reset(self, request: m.Reset) -> m.Done:
        for key, ddp in self._live().items():
            if key in request.clear_gradients:
                ddp.zero_grad()
            if key in request.layouts:
                rank_models.renew_reducer(ddp, request.layouts[key])
        for root in rank_models.fsdp_roots() if request.fsdp else ():
            rank_models.reset_fsdp(root, request.clear_fsdp_gradients)
        return m.Done()


def _attributes(value: Any) -> dict[str, Any]:
    """`vars` and `isinstance` would wake a lazy proxy, which may warn or raise."""
    if not issubclass(type(value), type | ModuleType):
        with suppress(Exception):
            return dict(object.__getattribute__(value, "__dict__"))
    return {}


def _checksum(tensors: Iterable[Any]) -> int:
    sums = []
    for tensor in tensors:
        if tensor is not None and tensor.is_sparse:
            tensor = tensor.detach().coalesce().values()
        sums.append(memory.checksum(tensor) if memory.is_array(tensor) else 0)
    return hash(tuple(sums))
