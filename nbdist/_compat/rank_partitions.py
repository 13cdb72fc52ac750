"""FSDP1 and ZeRO, which split state over the ranks without DTensors."""

import re
import sys
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakSet

FSDP1_MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"
_fsdp1_wrappers: WeakSet[Any] = WeakSet()
_WRAPPERS = re.compile(r"(?:_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


class FlatSlice(NamedTuple):
    """One of the original parameters in an FSDP1 flat parameter."""

    name: str
    shape: tuple[int, ...]
    flat: Any
    original: Any  # the parameter that an optimizer sees with `use_orig_params`, or else None
    offset: int  # in this rank's shard of the flat parameter
    start: int  # like `stop`, in the flattened original
    stop: int
    is_alias: bool = False  # it is a second name for a tied parameter

    def of(self, shard: Any) -> Any:
        """Its elements in this rank's shard of the flat parameter, or of an optimizer's state for that."""
        return shard.detach()[self.offset : self.offset + self.stop - self.start]


def plain_name(name: str) -> str:
    """A parameter's name without the wrappers on the way to it."""
    return _WRAPPERS.sub("", name)


def flat_slices(model: Any) -> list[FlatSlice]:
    """List the original parameters in a model's flat ones. A tied parameter comes once for each of its names."""
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    found = []
    prefixes = {id(module): prefix for prefix, module in model.named_modules()}

    def name_of(info: Any) -> str:
        return plain_name(f"{prefixes[id(info.module)]}.{info.param_name}").lstrip(".")

    for module in model.modules():
        if not isinstance(module, wrapper) or module._handle is None:
            continue
        flat = module._handle.flat_param
        primaries = {}
        for index, info in enumerate(flat._param_infos):
            shard = flat._shard_param_infos[index]
            span = (0, 0, 0)
            if shard.in_shard:
                span = (shard.offset_in_shard, shard.intra_param_start_idx, shard.intra_param_end_idx + 1)
            original = flat._params[index] if flat._params else None
            found.append(FlatSlice(name_of(info), tuple(flat._shapes[index]), flat, original, *span))
            primaries[id(info.module), info.param_name] = found[-1]
        for info in flat._shared_param_infos:
            primary = primaries[id(info.prim_module), info.prim_param_name]
            found.append(primary._replace(name=name_of(info), is_alias=True))
    return found


def is_flat(tensor: Any) -> bool:
    """Whether it is a flat parameter, or one of the original parameters inside one."""
    return not vars(tensor).keys().isdisjoint(("_is_flat_param", "_fsdp_flattened"))


def flat_shard(flat: Any) -> Any:
    """This rank's shard, also while the flat parameter is gathered."""
    return getattr(flat, "_local_shard", flat.data)  # The first forward pass sets `_local_shard`.


def track_fsdp1(module: Any) -> None:
    """Call this with FSDP1_MODULE once it is imported. torch keeps no list of these wrappers."""
    original = module.FullyShardedDataParallel.__init__

    @wraps(original)
    def tracked(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        note_fsdp1(self)

    module.FullyShardedDataParallel.__init__ = tracked


def note_fsdp1(wrapper: Any) -> None:
    _fsdp1_wrappers.add(wrapper)


def fsdp1_roots() -> list[Any]:
    return [wrapper for wrapper in list(_fsdp1_wrappers) if wrapper._is_root]


def fsdp1_parameters() -> list[Any]:
    """List the flat parameters, and the original ones inside them if an optimizer sees those."""
    flats = [wrapper._handle.flat_param for wrapper in list(_fsdp1_wrappers) if wrapper._handle is not None]
    found = []
    for flat in flats:
        found.append(flat)
        found += flat._params or ()
    return found


def is_fsdp1_part(value: Any) -> bool:
    """Whether it is FSDP1's bookkeeping about this rank's shards."""
    kind = type(value)
    return kind.__name__ in ("FlatParamHandle", "_ExecOrderData") and kind.__module__.startswith("torch.")


def is_fsdp1_busy(root: Any) -> bool:
    """Whether it is between the start of a forward pass and the end of the backward one."""
    for state in root._all_fsdp_states:
        awaits_backward = state._handle is not None and hasattr(state._handle.flat_param, "_post_backward_hook_state")
        if awaits_backward or state.training_state.name != "IDLE":
            return True
    return False


def reset_fsdp1(root: Any) -> None:
    """Do what the end of a backward pass does, without its collectives. FSDP1 has no method for that."""
    for state in root._all_fsdp_states:
        state.training_state = type(state.training_state).IDLE
        if state._handle is not None:
            _reset_handle(state._handle)
    root._post_backward_callback_queued = False
    root._exec_order_data.handles_post_forward_order.clear()
    root._exec_order_data.current_order_index = 0


def _reset_handle(handle: Any) -> None:
    flat = handle.flat_param
    handle._training_state = type(handle._training_state).IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._needs_pre_forward_unshard = False
    handle._post_forward_index = None
    if hasattr(flat, "_post_backward_hook_state"):
        flat._post_backward_hook_state[-1].remove()
        del flat._post_backward_hook_state
    flat._post_backward_called = False
    handle.reshard(handle.uses_sharded_strategy)
    handle.post_reshard()
    if hasattr(flat, "_saved_grad_shard"):
        flat.grad = flat._saved_grad_shard
        del flat._saved_grad_shard


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer that holds the state. ZeRO keeps one for this rank's parameters."""
    is_zero = any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(optimizer).__mro__)
    if is_zero:
        return optimizer.optim
    return optimizer
