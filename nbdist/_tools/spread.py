"""What one rank holds of a tensor, a model or an optimizer. Only this summary travels."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._compat import torch_values
from .._serialize import memory


class Piece(NamedTuple):
    shape: tuple[int, ...]  # of the whole
    dtype: str
    placement: str
    local_shape: tuple[int, ...]
    held: torch_values.Held | None  # None outside its mesh
    seat: str = ""  # in the mesh
    partial: bool = False
    digest: int | None = None  # of a tensor that is shown alone


class Holding(NamedTuple):
    kind: str
    pieces: dict[str, Piece]
    sizes: tuple[int, int, int] | None = None  # the bytes in parameters, gradients and optimizer state


def of(value: Any, name: str, namespace: Mapping[str, Any]) -> Holding:
    torch = sys.modules["torch"]
    if memory.is_tensor(value):
        return Holding("tensor", {name: _piece(value)._replace(digest=_digest(value))})
    if isinstance(value, torch.nn.Module):
        named, optimizers = parameters(value), _instances(namespace, torch.optim.Optimizer)
        kind = type(unwrapped(value)).__name__
    elif isinstance(value, torch.optim.Optimizer):
        named, optimizers, kind = optimized(value, namespace), [value], type(value).__name__
    else:
        return Holding(type(value).__name__, {})
    models = [value, *_instances(namespace, torch.nn.Module)]
    wrappers = (one for model in models if isinstance(model, torch.nn.Module) for one in model.modules())
    ddp = torch.nn.parallel.DistributedDataParallel
    replicated = {id(one) for model in wrappers if isinstance(model, ddp) for one in model.parameters()}
    state = [item for one in optimizers for own in named.values() for item in state_of(one, own).values()]
    sizes = _size(named.values()), _size(one.grad for one in named.values()), _size(state)
    return Holding(kind, {path: _piece(one, id(one) in replicated) for path, one in named.items()}, sizes)


def unwrapped(value: Any) -> Any:
    while (inner := torch_values.unwrap(value)) is not value:
        value = inner
    return value


def parameters(model: Any) -> dict[str, Any]:
    """FSDP2 may have left gathered copies in their place, but gradients and optimizer state belong to the shards."""
    shards = torch_values.shards_of_gathered(model)
    return {name: shards.get(id(parameter), parameter) for name, parameter in unwrapped(model).named_parameters()}


def state_of(optimizer: Any, parameter: Any) -> Mapping[str, Any]:
    """ZeRO keeps this rank's share of the state in an optimizer of its own."""
    inner = vars(optimizer).get("optim")
    if isinstance(inner, sys.modules["torch"].optim.Optimizer):
        optimizer = inner
    state: Mapping[str, Any] = optimizer.state.get(parameter, {})
    return state


def _digest(tensor: Any) -> int | None:
    local = _local(tensor).detach()
    return None if local.is_meta else memory.digest(local.to_dense().resolve_conj().contiguous())


def optimized(optimizer: Any, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Its parameters, under the names that they have in the largest model that holds them."""
    models = sorted(map(parameters, _instances(namespace, sys.modules["torch"].nn.Module)), key=len)
    names = {id(one): name for model in models for name, one in model.items()}
    found: dict[str, Any] = {}
    for index, one in enumerate(one for group in optimizer.param_groups for one in group["params"]):
        name = names.get(id(one), f"params[{index}]")
        found[f"params[{index}]" if name in found else name] = one
    return found


def _instances(namespace: Mapping[str, Any], kind: type) -> list[Any]:
    return list({id(one): one for _, one in sorted(namespace.items()) if issubclass(type(one), kind)}.values())


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if torch_values.is_dtensor(tensor) else tensor


def _size(values: Iterable[Any]) -> int:
    tensors = (_local(one) for one in values if memory.is_tensor(one))
    return sum(one.numel() * one.element_size() for one in tensors if not one.is_meta)


def _piece(tensor: Any, replicated: bool = False) -> Piece:
    shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    if not torch_values.is_dtensor(tensor):
        words = "replicated by DDP" if replicated else "whole on each rank"
        return Piece(shape, dtype, words, shape, torch_values.all_of(shape))
    mesh = tensor.device_mesh
    names = mesh.mesh_dim_names or [f"mesh dim {index}" if mesh.ndim > 1 else "the mesh" for index in range(mesh.ndim)]
    words = ", ".join(map(_placement, tensor.placements, names, mesh.shape))
    seat = ", ".join(f"{name} {at}" for name, at in zip(names, mesh.get_coordinate() or (), strict=False))
    partial, seat = any(one.is_partial() for one in tensor.placements), seat.removeprefix("the mesh ")
    held = torch_values.shard_stretches(mesh, tensor.placements, shape)
    return Piece(shape, dtype, words, tuple(_local(tensor).shape), held, seat, partial)


def _placement(placement: Any, name: str, count: int) -> str:
    if placement.is_partial():
        return f"partial, awaiting a {placement.reduce_op} over {name} ({count})"
    return f"{'replicated' if placement.is_replicate() else f'dim {placement.dim} split'} over {name} ({count})"
