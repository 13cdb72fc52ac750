"""A rank's half of `%distributed who`."""

import gc
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from .._compat import rank_stored, torch_values
from .._protocol import snapshots as s
from .._serialize import definitions, memory

_NO_DATA = (ModuleType, FrameType, CodeType, FunctionType, type)


def describe(value: Any) -> s.Variable:
    size = 0
    devices = set()
    counted = set()
    for held in _contents(value):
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


def _contents(value: Any) -> Iterator[Any]:
    pending = [value]
    seen = {id(value): value}
    while pending:
        held = pending.pop()
        yield held
        for part in _parts(held):
            if id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)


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
    if issubclass(kind, _NO_DATA) or kind.__name__ in ("Logger", "RootLogger", "RankShell"):
        return []
    return [part for part in gc.get_referents(value) if not issubclass(type(part), _NO_DATA)]
