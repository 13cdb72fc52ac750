"""The insides of tensors and of wrapped models."""

import sys
import time
from collections import OrderedDict
from collections.abc import Sequence
from types import FunctionType
from typing import Any

Stretches = tuple[tuple[int, int], ...]  # of indices, each with its start and its stop
Held = tuple[Stretches, ...]  # a part of a tensor, as the indices that it has along each dimension


def _is(value: object, module: str, name: str) -> bool:
    """An instance check that imports nothing: there is no instance of a class that was never loaded."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_plain_tensor(tensor: Any) -> bool:
    torch, kind = sys.modules["torch"], type(tensor)
    ordinary = kind is torch.Tensor or kind is torch.nn.Parameter
    if not ordinary and (
        kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def version(tensor: Any) -> int:
    """Where torch keeps no count of a tensor's changes, it differs each time."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", time.monotonic_ns())


def attributes(tensor: Any) -> tuple[tuple[str, Any], ...]:
    """Without the mark that running compiled code leaves, which is no change."""
    return tuple([pair for pair in vars(tensor).items() if pair[0] != "_dynamo_static_input_type"])


def extras(tensor: Any, grad: bool = True) -> tuple[tuple[str, Any], ...]:
    """The gradient and the tables of hooks that it has. A hook's handle holds that very table."""
    if not tensor.requires_grad:
        return ()
    names = ("_backward_hooks", "_post_accumulate_grad_hooks", *(["grad"] if grad and tensor.is_leaf else []))
    return tuple([(name, item) for name in names if (item := getattr(tensor, name)) is not None])


def set_extras(tensor: Any, given: tuple[tuple[str, Any], ...]) -> None:
    for name, item in given:
        if getattr(tensor, name) is not item:
            setattr(tensor, name, item.to(tensor.device) if name == "grad" else item)


def as_leaf(cls: type, tensor: Any, requires_grad: bool) -> Any:
    return sys.modules["torch"].Tensor._make_subclass(cls, tensor, requires_grad)


def coo_parts(tensor: Any) -> tuple[Any, ...]:
    """The public accessors refuse an uncoalesced tensor."""
    return tensor._indices(), tensor._values()


def unwrap(value: Any) -> Any:
    """What DDP, torch.compile, Accelerate or an asynchronous collective wraps; anything else as it is."""
    if _is(value, "torch.nn.parallel.distributed", "DistributedDataParallel"):
        return value.module
    if _is(value, "torch._dynamo.eval_frame", "OptimizedModule"):
        return value._orig_mod
    if _is(value, "accelerate.optimizer", "AcceleratedOptimizer"):
        return value.optimizer
    if _is(value, "accelerate.scheduler", "AcceleratedScheduler"):
        return value.scheduler
    if _is(value, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return value.trigger_wait()
    if type(value) is FunctionType and value.__globals__.get("__name__", "").startswith("torch._dynamo"):
        return vars(value).get("_torchdynamo_orig_callable", value)
    return value


def is_dtensor(value: object) -> bool:
    return _is(value, "torch.distributed.tensor", "DTensor")


def describe_placement(placement: Any) -> tuple[str, ...]:
    if placement.is_replicate():
        return ("replicate",)
    if placement.is_partial():
        return ("partial", placement.reduce_op if type(placement).__name__ == "Partial" else repr(placement))
    return ("shard", repr(placement))


def shard_stretches(mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Held | None:
    """Which part of a DTensor this rank holds, or None if it is outside the mesh.

    It is found by splitting a range of indices as torch split the data.
    """
    torch = sys.modules["torch"]
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    indices: dict[int, Any] = {}
    for axis, placement in enumerate(placements):
        if placement.is_replicate() or placement.is_partial():
            continue
        dim = placement.dim
        if dim not in indices:
            along_dim = [1] * len(shape)
            along_dim[dim] = -1
            indices[dim] = torch.arange(shape[dim], device="cpu").view(along_dim)
        pieces, _ = placement._split_tensor(indices[dim], mesh.size(axis), with_padding=False)
        indices[dim] = pieces[coordinate[axis]]
    held = list(all_of(shape))
    for dim, chosen in indices.items():
        held[dim] = _stretches(chosen.flatten())
    return tuple(held)


def all_of(shape: Sequence[int]) -> Held:
    return tuple(((0, length),) for length in shape)


def _stretches(indices: Any) -> Stretches:
    gaps = (indices.diff() != 1).nonzero().flatten() + 1
    runs = indices.tensor_split(gaps.tolist())
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


def unsharded_module(value: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and state that a module would have without FSDP2 and tensor parallelism, if it has either."""
    if "torch.distributed.tensor" not in sys.modules or not _is(value, "torch.nn", "Module"):
        return None
    cls, own = type(value), vars(value)
    tables = {name: table for name, table in own.items() if "hooks" in name and type(table) is OrderedDict}
    hooks = {key for table in tables.values() for key, hook in table.items() if _is_parallel_hook(hook)}
    extras = {name for name in own if name.startswith(("__composable_api", "_fsdp_", "_is_fsdp_"))}
    if not hooks and not extras:
        return None
    if _is(value, "torch.distributed.fsdp", "FSDPModule"):
        cls = cls.__bases__[-1]
    state = {name: item for name, item in value.__getstate__().items() if name not in extras}
    for name, table in tables.items():
        state[name] = OrderedDict((key, hook) for key, hook in table.items() if key not in hooks)
    return cls, state


def _is_parallel_hook(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith(("torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed._composable"))


def fsdp_parameter_groups(state: Any) -> list[Any]:
    return list(getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]))


def shards_of_gathered(model: Any) -> dict[int, Any]:
    """FSDP2's sharded parameters in a model, by the id of the gathered copy of each."""
    states = [part._get_fsdp_state() for part in model.modules() if _is(part, "torch.distributed.fsdp", "FSDPModule")]
    groups = [group for state in states for group in fsdp_parameter_groups(state)]
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    gathered = [parameter for parameter in parameters if hasattr(parameter, "_unsharded_param")]
    return {id(parameter._unsharded_param): parameter.sharded_param for parameter in gathered}
