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
    """Whether its strided memory is all there is to it. A subclass with its own pickling or dispatch may hold more."""
    torch = sys.modules["torch"]
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        if kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__):
            return False
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return False
    if tensor.layout is not torch.strided:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def version(tensor: Any) -> int:
    """Return torch's count of a tensor's changes. Should torch drop that, the number differs each time."""
    if tensor.is_inference():
        return 0
    return getattr(tensor, "_version", time.monotonic_ns())


def attributes(tensor: Any) -> tuple[tuple[str, Any], ...]:
    """Return its Python attributes, without the mark that running compiled code leaves, which is no change."""
    return tuple([pair for pair in vars(tensor).items() if pair[0] != "_dynamo_static_input_type"])


def extras(tensor: Any, grad: bool = True) -> tuple[tuple[str, Any], ...]:
    """Return the gradient and the tables of hooks that it has. A hook's handle holds that very table."""
    if not tensor.requires_grad:
        return ()
    names = ["_backward_hooks", "_post_accumulate_grad_hooks"]
    if grad and tensor.is_leaf:
        names.append("grad")
    found = []
    for name in names:
        item = getattr(tensor, name)
        if item is not None:
            found.append((name, item))
    return tuple(found)


def set_extras(tensor: Any, given: tuple[tuple[str, Any], ...]) -> None:
    for name, item in given:
        if getattr(tensor, name) is not item:
            setattr(tensor, name, item.to(tensor.device) if name == "grad" else item)


def as_leaf(cls: type, tensor: Any, requires_grad: bool) -> Any:
    return sys.modules["torch"].Tensor._make_subclass(cls, tensor, requires_grad)


def coo_parts(tensor: Any) -> tuple[Any, ...]:
    """Return a sparse tensor's indices and values. The public accessors refuse an uncoalesced one."""
    return tensor._indices(), tensor._values()


def unwrap(value: Any) -> Any:
    """Return what DDP, torch.compile, Accelerate or an asynchronous collective wraps, and anything else as it is."""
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
    """Split indices into runs of consecutive ones."""
    gaps = (indices.diff() != 1).nonzero().flatten() + 1
    runs = indices.tensor_split(gaps.tolist())
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


def unsharded_module(value: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and state that a module would have without FSDP2 and tensor parallelism, if it has either."""
    if "torch.distributed.tensor" not in sys.modules or not _is(value, "torch.nn", "Module"):
        return None
    cls = type(value)
    own = vars(value)
    named_for_hooks = [name for name in own if "hooks" in name]
    tables = {name: own[name] for name in named_for_hooks if type(own[name]) is OrderedDict}
    hooks = set()
    for table in tables.values():
        hooks |= {key for key, hook in table.items() if _is_parallel_hook(hook)}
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
    """A newer torch has a list of them for each module, and an older one at most one."""
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups:
        return list(groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def shards_of_gathered(model: Any) -> dict[int, Any]:
    """FSDP2's sharded parameters in a model, by the id of the gathered copy of each."""
    states = [part._get_fsdp_state() for part in model.modules() if _is(part, "torch.distributed.fsdp", "FSDPModule")]
    groups = [group for state in states for group in fsdp_parameter_groups(state)]
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    gathered = [parameter for parameter in parameters if hasattr(parameter, "_unsharded_param")]
    return {id(parameter._unsharded_param): parameter.sharded_param for parameter in gathered}
