"""Brings DDP and FSDP2 models back to the start of an iteration."""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .capabilities import Capability

_DDP_METHODS = ["_ddp_init_helper", "_update_process_group", "_get_ddp_logging_data", "_set_static_graph"]
_DDP_METHODS += ["_build_debug_param_to_name_mapping", "_register_builtin_comm_hook", "will_sync_module_buffers"]
_REDUCER_METHODS = ["_check_reducer_finalized", "_remove_autograd_hooks", "_get_zeros_like_grad_buckets"]
_DDP = Capability(
    lambda: (
        attrgetter(*_DDP_METHODS)(DistributedDataParallel),
        _parameter_lister(DistributedDataParallel),
        attrgetter(*_REDUCER_METHODS)(torch._C._distributed_c10d.Reducer),
        attrgetter("_compute_bucket_assignment_by_size")(dist),
    ),
    "DDP models are neither repaired nor compared after a fault: wrap `model.module` in DDP again",
)
_FSDP = Capability(
    lambda: sys.modules["torch.distributed.fsdp"].FSDPModule._get_fsdp_state,
    "FSDP2 models are not reset after a fault in mid-step, and must be made again",
    module="torch.distributed.fsdp",
)


@_DDP.otherwise()
def on_new_ddp(record: Callable[[Any], None]) -> None:
    original: Any = DistributedDataParallel._ddp_init_helper

    @wraps(original)
    def helper(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        record(self)

    DistributedDataParallel._ddp_init_helper = helper  # type: ignore[method-assign]


def mid_backward(ddp: Any) -> bool:
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def ignored_parameters(ddp: Any) -> set[str]:
    return set(ddp.parameters_to_ignore)


def buckets(ddp: Any) -> tuple[list[list[int]], list[list[int]]]:
    """The gradient buckets in use, and those that a next iteration would use. This spoils the reducer.

    Their layout decides the order of additions, and so the last bits of the gradients.
    """
    now = _layout(ddp)
    if not mid_backward(ddp) and not ddp._has_rebuilt_buckets:
        with suppress(RuntimeError, AttributeError):
            # DDP reorders its buckets before the second iteration, as rank 0 decides. Let it, on a group of one.
            alone = _group_of_one()
            ddp.reducer._update_process_group(alone)
            ddp.reducer._rebuild_buckets()
    return now, _layout(ddp)


def _parameter_lister(ddp: Any) -> Any:
    return getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer


def _layout(ddp: Any) -> list[list[int]]:
    index = {id(parameter): i for i, parameter in enumerate(_parameter_lister(ddp)()[0])}
    with suppress(KeyError):
        found = ddp.reducer._get_zeros_like_grad_buckets()
        layout = [[index[id(parameter)] for parameter in bucket.parameters()] for bucket in found]
        if sum(map(len, layout)) == len(index):
            return layout
    return []  # parameters were frozen, thawed or replaced since DDP saw them


def _group_of_one() -> Any:
    native: Any = torch._C._distributed_c10d
    store = native.HashStore()
    group = native.ProcessGroup(store, 0, 1)
    backend = native.ProcessGroupGloo(store, 0, 1)
    group._set_default_backend(native.ProcessGroup.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), native.ProcessGroup.BackendType.GLOO, backend)
    return group


def renew_reducer(ddp: Any, layout: list[list[int]]) -> None:
    """Replace the reducer, whose state after a broken iteration cannot be cleared in full."""
    parameters, sparse = _parameter_lister(ddp)()
    if not parameters:  # all are frozen for now
        ddp._update_process_group(ddp.process_group)
        return
    name = ddp._get_ddp_logging_data().get("comm_hook", "")
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    ddp.reducer._remove_autograd_hooks()
    package: Any = dist
    assign = package._compute_bucket_assignment_by_size
    if layout:
        package._compute_bucket_assignment_by_size = lambda *_: (layout[::-1], [ddp.bucket_bytes_cap] * len(layout))
    try:
        ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    finally:
        package._compute_bucket_assignment_by_size = assign
    ddp._has_rebuilt_buckets = False
    ddp.require_forward_param_sync = True
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if name.startswith("BuiltinCommHookType."):
        ddp._register_builtin_comm_hook(getattr(package.BuiltinCommHookType, name.partition(".")[2]))
    type(ddp)._active_ddp_module = None


@_FSDP.otherwise(list)
def fsdp_roots() -> list[Any]:
    cls = sys.modules["torch.distributed.fsdp"].FSDPModule
    found = [value for value in gc.get_objects() if issubclass(type(value), cls)]
    return [module for module in found if (state := module._get_fsdp_state()) and state._is_root]


def fsdp_mid_backward(root: Any) -> bool:
    return bool(root._get_fsdp_state()._state_ctx.post_backward_final_callback_queued)


def fsdp_busy(root: Any) -> bool:
    return root._get_fsdp_state()._state_ctx.iter_forward_root is not None or fsdp_mid_backward(root)


def reset_fsdp(root: Any, clear_gradients: bool) -> None:
    if not hasattr(root, "reset_iter_state"):
        if fsdp_busy(root):
            raise RuntimeError(f"torch {torch.__version__} cannot reset an FSDP2 model in mid-step; torch 2.13 can")
        return
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for group in state._fsdp_param_groups:
            group._all_gather_result = None  # the reset would wait for it, on the group that was cut
            for parameter in group.fsdp_params if clear_gradients else ():
                parameter.unsharded_accumulated_grad = None
                if (whole := getattr(parameter, "_unsharded_param", None)) is not None:
                    whole.grad = None
    root.reset_iter_state()
    if clear_gradients:
        root.zero_grad()


def number_hooks_apart() -> None:
    """Or a hook of the rank's could take the number, and so the place, of one that came from the notebook."""
    torch.utils.hooks.RemovableHandle.next_id += 1 << 40
