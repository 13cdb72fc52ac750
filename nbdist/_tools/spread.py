"""What one rank holds of a tensor, a model or an optimizer. Only this summary travels."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._compat import torch_values
from .._serialize import memory


class TensorShare(NamedTuple):
    """The part of one tensor that lies on one rank."""

    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    placement: str
    local_shape: tuple[int, ...]
    held: torch_values.Held | None  # the index ranges along each dimension, or None on a rank outside the mesh
    coordinate: str = ""  # the rank's place in the mesh, such as "dp 0, tp 1"
    partial: bool = False
    digest: int | None = None  # only for a tensor that is shown alone


class Holding(NamedTuple):
    """All that one rank holds of the value that is shown."""

    kind: str
    pieces: dict[str, TensorShare]
    sizes: tuple[int, int, int] | None = None  # the bytes in parameters, gradients and optimizer state


def of(value: Any, name: str, namespace: Mapping[str, Any]) -> Holding:
    """Summarize `value`. `namespace` is searched for the optimizers of a model, and for the models of an optimizer."""
    torch = sys.modules["torch"]
    if memory.is_tensor(value):
        return Holding("tensor", {name: _piece(value)._replace(digest=memory.digest(elements(_local(value))))})
    if isinstance(value, torch.nn.Module):
        named = parameters(value)
        optimizers = _instances(namespace, torch.optim.Optimizer)
        kind = type(unwrapped(value)).__name__
    elif isinstance(value, torch.optim.Optimizer):
        named = optimized(value, namespace)
        optimizers = [value]
        kind = type(value).__name__
    else:
        return Holding(type(value).__name__, {})

    replicated = _ids_of_ddp_parameters([value, *_instances(namespace, torch.nn.Module)])
    state: list[Any] = []
    for optimizer in optimizers:
        for parameter in named.values():
            state += state_of(optimizer, parameter).values()
    gradients = [parameter.grad for parameter in named.values()]
    sizes = (_size(named.values()), _size(gradients), _size(state))
    pieces = {path: _piece(parameter, id(parameter) in replicated) for path, parameter in named.items()}
    return Holding(kind, pieces, sizes)


def _ids_of_ddp_parameters(values: Iterable[Any]) -> set[int]:
    torch = sys.modules["torch"]
    ids: set[int] = set()
    for value in values:
        if not isinstance(value, torch.nn.Module):
            continue
        for module in value.modules():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                ids.update(map(id, module.parameters()))
    return ids


def unwrapped(value: Any) -> Any:
    while (inner := torch_values.unwrap(value)) is not value:
        value = inner
    return value


def parameters(model: Any) -> dict[str, Any]:
    """Return the parameters by name. Where FSDP2 left a gathered copy, return the shard, which has the gradient."""
    shards = torch_values.shards_of_gathered(model)
    return {name: shards.get(id(parameter), parameter) for name, parameter in unwrapped(model).named_parameters()}


def state_of(optimizer: Any, parameter: Any) -> Mapping[str, Any]:
    """Return the optimizer's state for a parameter. ZeRO keeps this rank's share in an inner optimizer."""
    inner = vars(optimizer).get("optim")
    if isinstance(inner, sys.modules["torch"].optim.Optimizer):
        optimizer = inner
    state: Mapping[str, Any] = optimizer.state.get(parameter, {})
    return state


def elements(local: Any) -> Any:
    """Return a plain tensor's values in a form that can be hashed. One on the meta device has none."""
    if local.is_meta:
        return sys.modules["torch"].zeros(0)
    return local.detach().to_dense().resolve_conj().contiguous()


def optimized(optimizer: Any, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the optimizer's parameters, under the names that they have in the largest model that holds them."""
    models = sorted(map(parameters, _instances(namespace, sys.modules["torch"].nn.Module)), key=len)
    names = {id(parameter): name for model in models for name, parameter in model.items()}
    in_order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    found: dict[str, Any] = {}
    for index, parameter in enumerate(in_order):
        name = names.get(id(parameter))
        if name is None or name in found:
            name = f"params[{index}]"
        found[name] = parameter
    return found


def _instances(namespace: Mapping[str, Any], kind: type) -> list[Any]:
    by_id = {id(value): value for _, value in sorted(namespace.items()) if issubclass(type(value), kind)}
    return list(by_id.values())


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if torch_values.is_dtensor(tensor) else tensor


def _size(values: Iterable[Any]) -> int:
    tensors = (_local(value) for value in values if memory.is_tensor(value))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if not tensor.is_meta)


def _piece(tensor: Any, replicated: bool = False) -> TensorShare:
    shape = tuple(tensor.shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not torch_values.is_dtensor(tensor):
        placement = "replicated by DDP" if replicated else "whole on each rank"
        return TensorShare(shape, dtype, placement, local_shape=shape, held=torch_values.all_of(shape))
    mesh = tensor.device_mesh
    names = _dimension_names(mesh)
    coordinate = ", ".join(f"{name} {at}" for name, at in zip(names, mesh.get_coordinate() or (), strict=False))
    return TensorShare(
        shape=shape,
        dtype=dtype,
        placement=", ".join(map(_placement, tensor.placements, names, mesh.shape)),
        local_shape=tuple(_local(tensor).shape),
        held=torch_values.shard_stretches(mesh, tensor.placements, shape),
        coordinate=coordinate.removeprefix("the mesh "),
        partial=any(placement.is_partial() for placement in tensor.placements),
    )


def _dimension_names(mesh: Any) -> list[str]:
    if mesh.mesh_dim_names:
        return list(mesh.mesh_dim_names)
    if mesh.ndim == 1:
        return ["the mesh"]
    return [f"mesh dim {index}" for index in range(mesh.ndim)]


def _placement(placement: Any, name: str, count: int) -> str:
    if placement.is_partial():
        return f"partial, awaiting a {placement.reduce_op} over {name} ({count})"
    if placement.is_replicate():
        return f"replicated over {name} ({count})"
    return f"dim {placement.dim} split over {name} ({count})"
