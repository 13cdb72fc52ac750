"""Brings DDP and FSDP2 models back to the start of an iteration."""

import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from . import rank_groups
from .capabilities import Capability
from .torch_values import fsdp_parameter_groups

FIRST_BUCKET_BYTES: int = getattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1 << 20)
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
    lambda: (
        sys.modules["torch.distributed.fsdp"].FSDPModule._get_fsdp_state,
        sys.modules["torch.distributed._composable_state"]._module_state_mapping,
    ),
    "FSDP2 models are not reset after a fault in mid-step, and must be made again",
    module="torch.distributed.fsdp",
)
_BACKWARD = Capability(
    lambda: torch.autograd._engine_run_backward,  # type: ignore[attr-defined]
    "the gradients of an unfinished step stay after a fault",
)


@_BACKWARD.otherwise()
def before_backward(note: Callable[[Any], None]) -> None:
    """Call `note` with the losses before each backward pass that adds to gradients, which `autograd.grad` does not."""
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    def noting(losses: Any) -> None:
        note(losses)

    @wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):
            noting(args[0])
        return original(*args, **kwargs)

    rank_groups.never_compile(noting)
    rank_groups.never_compile(run, with_callees=False)
    autograd._engine_run_backward = run


def free_saved_tensors(tensors: Iterable[Any]) -> None:
    """Free the activations that the graphs behind these tensors keep for a backward pass."""
    pending = []
    for tensor in tensors:
        with suppress(RuntimeError):
            pending.append(tensor.grad_fn)
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        for name in dir(type(node)):
            if name.startswith("_raw_saved_"):
                with suppress(RuntimeError):  # It has been freed, or is not kept here.
                    _free_saved(getattr(node, name))


def _free_saved(saved: Any) -> None:
    """torch has no call for this. But it replaces a saved tensor by whatever a hook packs it into, here nothing."""
    if not isinstance(saved, tuple):
        saved = (saved,)
    for tensor in saved:
        with suppress(RuntimeError, AttributeError):
            tensor.register_hooks(lambda _: None, _refuse_backward)


def _refuse_backward(_: None) -> Any:
    raise RuntimeError("this graph was freed when a rank ran out of memory. Run its forward pass again.")


def reset_scaler(scaler: Any) -> None:
    """Have a GradScaler forget whose gradients it has unscaled in this step."""
    vars(scaler).get("_per_optimizer_states", {}).clear()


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
    """Return the gradient buckets in use, and those that a next iteration would use. The reducer must then be renewed.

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


class _NoZeros(TorchDispatchMode):
    """The reducer tells its buckets only along with a zeroed copy of each."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if operator is torch.ops.aten.zeros_like.default else operator(*args, **kwargs or {})


def next_layout(ddp: Any) -> list[list[int]]:
    """Like the second of `buckets`, but from when each gradient was ready, which leaves the reducer whole."""
    parameters, sparse = _parameter_lister(ddp)()
    times = ddp.reducer.get_backward_stats()
    all_were_timed = len(times) == len(parameters) and all(times)
    if ddp._has_rebuilt_buckets or ddp.find_unused_parameters or not all_were_timed:
        return _layout(ddp)
    order = sorted(range(len(times)), key=times.__getitem__)
    first_cap = getattr(getattr(ddp, "_bucket_config", None), "first_bucket_bytes_cap", FIRST_BUCKET_BYTES)
    limits = [first_cap, ddp.bucket_bytes_cap]
    assign: Any = dist._compute_bucket_assignment_by_size  # type: ignore[attr-defined]
    return list(assign([parameters[index] for index in order], limits, sparse, order)[0])


def _layout(ddp: Any) -> list[list[int]]:
    """Return the indices of the parameters in each bucket, or nothing if that cannot be told."""
    parameters, sparse = _parameter_lister(ddp)()
    if any(sparse):  # the reducer cannot list a sparse bucket that has had no gradient yet
        return []
    index = {id(parameter): i for i, parameter in enumerate(parameters)}
    with suppress(KeyError):
        with _NoZeros():  # type: ignore[no-untyped-call]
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
    if not _parameter_lister(ddp)()[0]:  # all are frozen for now
        ddp._update_process_group(ddp.process_group)
        return
    ddp.reducer._remove_autograd_hooks()
    builtin = builtin_hook(ddp)
    ddp.reducer = ddp.logger = None  # This frees the old buckets, so that the new ones can take their room.
    make_reducer(ddp, layout, builtin)


def builtin_hook(ddp: Any) -> str:
    kind, _, name = ddp._get_ddp_logging_data().get("comm_hook", "").partition(".")
    return str(name) if kind == "BuiltinCommHookType" else ""


def synced_buffers(ddp: Any) -> list[Any]:
    """List the buffers that each forward pass overwrites with rank 0's."""
    if not ddp.broadcast_buffers:
        return []
    return [buffer for name, buffer in ddp.module.named_buffers() if name not in ddp.parameters_to_ignore]


@contextmanager
def buffer_sync_kept(ddp: Any) -> Iterator[None]:
    """A forward pass broadcasts the buffers and, if it needs no gradients, has the next one skip that. Undo both."""
    was_due = ddp.require_forward_param_sync
    is_overwritten = was_due and dist.get_rank(ddp.process_group) != 0
    earlier = [(buffer, buffer.clone()) for buffer in synced_buffers(ddp) if is_overwritten]
    try:
        yield
    finally:
        ddp.require_forward_param_sync = was_due
        for buffer, values in earlier:
            buffer.data.copy_(values)


def make_reducer(ddp: Any, layout: list[list[int]], builtin: str) -> None:
    """Give the model a new reducer with these buckets, and register its communication hooks again.

    DDP takes no layout as an argument, so the function with which it works one out is swapped for the length of a call.
    """
    parameters, sparse = _parameter_lister(ddp)()
    hooks = ddp._comm_hooks
    ddp._comm_hooks = []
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
    if builtin:
        ddp._register_builtin_comm_hook(getattr(package.BuiltinCommHookType, builtin))
    type(ddp)._active_ddp_module = None


@_FSDP.otherwise(list)
def _fsdp_modules() -> list[Any]:
    known = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    return [module for module in list(known) if isinstance(module, sys.modules["torch.distributed.fsdp"].FSDPModule)]


def fsdp_roots() -> list[Any]:
    return [module for module in _fsdp_modules() if module._get_fsdp_state()._is_root]


def fsdp_gathered() -> list[tuple[Any, Any]]:
    """List the whole parameters that FSDP2 puts in a module while it runs, each with its shard."""
    gathered = [parameter for parameter in _fsdp_parameters() if hasattr(parameter, "_unsharded_param")]
    return [(parameter._unsharded_param, parameter.sharded_param) for parameter in gathered]


def fsdp_gradient_places() -> list[tuple[Any, Any, str]]:
    """List each shard, with an object and an attribute in which its gradient may be accumulating."""
    found = [(shard, whole, "grad") for whole, shard in fsdp_gathered()]
    for parameter in _fsdp_parameters():
        shard = parameter.sharded_param
        found.append((shard, shard, "grad"))
        found.append((shard, parameter, "unsharded_accumulated_grad"))
    return found


def _all_fsdp_groups() -> list[Any]:
    return [group for module in _fsdp_modules() for group in fsdp_parameter_groups(module._get_fsdp_state())]


def _fsdp_parameters() -> list[Any]:
    return [parameter for group in _all_fsdp_groups() for parameter in group.fsdp_params]


def fsdp_ranks(parameter_ids: Container[int]) -> tuple[int, ...]:
    """Return the ranks among which FSDP2 averages the gradients of any of these parameters."""
    for parameter in _fsdp_parameters():
        if id(parameter.sharded_param) in parameter_ids:
            return tuple(sorted(parameter.mesh_info.mesh.mesh.flatten().tolist()))
    return ()


def fsdp_replicas(parameter_ids: Container[int]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """For hybrid sharding, return the ranks that hold the same shards as this one, and those shards by name."""
    shards: dict[tuple[int, ...], dict[str, Any]] = {}
    for group in _all_fsdp_groups():
        for parameter in group.fsdp_params:
            replicas = getattr(parameter.mesh_info, "replicate_process_group", None)
            if replicas is None or not group.all_reduce_grads or id(parameter.sharded_param) not in parameter_ids:
                continue
            ranks = tuple(torch.distributed.get_process_group_ranks(replicas))
            shards.setdefault(ranks, {})[parameter._param_fqn] = parameter.sharded_param
    return next(iter(shards.items()), ((), {}))


def averages_plainly(ddp: Any) -> bool:
    """Whether the last backward pass was to leave all ranks with the same gradients."""
    return bool(ddp.require_backward_grad_sync) and not ddp._comm_hooks


def fsdp_busy(root: Any) -> bool:
    context = root._get_fsdp_state()._state_ctx
    return context.iter_forward_root is not None or bool(context.post_backward_final_callback_queued)


def reset_fsdp(root: Any) -> None:
    """Bring an FSDP2 model back to where it is between two steps, with all its parameters sharded."""
    context = root._get_fsdp_state()._state_ctx
    groups = [group for state in context.all_states for group in fsdp_parameter_groups(state)]
    for group in groups:
        group._all_gather_result = None  # A reset would wait for it, on the group that was cut.
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        _reset_older_fsdp(root._get_fsdp_state(), groups)


def _reset_older_fsdp(root_state: Any, groups: list[Any]) -> None:
    """torch has no reset before 2.13. No event needs waiting for, since a failed cell ends by waiting for its GPU."""
    idle = type(root_state._training_state).IDLE
    for group in groups:
        group._post_reduce_event = None
        group._reshard_after_forward_event = None
        group._all_reduce_state = None
        group._partial_reduce_output = None
        group._post_forward_indices.clear()
        group._training_state = idle
        group._to_sharded()
    context = root_state._state_ctx
    for state in context.all_states:
        state._modules_to_run_forward.clear()
        state._training_state = idle
    context.iter_forward_root = None
    context.post_backward_final_callback_queued = False
    communication = root_state._comm_ctx
    communication.all_gather_state = None
    communication.reduce_scatter_state = None
    communication.post_forward_order.clear()


def hooks_numbered() -> int:
    return int(torch.utils.hooks.RemovableHandle.next_id)


def number_hooks_from(number: int) -> None:
    """Give new hooks at least this number. Otherwise one could take the number, and so the place, of a restored one."""
    torch.utils.hooks.RemovableHandle.next_id = max(number, hooks_numbered())


def number_hooks_apart() -> None:
    """Give the rank's hooks numbers far above the notebook's. Otherwise one could take the place of one from there."""
    torch.utils.hooks.RemovableHandle.next_id += 1 << 40
