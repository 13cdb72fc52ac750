"""A rank's DDP models, each under a key that is the same on all ranks, and its optimizers."""

from collections import Counter
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .._compat import rank_groups, rank_models, rank_partitions, torch_values
from .._variables import parallel, rank_references

_STEPPED = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.GradScaler)
_SEARCHED = 200_000  # objects, nearest to the variables first


class Families:
    """A family is one DDP model with its replicas on the other ranks. They share nothing but the key given here."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.serial = 0  # of the cell that is running
        self._namespace = namespace
        self._keys: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
        self._made: Counter[object] = Counter()

    def track_new_models(self) -> None:
        rank_models.on_new_ddp(self._record)

    def _record(self, ddp: Any) -> None:
        """Making a DDP model is a collective, so the n-th of a cell and group is the same model on every member."""
        if ddp not in self._keys:
            where = (self.serial, ddp.process_group.group_name, group_members(ddp))
            self._made[where] += 1
            self.adopt(ddp, (*where, self._made[where]))

    def key_of(self, ddp: Any) -> object:
        return self._keys.get(ddp)

    def adopt(self, ddp: Any, key: object) -> None:
        self._keys[ddp] = key

    def live(self) -> dict[object, Any]:
        """Return, by key, the models whose group exists. One from a snapshot takes the place of its original."""
        live_groups = {id(group) for group in rank_groups.by_name().values()}
        return {key: ddp for ddp, key in list(self._keys.items()) if id(ddp.process_group) in live_groups}

    def ddp_models(self) -> list[Any]:
        return list(self._keys)

    def stepped_values(self) -> list[Any]:
        """The optimizers, schedulers and scalers that the variables lead to, in an order that all ranks share."""
        variables = (self._namespace[name] for name in sorted(self._namespace) if not name.startswith("_"))
        nearest = islice(rank_references.held_by(variables), _SEARCHED)
        stepped = [value for value in nearest if issubclass(type(value), _STEPPED)]
        return [value for value in stepped if torch_values.unwrap(value) is value]  # A wrapper would count twice.


def group_members(ddp: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(ddp.process_group))


def replicated(ddp: Any) -> dict[str, Any]:
    """Return, by name, the parameters that DDP keeps equal on all ranks."""
    ignored = rank_models.ignored_parameters(ddp)
    return {name: weight for name, weight in ddp.module.named_parameters() if name not in ignored}


def is_partitioned(value: Any) -> bool:
    """Whether each rank has another part of it, as of a DTensor, an FSDP1 parameter or a ZeRO optimizer."""
    kind = type(value)
    if issubclass(kind, torch.optim.Optimizer):
        return "process_group" in vars(value)
    return torch_values.is_dtensor(value) or (issubclass(kind, torch.Tensor) and rank_partitions.is_flat(value))


def is_split(optimizer: Any) -> bool:
    """Whether each rank has another part of the optimizer's state."""
    return any(map(is_partitioned, (optimizer, *parallel.parameters(optimizer))))
