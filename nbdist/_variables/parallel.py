"""A plain model, optimizer or scheduler, and its twin on the ranks that DDP wraps or FSDP2 shards."""

import ast
import sys
from collections.abc import Container
from typing import Any

from .._compat import torch_values


def _plain(value: Any) -> Any:
    """Take off wrappers such as DDP's and `torch.compile`'s."""
    while (inner := torch_values.unwrap(value)) is not value:
        value = inner
    return value


def parameters(value: Any) -> list[Any]:
    """Return the parameters of a model, an optimizer or a scheduler. For anything else the list is empty."""
    torch = sys.modules.get("torch")
    value = _plain(value)
    kind = type(value)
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
    """Whether the value has a sharded parameter, or one whose id is among those that DDP keeps in step."""
    return any(id(weight) in in_ddp or torch_values.is_dtensor(weight) for weight in parameters(value))


def outline(value: Any) -> object:
    """Describe a value so that its plain and parallel forms come out equal. Without parameters, the result is empty."""
    shapes = [tuple(weight.shape) for weight in parameters(value)]
    plain = _plain(value)
    if is_model(plain):
        return {name: tuple(getattr(item, "shape", ())) for name, item in plain.state_dict().items()}
    return shapes and (type(plain).__name__, shapes)


def is_set_up_by(python: str, names: Container[str]) -> bool:
    """Whether a cell wraps or shards one of these models itself, and so expects a plain one."""
    for node in ast.walk(ast.parse(python)):
        if getattr(node, "id", getattr(node, "attr", "")) in ("fully_shard", "parallelize_module"):
            return True
        if isinstance(node, ast.Assign) and _replaces_any(node, names):
            return True
    return False


def _replaces_any(assignment: ast.Assign, names: Container[str]) -> bool:
    """The likes of `model = model.to(device)` do not count."""
    for part in ast.walk(assignment.targets[0]):
        if not isinstance(part, ast.Name) or not isinstance(part.ctx, ast.Store):
            continue
        if part.id in names and not ast.unparse(assignment).startswith(f"{part.id} = {part.id}."):
            return True
    return False


def load(target: Any, source: Any) -> None:
    """Load a plain value's state into its parallel twin. Each rank cuts out its own shards, without any collective."""
    if is_model(target):
        target.train(source.training)  # for its wrappers
    target = _plain(target)
    source = _plain(source)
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
