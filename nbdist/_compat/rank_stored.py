"""Recipes for a rank's live training objects, so that they go on in another process, or in a world of another size.

A recipe leaves out whatever follows from the rank's place in the world, and `finish` works that out again. Saved
folders name the functions here.
"""

import importlib
import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import FunctionType
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from . import hugging_face, rank_loaders, rank_models, rank_partitions, recipes
from .recipes import FSDP, LAID_OUT, UNPICKLABLE, Recipe, in_place, set_attributes

_FSDP = "torch.distributed.fsdp._fully_shard"
_KEYS = ("STATE_KEY", "REGISTRY_KEY")
UNREDUCED_GRADIENT = "unsharded_accumulated_grad"  # where FSDP2 keeps what the ranks have not added up yet
_BOOK = recipes.Book()
of = _BOOK.of


class Writing(Protocol):
    """What takes the objects apart. In a recipe, it stands for the `Reading` that will restore them."""

    device: torch.device

    def mark(self, trait: str) -> None: ...
    def mark_placed(self) -> None: ...
    def key_of(self, ddp: Any) -> object: ...


class Reading(Protocol):
    device: torch.device

    def group(self, name: str) -> Any: ...
    def adopt(self, ddp: Any, key: object) -> None: ...


def _attributes(value: Any, drop: Iterable[str] = (), **changed: Any) -> Recipe:
    """Make a recipe from the object's attributes, without those in `drop`, and with other values for the `changed`."""
    state = {name: changed.get(name, item) for name, item in vars(value).items() if name not in drop}
    return in_place(object.__new__, (type(value),), state, set_attributes)


@_BOOK.for_instances_of("weakref.ReferenceType", "builtins.weakref")
def _weak(reference: Any, _: Writing) -> Recipe | None:
    return (_refer_weakly, (reference(),)) if type(reference) is weakref.ref else None


@_BOOK.for_instances_of("weakref.ProxyType", "weakref.CallableProxyType", "builtins.weakproxy")
def _proxy(proxy: Any, _: Writing) -> Recipe:
    try:
        return weakref.proxy, (proxy.__repr__.__self__,)
    except ReferenceError:
        return _dead_proxy, ()


def _dead_proxy() -> Any:
    return weakref.proxy(set())


def _refer_weakly(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


@_BOOK.for_instances_of("builtins.function")
def _decorated(function: Any, _: Writing) -> Recipe | None:
    """The function under a library's decorator, such as `fully_shard`'s, which is a key in its tables."""
    wrapper = getattr(sys.modules.get(function.__module__), "__dict__", {}).get(function.__qualname__)
    if function.__module__ == "__main__" or type(wrapper) is not FunctionType:
        return None
    if vars(wrapper).get("__wrapped__") is not function:
        return None
    return getattr, (wrapper, "__wrapped__")


@_BOOK.for_instances_of("torch.device")
def _device(device: Any, writing: Writing) -> Recipe | None:
    """The rank's own GPU is restored as that of whichever rank reads it."""
    if device == writing.device and device.type != "cpu":
        return getattr, (writing, "device")
    return None


@_BOOK.for_instances_of("torch.utils.data.dataloader._BaseDataLoaderIter")
def _loader_iterator(iterator: Any, writing: Writing) -> Recipe | None:
    writing.mark(UNPICKLABLE)
    return rank_loaders.recipe(iterator)


@_BOOK.for_instances_of(
    "torch.utils.data.distributed.DistributedSampler",
    *(f"accelerate.data_loader.{name}" for name in ("BatchSamplerShard", "IterableDatasetShard")),
)
def _for_one_rank(_: Any, writing: Writing) -> None:
    writing.mark_placed()


@_BOOK.for_instances_of(
    "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer",
    "torch.distributed.fsdp._flat_param.FlatParamHandle",
)
def _partitioned(_: Any, writing: Writing) -> None:
    writing.mark(LAID_OUT)
    writing.mark(UNPICKLABLE)


@_BOOK.for_instances_of("torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel")
def _fsdp1(_: Any, writing: Writing) -> None:
    writing.mark(FSDP)


@_BOOK.for_instances_of("torch.distributed.fsdp._common_utils._FSDPDeviceHandle")
def _fsdp1_device(handle: Any, _: Writing) -> Recipe:
    """It passes every question on to a module, which a blank instance lacks."""
    return type(handle), (handle._FSDPDeviceHandle__device,)


@_BOOK.for_instances_of("torch.amp.grad_scaler.GradScaler")
def _scaler(scaler: Any, _: Writing) -> Recipe:
    """Its own pickle is refused between `unscale_` and `update`, and what it notes there is keyed by addresses."""
    notes = vars(scaler).get("_per_optimizer_states")
    return _attributes(scaler, _per_optimizer_states=notes and defaultdict(notes.default_factory))


@_BOOK.for_instances_of("matplotlib.cbook.CallbackRegistry")
def _callbacks(registry: Any, _: Writing) -> Recipe:
    """Its own pickle advances a counter, so that a figure would seem to change in every cell."""
    state = registry.__getstate__()
    if type(state.get("_cid_gen")) is int:
        registry._cid_gen = itertools.count(state["_cid_gen"])
    return object.__new__, (type(registry),), state


@_BOOK.for_instances_of("weakref.WeakKeyDictionary", "weakref.WeakValueDictionary")
def _weak_mapping(mapping: Any, _: Writing) -> Recipe:
    return type(mapping), (), None, None, list(mapping.items())


@_BOOK.for_instances_of(*(f"accelerate.state.{name}" for name in ("PartialState", "AcceleratorState", "GradientState")))
def _accelerate_state(state: Any, _: Writing) -> Recipe:
    """All instances of one of these classes share their attributes."""
    found = sys.modules["accelerate.state"].PartialState._shared_state
    return _share_state, (type(state), {name: item for name, item in vars(state).items() if name not in found})


def _share_state(cls: Any, settings: dict[str, Any]) -> Any:
    process = vars(sys.modules["accelerate.state"].PartialState())
    state = object.__new__(cls)
    state.__dict__ = cls._shared_state
    if not vars(state):
        vars(state).update(settings | (process if cls.__name__ == "AcceleratorState" else {}))
    return state


# Groups and meshes


def _find_group(reading: Reading, name: str) -> Any:
    """Folders of version 1 name this."""
    return reading.group(name)


@_BOOK.for_instances_of("torch.distributed.device_mesh.DeviceMesh")
def _mesh(mesh: Any, writing: Writing) -> Recipe:
    if is_whole_world(mesh):
        return _world_mesh, (writing, mesh.get_group(), mesh.device_type == "cpu", mesh.mesh_dim_names)
    writing.mark(LAID_OUT)
    groups = [mesh.get_group(axis) for axis in range(mesh.ndim)] if mesh.get_coordinate() is not None else []
    return _attributes(mesh, ["_hash"], _dim_group_names=groups, _pg_registry={})


def is_whole_world(mesh: Any) -> bool:
    alone = getattr(mesh, "_root_mesh", None) is None
    return bool(alone and mesh.ndim == 1 and mesh.mesh.tolist() == list(range(dist.get_world_size())))


def _world_mesh(reading: Reading, group: Any, on_cpu: bool, names: tuple[str, ...] | None) -> Any:
    return DeviceMesh.from_group(group, "cpu" if on_cpu else reading.device.type, mesh_dim_names=names)


def _finish_mesh(mesh: Any, _: Reading) -> None:
    """The recipe has put the groups in the place of their names, since they may have other names here."""
    groups = [group for group in getattr(mesh, "_dim_group_names", ()) if not isinstance(group, str)]
    if not groups:
        return
    mesh._dim_group_names = [group.group_name for group in groups]
    for owner in (mesh, getattr(mesh, "_root_mesh", None)):
        if owner:
            vars(owner).get("_pg_registry", {}).update(zip(mesh._dim_group_names, groups, strict=True))


@_BOOK.for_instances_of("torch.distributed.tensor._dtensor_spec.DTensorSpec")
def _spec(spec: Any, _: Writing) -> Recipe:
    return _attributes(spec, _hash=None)


def local_part(dtensor: Any) -> Any:
    return dtensor._local_tensor


def with_local_part(local: Any, mesh: Any, placements: Any, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    """`DTensor.from_local` would move a part that is offloaded to the mesh's device."""
    specs = importlib.import_module("torch.distributed.tensor._dtensor_spec")
    spec = specs.DTensorSpec(mesh, placements, specs.TensorMeta(torch.Size(shape), stride, local.dtype))
    return sys.modules["torch.distributed.tensor"].DTensor(local, spec, requires_grad=False)


# DDP


@_BOOK.for_instances_of("torch.nn.parallel.distributed.DistributedDataParallel")
def _ddp(ddp: Any, writing: Writing) -> Recipe:
    """The reducer cannot be pickled. A tuple stands in its place, from which `_finish_ddp` makes a new one."""
    layout = tuple(map(tuple, rank_models.next_layout(ddp)))
    reducer = (layout, rank_models.builtin_hook(ddp), writing.key_of(ddp), bool(ddp.device_ids))
    state = {name: item for name, item in vars(ddp).items() if name != "logger"}
    state |= {"device_ids": None, "output_device": None, "_has_rebuilt_buckets": False, "_compiled_call_impl": None}
    state |= {"reducer": reducer, "require_forward_param_sync": True}
    if "_bucket_config" in state:  # its class is not in every torch
        state["_bucket_config"] = tuple(vars(ddp._bucket_config).items())
    return in_place(object.__new__, (type(ddp),), state, _set_ddp)


def _set_ddp(ddp: Any, state: dict[str, Any]) -> None:
    """A living model's reducer must let go of the parameters."""
    reducer = vars(ddp).get("reducer")
    if reducer is not None and type(reducer) is not tuple:
        reducer._remove_autograd_hooks()
    set_attributes(ddp, state)


def _adapt_ddp(ddp: Any) -> None:
    """Give a model that another release of torch stored the attributes that this release expects."""
    own = vars(ddp)
    config_class = getattr(
        sys.modules[torch.nn.parallel.DistributedDataParallel.__module__], "_BucketCapacityConfig", None
    )
    if config_class is None:
        own.pop("_bucket_config", None)
    else:
        cap = own["bucket_bytes_cap"]
        first_cap = rank_models.FIRST_BUCKET_BYTES if own.get("bucket_bytes_cap_default") else cap
        config = own.get("_bucket_config")
        if config is None:
            own["_bucket_config"] = config_class(cap, (), first_cap)
        elif type(config) is tuple:
            own["_bucket_config"] = config_class(**dict(config))
    own.setdefault("bucket_bytes_cap_list", [])
    own.setdefault("batched_grad_copy", False)
    # A torch that has renamed this attribute keeps the old name as a property of the class.
    if hasattr(type(ddp), "broadcast_buffers"):
        if "broadcast_buffers" in own:
            own["forward_sync_buffers"] = own.pop("broadcast_buffers")
    elif "forward_sync_buffers" in own:
        own["broadcast_buffers"] = own.pop("forward_sync_buffers")


def _finish_ddp(ddp: Any, reading: Reading) -> None:
    if type(ddp.reducer) is not tuple:  # its recipe failed, so it was stored as its bare attributes
        return
    layout, builtin_hook, key, has_device = ddp.reducer
    _adapt_ddp(ddp)
    ddp.device = next(ddp.module.parameters()).device
    ddp.device_type = ddp.device.type
    if has_device and ddp.device_type != "cpu":
        ddp.device_ids = [ddp.device.index]
        ddp.output_device = ddp.device.index
    reading.adopt(ddp, key)
    rank_models.make_reducer(ddp, list(map(list, layout)), builtin_hook)


@_BOOK.for_instances_of("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook.PowerSGDState")
def _power_sgd(state: Any, _: Writing) -> Recipe:
    """Its own pickle drops the group, and logs a warning."""
    return in_place(
        object.__new__, (type(state),), {name: getattr(state, name) for name in state.__slots__}, _set_slots
    )


def _set_slots(target: Any, state: dict[str, Any]) -> None:
    for name, item in state.items():
        setattr(target, name, item)


# FSDP2, which is always stored as sharded and between iterations


@_BOOK.for_instances_of("builtins.type")
def _fsdp_class(cls: Any, _: Writing) -> Recipe | None:
    return (_sharded_class, (cls.__bases__[-1],)) if is_fsdp_class(cls) else None


def is_fsdp_class(value: Any) -> bool:
    base = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return issubclass(type(value), type) and len(value.__bases__) == 2 and value.__bases__[0] is base


def rebase_fsdp_classes(old: type, new: type) -> None:
    children: list[type] = type.__subclasses__(old)
    for child in filter(is_fsdp_class, children):
        child.__bases__ = (child.__bases__[0], new)


def _sharded_class(cls: type) -> Any:
    home = importlib.import_module(f"{_FSDP}._fully_shard")
    made = type(f"FSDP{cls.__name__}", (home.FSDPModule, cls), {"__deepcopy__": home._unimplemented_deepcopy})
    return home.cls_to_fsdp_cls.setdefault(cls, made)


@_BOOK.for_instances_of("torch.distributed.fsdp.FSDPModule", f"{_FSDP}._fully_shard.FSDPModule")
def _fsdp_module(module: Any, writing: Writing) -> Recipe:
    """Two attributes' names end in an id of the process."""
    writing.mark(FSDP)
    make, arguments, state, *_, setter = recipes.of(module) or _attributes(module)
    stable = {getattr(sys.modules["torch.distributed._composable.contract"], key): key for key in _KEYS}
    return in_place(make, arguments, {stable.get(name, name): item for name, item in state.items()}, setter)


def _finish_fsdp_module(module: Any, _: Reading) -> None:
    contract = importlib.import_module("torch.distributed._composable.contract")
    for key in _KEYS:
        vars(module)[getattr(contract, key)] = vars(module).pop(key)
    for state in vars(module)[contract.STATE_KEY].values():
        states = importlib.import_module("torch.distributed._composable_state")
        states._module_state_mapping.pop(module, None)  # a module that is refilled is in there already
        states._insert_module_state(module, state)
        if state._is_root:
            settings = dict(vars(state._comm_ctx))
            state._comm_ctx.lazy_init(state._device)
            vars(state._comm_ctx).update(settings)


@_BOOK.for_instances_of(f"{_FSDP}._fsdp_param_group.FSDPCommContext")
def _fsdp_streams(context: Any, _: Writing) -> Recipe:
    return _attributes(context, [name for name, item in vars(context).items() if type(item) is not int])


@_BOOK.for_instances_of(f"{_FSDP}._fsdp_common.DataParallelMeshInfo")
def _fsdp_mesh(info: Any, _: Writing) -> Recipe:
    return _attributes(info, [name for name in vars(info) if name.endswith(("_mesh_size", "_mesh_rank"))])


@_BOOK.for_instances_of(
    f"{_FSDP}._fsdp_state.FSDPState",
    f"{_FSDP}._fsdp_state.FSDPStateContext",
    f"{_FSDP}._fsdp_param_group.FSDPParamGroup",
    f"{_FSDP}._fsdp_param.FSDPParam",
)
def _fsdp_part(part: Any, _: Writing) -> Recipe:
    """Store it as it is between iterations. What depends on the number of ranks is left to `_finish_fsdp_parameter`."""
    states = sys.modules[f"{_FSDP}._fsdp_param_group"]
    idle: dict[str, Any] = {name: None for name in vars(part) if name.endswith("_event")}
    idle |= dict.fromkeys(("_all_gather_result", "_all_reduce_state", "iter_forward_root", "_sharded_param_data"))
    idle |= dict.fromkeys(("_sharded_post_forward_param", "_sharded_post_forward_param_data"))
    idle |= dict.fromkeys(("sharded_size", "contiguous_sharded_stride", "padded_sharded_param_size"))
    idle |= dict.fromkeys(("sharded_state", "_sharded_state"), states.ShardedState.SHARDED)
    idle |= {"_training_state": states.TrainingState.IDLE, "_post_forward_indices": [], "all_gather_outputs": []}
    gradient = getattr(vars(part).get("_unsharded_param"), "grad", None)
    if gradient is not None:
        idle[UNREDUCED_GRADIENT] = gradient
    if _is_resharded_to_the_same_mesh(part):
        idle |= dict.fromkeys(("sharded_post_forward_size", "contiguous_sharded_post_forward_stride"))
    return _attributes(part, ["_unsharded_param"], **idle)


def _is_resharded_to_the_same_mesh(part: Any) -> bool:
    info = vars(part).get("post_forward_mesh_info")
    return info is not None and info is part.mesh_info


def _finish_fsdp_parameter(part: Any, _: Reading) -> None:
    """FSDP2 gathers a buffer that is as long as the first rank's shard, of which the parameter is a view."""
    local = part.sharded_param._local_tensor
    dim = part.fsdp_placement.dim
    padded = list(part._orig_size)
    shards = getattr(part.mesh_info, "shard_mesh_size", 1)
    padded[dim] = (padded[dim] + shards - 1) // shards
    part.sharded_size = local.size()
    part.padded_sharded_param_size = torch.Size(padded)
    part.contiguous_sharded_stride = torch.empty(local.size(), device="meta").stride()
    if _is_resharded_to_the_same_mesh(part):
        part.sharded_post_forward_size = part.sharded_size
        part.contiguous_sharded_post_forward_stride = part.contiguous_sharded_stride
    count = part.padded_sharded_param_size.numel()
    if local.storage_offset() or local.untyped_storage().nbytes() != count * local.itemsize:
        buffer = local.new_zeros(padded)
        local = buffer.narrow(dim, 0, local.size(dim)).copy_(local)
        part.sharded_param._local_tensor = local
    part._sharded_param_data = local.as_strided((count,), (1,))
    part._setattr_on_modules(part.sharded_param)  # a living module may still have the gathered parameter


def _finish_fsdp_mesh_info(info: Any, _: Reading) -> None:
    info.__post_init__()  # It works out the sizes and the ranks that `_fsdp_mesh` left out.


def _finish_fsdp1(wrapper: Any, _: Reading) -> None:
    rank_partitions.note_fsdp1(wrapper)


# By the name of torch's class, in the order in which they are due.
_FINISHERS: dict[str, Callable[[Any, Reading], None]] = {
    "DeviceMesh": _finish_mesh,
    "DataParallelMeshInfo": _finish_fsdp_mesh_info,
    "FSDPParam": _finish_fsdp_parameter,
    "FSDPModule": _finish_fsdp_module,
    "FullyShardedDataParallel": _finish_fsdp1,
    "DistributedDataParallel": _finish_ddp,
}


def needs_finishing(value: object) -> bool:
    kind: Any = type(value)
    return _finishing_turn(kind) is not None


@lru_cache(maxsize=256)
def _finishing_turn(kind: type) -> int | None:
    names = {cls.__name__ for cls in kind.__mro__ if str(cls.__module__).startswith("torch.")}
    for turn, name in enumerate(_FINISHERS):
        if name in names:
            return turn
    return None


def finish(made: Iterable[Any], reading: Reading) -> None:
    """Call this with the objects that were made or refilled, once all of them and their memory are in place."""
    by_turn: dict[int, dict[int, Any]] = {}
    for value in made:
        kind: Any = type(value)
        turn = _finishing_turn(kind)
        if turn is not None:
            by_turn.setdefault(turn, {})[id(value)] = value
    for turn, finisher in enumerate(_FINISHERS.values()):
        for value in by_turn.get(turn, {}).values():
            finisher(value, reading)
    hugging_face.register_model_classes()


def is_view_in_graph(tensor: Any) -> bool:
    """FSDP1's views of its flat parameter raise if they are so much as asked whether they are leaves."""
    return bool(tensor.requires_grad and tensor._base is not None and tensor._base.requires_grad)


def set_local_part(dtensor: Any, local: Any) -> None:
    dtensor._local_tensor = local


def is_private_to_ddp(name: str) -> bool:
    """Whether DDP itself changes this attribute of the wrapper while it trains."""
    return name in ("reducer", "_lazy_init_ran", "_static_graph_delay_allreduce_enqueued", "_comm_hooks")
