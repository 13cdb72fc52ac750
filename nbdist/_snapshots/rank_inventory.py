"""A rank's half of `%distributed who`."""

import gc
import sys
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

import torch

from .._compat import rank_stored, torch_values
from .._protocol import snapshots as s
from .._serialize import definitions, memory
from .._variables import rank_references


def describe(value: Any) -> s.Variable:
    size = 0
    devices = set()
    counted = set()
    for held in rank_references.held_by([value], _next_layer):
        if not memory.is_array(held):
            size += sys.getsizeof(held) if type(held).__module__ == "builtins" else object.__sizeof__(held)
            continue
        layout = memory.Layout.of(held)
        if layout not in counted and (not memory.is_tensor(held) or memory.is_backed(held)):
            counted.add(layout)
            size += layout.nbytes
        devices.add(layout.device.partition(":")[0])
    is_code = issubclass(type(value), ModuleType | FunctionType | type) or definitions.is_definition(value)
    return s.Variable(type(value).__name__, size, frozenset(devices), is_code)


def _next_layer(*values: Any) -> list[Any]:
    parts = chain.from_iterable(map(_parts, values))
    return [part for part in parts if rank_references.is_data(type(part))]


def _parts(value: Any) -> list[Any]:
    """A model counts as `show` counts it. Its wrappers also hold buffers, and lead to the other layers."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if issubclass(kind, torch.optim.Optimizer):
        # Its state is keyed by the parameters, which are the model's. ZeRO and Accelerate wrap another optimizer.
        own = vars(value)
        return [*own.get("state", {}).values(), own.get("optim"), own.get("optimizer")]
    if issubclass(kind, torch.Tensor):
        parts = [rank_stored.local_part(value)] if torch_values.is_dtensor(value) else []
        if not rank_stored.is_view_in_graph(value) and value.is_leaf and value.grad is not None:
            parts.append(value.grad)
        return parts
    return gc.get_referents(value)
