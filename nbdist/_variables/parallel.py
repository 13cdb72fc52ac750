"""A plain model, optimizer or scheduler, and its twin on the ranks that DDP wraps or FSDP2 shards."""

import ast
import sys
from collections.abc import Container
from typing import Any

from .._compat import torch_values


def _plain(value: Any) -> Any:
    while (inner := torch_values.unwrap(value)) is not value:
        value = inner
    return value


def parameters(value: Any) -> list[Any]:
    """None at all, for anything but a model, an optimizer or a scheduler."""
    torch, kind = sys.modules.get("torch"), type(value := _plain(value))
    if torch is None:
        return []
    if issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
        return parameters(value.optimizer)
    if issubclass(kind, torch.optim.Optimizer):
        return [weight for group in value.param_groups for weight in group["params"]]
    return list(value.parameters()) if issubclass(kind, torch.nn.Module) else []


def is_model(value: Any) -> bool:
    return bool(parameters(value)) and isinstance(value, sys.modules["torch"].nn.Module)


def is_parallel(value: Any, in_ddp: Container[int]) -> bool:
    return any(id(weight) in in_ddp or torch_values.is_dtensor(weight) for weight in parameters(value))


def outline(value: Any) -> object:
    """Equal for twins. It is empty for what has no parameters."""
    shapes, plain = [tuple(weight.shape) for weight in parameters(value)], _plain(value)
    if is_model(plain):
        return {name: tuple(getattr(item, "shape", ())) for name, item in plain.state_dict().items()}
    return shapes and (type(plain).__name__, shapes)


def is_set_up_by(python: str, names: Container[str]) -> bool:
    """Whether a cell wraps or shards one of these models itself, and so expects a plain one."""
    for node in ast.walk(ast.parse(python)):
        if getattr(node, "id", getattr(node, "attr", "")) in ("fully_shard", "parallelize_module"):
            return True
        for part in ast.walk(node.targets[0]) if isinstance(node, ast.Assign) else ():
            stored = isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and part.id
            if stored in names and not ast.unparse(node).startswith(f"{stored} = {stored}."):
                return True
    return False


def load(target: Any, source: Any) -> None:
    """Each rank takes its own shards from the whole, so no collective is needed."""
    if is_model(target):
        target.train(source.training)  # for its wrappers
    target, source = _plain(target), _plain(source)
    state = source.state_dict()
    if is_model(target):
        own = target.state_dict()
        state.update({name: _sharded_like(own[name], item) for name, item in state.items()})
        for ours, theirs in zip(target.modules(), source.modules(), strict=False):
            ours.training = theirs.training
    elif hasattr(target, "param_groups"):
        weights = parameters(target)
        state["state"] = {
            index: {name: _sharded_like(weights[index], item) for name, item in kept.items()}
            for index, kept in state["state"].items()
        }
    target.load_state_dict(state)


def _sharded_like(model: Any, whole: Any) -> Any:
    if not torch_values.is_dtensor(model) or getattr(whole, "shape", None) != model.shape:
        return whole
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    return distribute(whole.detach(), model.device_mesh, model.placements, src_data_rank=None)
